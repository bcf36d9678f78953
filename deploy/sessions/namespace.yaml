apiVersion: v1
kind: Namespace
metadata:
  name: plugbox-sessions
  labels:
    pod-security.kubernetes.io/enforce: restricted
