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

_CPU_PERIOD = 100_000


class User(Struct, frozen=True):
    """Who a sandbox runs as. With no user namespace between them, the engine's host sees the same numbers."""

    uid: int
    gid: int

    def __str__(self) -> str:
        return f"{self.uid}:{self.gid}"


def volumes(storage: str) -> dict[str, str]:
    """The name of the volume behind each lasting folder."""
    return {layout.STATE: f"plugbox-{storage}-state", layout.WORKSPACE: f"plugbox-{storage}-workspace"}


def configuration(
    settings: Settings, image: str, user: User, storage: str, runner: str, shared: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """The body of `POST /containers/create`. `shared` has the mounts of the user's own folder, if there is one."""
    limits = settings.limits
    labels = {HOME_LABEL: str(settings.home), STORAGE_LABEL: storage, USER_LABEL: str(user)}
    lasting = [
        {"Type": "volume", "Source": name, "Target": folder, "VolumeOptions": {"Labels": labels}}
        for folder, name in volumes(storage).items()
        if not (shared and folder == layout.WORKSPACE)
    ]
    return {
        "Image": image,
        "Entrypoint": [PYTHON],
        "Cmd": GUEST_ARGUMENTS,
        "User": str(user),
        "Hostname": "localhost",  # With no network, no other name is in /etc/hosts.
        "WorkingDir": "/",
        "Healthcheck": {"Test": ["NONE"]},
        "Labels": labels | {RUNNER_LABEL: runner},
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
            "Mounts": [*lasting, *shared],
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
