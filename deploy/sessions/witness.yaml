# What each new sandbox must fail to reach. It accepts connections, and reads nothing from them.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: plugbox-witness
spec:
  replicas: 2
  selector:
    matchLabels:
      plugbox/role: witness
  template:
    metadata:
      labels:
        plugbox/role: witness
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 1
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: witness
          image: localhost/plugbox-agents
          imagePullPolicy: IfNotPresent
          command:
            - python3
            - -c
            - |
              import socket
              both = socket.has_dualstack_ipv6()
              family = socket.AF_INET6 if both else socket.AF_INET
              listener = socket.create_server(("", 8080), family=family, backlog=1024, dualstack_ipv6=both)
              while True:
                  listener.accept()[0].close()
          ports:
            - containerPort: 8080
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {cpu: "1", memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
