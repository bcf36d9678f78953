# Where sessions run. It is apart from the workers' namespace, since whoever may start a pod can read its secrets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: plugbox-sessions
resources:
  - namespace.yaml
  - network.yaml
  - role.yaml
  - witness.yaml
