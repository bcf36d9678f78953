# Two workers behind one Service, and the namespace of their sessions. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - sessions
  - workers
configurations:
  - images.yaml
