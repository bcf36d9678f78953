apiVersion: v1
kind: ServiceAccount
metadata:
  name: plugbox-worker
---
# The server of deploy/postgres. An entry of this name in the Secret takes its place.
apiVersion: v1
kind: ConfigMap
metadata:
  name: plugbox
data:
  PLUGBOX_WORKER__DATABASE_URL: postgresql://plugbox@plugbox-postgres/plugbox
---
apiVersion: v1
kind: Service
metadata:
  name: plugbox
spec:
  selector:
    plugbox/role: worker
  ports:
    - name: http
      port: 8080
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: plugbox-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      plugbox/role: worker
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: plugbox-worker
spec:
  replicas: 2
  selector:
    matchLabels:
      plugbox/role: worker
  template:
    metadata:
      labels:
        plugbox/role: worker
    spec:
      serviceAccountName: plugbox-worker
      # The Service would otherwise set PLUGBOX_* variables.
      enableServiceLinks: false
      # Longer than worker.drain_seconds, and the stop that follows it. A worker with no turn running stops at once.
      terminationGracePeriodSeconds: 7260
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              plugbox/role: worker
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: worker
          image: localhost/plugbox-worker
          imagePullPolicy: IfNotPresent
          env:
            - name: PLUGBOX_SANDBOX
              value: kubernetes
            - name: PLUGBOX_KUBERNETES__IMAGE
              value: localhost/plugbox-agents
            - name: PLUGBOX_KUBERNETES__ADDRESS
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            # The workers must share one token and one key, so there is no start without them.
            - name: PLUGBOX_TOKEN
              valueFrom:
                secretKeyRef:
                  name: plugbox
                  key: PLUGBOX_TOKEN
            - name: PLUGBOX_WORKER__DATABASE_KEY
              valueFrom:
                secretKeyRef:
                  name: plugbox
                  key: PLUGBOX_WORKER__DATABASE_KEY
          # Every other entry, such as the database's password or a model's key. The later source wins.
          envFrom:
            - configMapRef:
                name: plugbox
            - secretRef:
                name: plugbox
          ports:
            - name: http
              containerPort: 8080
          # The Service goes on sending new connections for a moment after a pod is told to stop.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: http}
            initialDelaySeconds: 30
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: state, mountPath: /var/lib/plugbox}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
