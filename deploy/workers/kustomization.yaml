apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: plugbox
resources:
  - namespace.yaml
  - worker.yaml
configurations:
  - images.yaml
