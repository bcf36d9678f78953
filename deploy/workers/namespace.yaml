apiVersion: v1
kind: Namespace
metadata:
  name: plugbox
  labels:
    pod-security.kubernetes.io/enforce: restricted
