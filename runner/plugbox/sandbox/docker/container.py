"""What a sandbox's container is made of, in the words of the Engine API."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from plugbox.sandbox import layout
from plugbox.sandbox.backend import GUEST_ARGUMENTS
from plugbox.settings import Settings

#: Where `fit.py` links the image's Python.
PYTHON = "/opt/plugbox/bin/python"

HOME_LABEL = "plugbox.home"
STORAGE_LABEL = "plugbox.storage"
RUNNER_LABEL = "plugbox.runner"
USER_LABEL = "plugbox.user"
VIEWS_LABEL = "plugbox.views"

_CPU_PERIOD = 100_000


class User(Struct, frozen=True):
    """Who a sandbox runs as. With no user namespace between them, the engine's host sees the same numbers."""

    uid: int
    gid: int

    def __str__(self) -> str:
        return f"{self.uid}:{self.gid}"


def volumes(storage: str) -> dict[str, str]:
    """The name of the volume behind each folder. That of the views holds no data, and exists only if needed."""
    folders = {layout.VIEWS: "views", layout.STATE: "state", layout.WORKSPACE: "workspace"}
    return {folder: f"plugbox-{storage}-{name}" for folder, name in folders.items()}


def labels(settings: Settings, user: User, storage: str) -> dict[str, str]:
    """Of a storage's volumes and containers."""
    return {HOME_LABEL: str(settings.home), STORAGE_LABEL: storage, USER_LABEL: str(user)}


def configuration(
    settings: Settings,
    image: str,
    user: User,
    storage: str,
    own_labels: dict[str, str],
    mounts: Sequence[Mapping[str, Any]],
) -> dict[str, Any]:
    """The body of `POST /containers/create`. `mounts` has those of the views and of the user's own folder."""
    limits = settings.limits
    common = labels(settings, user, storage)
    lasting = [
        {"Type": "volume", "Source": name, "Target": folder, "VolumeOptions": {"Labels": common}}
        for folder, name in volumes(storage).items()
        if all(folder != mount["Target"] for mount in mounts)
    ]
    return {
        "Image": image,
        "Entrypoint": [PYTHON],
        "Cmd": GUEST_ARGUMENTS,
        "User": str(user),
        "Hostname": "localhost",  # With no network, no other name is in /etc/hosts.
        "WorkingDir": "/",
        "Healthcheck": {"Test": ["NONE"]},
        "Labels": common | own_labels,
        "OpenStdin": True,
        # The guest's stdin closes with the worker's connection, so a dead worker's sandboxes end.
        "StdinOnce": True,
        # The guest handles no SIGTERM, and an engine that is stopping would wait for it.
        "StopSignal": "SIGKILL",
        "HostConfig": {
            "AutoRemove": True,
            "Init": False,
            "Runtime": settings.docker.runtime or "",
            "LogConfig": {"Type": "none"},
            "CapDrop": ["ALL"],
            "SecurityOpt": ["no-new-privileges"],
            "IpcMode": "private",
            "CgroupnsMode": "private",
            "NetworkMode": "none",
            "Dns": [layout.RESOLVER],
            "DnsSearch": ["."],
            "DnsOptions": ["ndots:1"],  # With none, the host's would be copied.
            "Sysctls": {"net.ipv4.ip_unprivileged_port_start": "0"},
            "ReadonlyRootfs": True,
            "Mounts": [*lasting, *mounts],
            "Tmpfs": dict.fromkeys(("/tmp", layout.SCRATCH), f"exec,nosuid,nodev,mode=1777,size={limits.memory_bytes}"),
            "ShmSize": limits.memory_bytes,
            "Memory": limits.memory_bytes,
            "MemorySwap": limits.memory_bytes,
            "PidsLimit": limits.processes,
            # Not `NanoCpus`, which is refused above the machine's count of cores.
            "CpuPeriod": _CPU_PERIOD,
            "CpuQuota": max(1000, round(limits.cpus * _CPU_PERIOD)),
        },
    }
