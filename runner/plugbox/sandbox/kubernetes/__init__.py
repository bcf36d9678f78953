"""The Kubernetes back end: one pod for each sandbox, with its storage on a PersistentVolumeClaim."""

from plugbox.sandbox.kubernetes.backend import KubernetesBackend as create

__all__ = ["create"]
