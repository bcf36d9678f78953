"""What a pod's status says, in Kubernetes' own words. Each reason is a clause."""

from collections.abc import Iterator, Mapping
from typing import Any

from plugbox.sandbox.kubernetes.objects import SANDBOX

Pod = Mapping[str, Any]
#: Any other reason to wait is a failure, such as `ErrImagePull`.
_UNDER_WAY = ("ContainerCreating", "PodInitializing")


def is_running(pod: Pod) -> bool:
    states = [it["state"] for it in pod["status"].get("containerStatuses", ())]
    return bool(states) and all("running" in state for state in states)


def is_over(pod: Pod) -> bool:
    return "deletionTimestamp" in pod["metadata"] or pod["status"].get("phase") in ("Succeeded", "Failed")


def ending(pod: Pod) -> str | None:
    """Why the pod has ended, is ending, or will not start."""
    status = pod["status"]
    if status.get("reason"):
        return f"its pod was stopped ({quoted(status)})"
    for condition in _conditions(pod, "DisruptionTarget", "True"):
        return f"its pod was evicted ({quoted(condition)})"
    if "deletionTimestamp" in pod["metadata"]:
        return "its pod was deleted"
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting, ended = container["state"].get("waiting"), container["state"].get("terminated")
        if waiting and waiting.get("reason", _UNDER_WAY[0]) not in _UNDER_WAY:
            return f"its pod cannot start ({quoted(waiting)})"
        if ended and (ended["exitCode"] or container["name"] == SANDBOX):
            if ended.get("reason") == "OOMKilled":
                return "it ran out of memory (OOMKilled)"
            return f"its container `{container['name']}` ended with status {ended['exitCode']} ({quoted(ended)})"
    return None


def delay(pod: Pod) -> str | None:
    """Why the pod has no node. That may yet change, as when an autoscaler adds one."""
    for condition in _conditions(pod, "PodScheduled", "False"):
        return quoted(condition)
    return None


def quoted(said: Mapping[str, Any]) -> str:
    """The `reason` and `message` of a status, a condition or an event."""
    message = " ".join((said.get("message") or "").split())[-600:].rstrip(".")
    return ": ".join(filter(None, (said.get("reason"), message)))


def _conditions(pod: Pod, kind: str, status: str) -> Iterator[Mapping[str, Any]]:
    return (it for it in pod["status"].get("conditions", ()) if (it["type"], it["status"]) == (kind, status))
