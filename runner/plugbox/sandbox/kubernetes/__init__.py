"""The Kubernetes back end: one pod for each sandbox, with its storage on a PersistentVolumeClaim."""

from plugbox.errors import SandboxError

try:
    from plugbox.sandbox.kubernetes.backend import KubernetesBackend as create
except ModuleNotFoundError as error:
    if error.name not in ("aiohttp", "kubernetes_asyncio", "yarl"):
        raise
    raise SandboxError(
        f"The Kubernetes back end needs the `kubernetes` extra, and {error.name} is not installed. In Plugbox's "
        "checkout, run `uv tool install --reinstall '.[kubernetes]'`, or `pip install '.[kubernetes]'`."
    ) from None

__all__ = ["create"]
