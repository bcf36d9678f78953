apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: plugbox-runner
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, get, list, watch]
  # An exec over a WebSocket is a GET, for which Kubernetes 1.35 and later ask `create` as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, delete, get, list, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, delete, get, list, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: plugbox-worker
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: plugbox-runner
subjects:
  - kind: ServiceAccount
    name: plugbox-worker
    namespace: plugbox
