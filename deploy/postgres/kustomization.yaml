# One PostgreSQL server for the workers. Leave this folder out to use a managed or a replicated one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: plugbox
resources:
  - postgres.yaml
