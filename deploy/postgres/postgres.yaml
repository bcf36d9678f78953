apiVersion: v1
kind: Service
metadata:
  name: plugbox-postgres
spec:
  selector:
    plugbox/role: postgres
  ports:
    - name: postgres
      port: 5432
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: plugbox-postgres
spec:
  podSelector:
    matchLabels:
      plugbox/role: postgres
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              plugbox/role: worker
      ports:
        - port: 5432
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: plugbox-postgres
spec:
  serviceName: plugbox-postgres
  selector:
    matchLabels:
      plugbox/role: postgres
  template:
    metadata:
      labels:
        plugbox/role: postgres
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      # The image's user `postgres`.
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: postgres
          image: postgres:18
          imagePullPolicy: IfNotPresent
          # Each worker opens up to 20.
          args: [-c, max_connections=300]
          # Only the password: the key that encrypts the secrets must not reach this pod.
          env:
            - name: POSTGRES_USER
              value: plugbox
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef:
                  name: plugbox
                  key: PGPASSWORD
          ports:
            - containerPort: 5432
          # Over TCP, since a temporary server answers on the socket while the database is being made.
          readinessProbe:
            exec:
              command: [pg_isready, --host, 127.0.0.1, --username, plugbox]
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql}
            - {name: socket, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
