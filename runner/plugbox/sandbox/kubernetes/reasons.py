"""What a pod's status says, in Kubernetes' own words. Each reason is a clause."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from plugbox.sandbox.kubernetes.objects import SANDBOX

Pod = Mapping[str, Any]
#: The kubelet tries these again. Any other reason to wait, but those under way, is a failure.
_PULL_FAILED = ("ErrImagePull", "ImagePullBackOff", "RegistryUnavailable")
_UNDER_WAY = ("ContainerCreating", "PodInitializing")
#: A registry's answers that no further try will change.
_PULL_REFUSED = re.compile(r"not\sfound|manifest unknown|access denied|401 Unauthorized|403 Forbidden|no match for")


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
    for container in _containers(pod):
        waiting, ended = container["state"].get("waiting"), container["state"].get("terminated")
        if waiting and _is_final(waiting):
            return f"its pod cannot start ({quoted(waiting)})"
        if ended and (ended["exitCode"] or container["name"] == SANDBOX):
            if ended.get("reason") == "OOMKilled":
                return "it ran out of memory (OOMKilled)"
            return f"its container `{container['name']}` ended with status {ended['exitCode']} ({quoted(ended)})"
    return None


def delay(pod: Pod) -> str | None:
    """Why the pod has no node or no image. That may yet change, as when an autoscaler adds a node."""
    for condition in _conditions(pod, "PodScheduled", "False"):
        return quoted(condition)
    for container in _containers(pod):
        if (waiting := container["state"].get("waiting", {})).get("reason") in _PULL_FAILED:
            return quoted(waiting)
    return None


def quoted(said: Mapping[str, Any]) -> str:
    """The `reason` and `message` of a status, a condition or an event."""
    message = " ".join((said.get("message") or "").split())[-600:].rstrip(".")
    return ": ".join(filter(None, (said.get("reason"), message)))


def _is_final(waiting: Mapping[str, Any]) -> bool:
    if (reason := waiting.get("reason", _UNDER_WAY[0])) in _PULL_FAILED:
        return bool(_PULL_REFUSED.search(waiting.get("message", "")))
    return reason not in _UNDER_WAY


def _containers(pod: Pod) -> list[Mapping[str, Any]]:
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]


def _conditions(pod: Pod, kind: str, status: str) -> Iterator[Mapping[str, Any]]:
    return (it for it in pod["status"].get("conditions", ()) if (it["type"], it["status"]) == (kind, status))
