# Two workers behind one Service, their PostgreSQL, and the namespace of their sessions. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - postgres
  - sessions
  - workers
