"""What a sandbox's pod and claim are made of."""

from hashlib import sha256
from pathlib import Path
from typing import Any

from plugbox.sandbox import layout
from plugbox.settings import Settings

#: `sandbox`, `witness`, `storage`, `runner` or `session`. The NetworkPolicies select by it.
ROLE = "plugbox/role"
#: The runner that started a pod, or that made a claim which no session owns.
RUNNER = "plugbox/runner"
#: On a claim whose folders exist.
PREPARED = "plugbox/prepared"

SANDBOX, DOOR = "sandbox", "door"
_INSIDE = (Path(__file__).parent / "inside.py").read_text()
_FOLDERS = {layout.WORKSPACE: "workspace", layout.STATE: "state"}
_DOOR_RESOURCES = {"requests": {"cpu": "1m", "memory": "8Mi"}, "limits": {"cpu": "1", "memory": "64Mi"}}


def name_of(storage: str) -> str:
    """Of the claim and of the pod. A namespace holds one pod of a name, so a storage never has two writers."""
    return f"plugbox-{storage}"


def storage_of(name: str) -> str:
    return name.removeprefix(name_of(""))


def uid_of(storage: str) -> int:
    """A pod's spec has no limit on processes. With a uid to itself, RLIMIT_NPROC holds one."""
    return (1 << 30) + int.from_bytes(sha256(storage.encode()).digest()[:4]) % (1 << 29)


def command(function: str, *arguments: object) -> list[str]:
    """Runs a function of `inside.py`."""
    return ["python3", "-I", "-S", "-c", _INSIDE, function, *map(str, arguments)]


def claim(settings: Settings, storage: str, labels: dict[str, str]) -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name_of(storage), "labels": {ROLE: "storage"} | labels},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": settings.kubernetes.storage_class,
            "resources": {"requests": {"storage": str(settings.limits.disk_bytes)}},
        },
    }


def pod(settings: Settings, storage: str, runner: str, *, prepared: bool) -> dict[str, Any]:
    own, limits, uid = settings.kubernetes, settings.limits, uid_of(storage)
    patience = own.start_seconds + 60
    # Node, git and ssh fail for a uid that has no name.
    accounts = {
        "passwd": f"root:x:0:0::/root:/bin/sh\nplugbox:x:{uid}:{uid}::{layout.HOME}:/bin/sh\n",
        "group": f"root:x:0:\nplugbox:x:{uid}:\n",
    }
    files = [{"path": it, "fieldRef": {"fieldPath": f"metadata.annotations['plugbox/{it}']"}} for it in accounts]
    scratch = {"tmp": "/tmp", "shm": "/dev/shm", "scratch": layout.SCRATCH}
    mounts = [
        *({"name": "data", "mountPath": path, "subPath": folder} for path, folder in _FOLDERS.items()),
        {"name": "data", "mountPath": layout.VIEWS, "subPath": _FOLDERS[layout.STATE]},
        *({"name": name, "mountPath": path} for name, path in scratch.items()),
        *({"name": "accounts", "mountPath": f"/etc/{it}", "subPath": it, "readOnly": True} for it in accounts),
    ]
    resources = {
        "requests": _amounts(min(own.request_cpus, limits.cpus), min(own.request_memory_bytes, limits.memory_bytes)),
        "limits": _amounts(limits.cpus, limits.memory_bytes),
    }

    def container(name: str, argv: list[str], **fields: Any) -> dict[str, Any]:
        return {
            "name": name,
            "image": own.image,
            "imagePullPolicy": "IfNotPresent",
            "command": argv,
            "workingDir": "/",
            "resources": _DOOR_RESOURCES,
            # This is a file of the node that anyone may write, so it goes where programs cannot enter.
            "terminationMessagePath": "/root/termination-log",
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "readOnlyRootFilesystem": True,
            },
        } | fields

    # The kubelet would make the folders as root, and git, tar and cp fail in a folder that is not their user's.
    folders = command("prepare", *(f"{layout.STATE}/{folder}" for folder in _FOLDERS.values()))
    prepare = container("prepare", folders, volumeMounts=[{"name": "data", "mountPath": layout.STATE}])
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name_of(storage),
            "labels": {ROLE: "sandbox", RUNNER: runner},
            "annotations": {f"plugbox/{name}": text for name, text in accounts.items()},
        },
        "spec": {
            "restartPolicy": "Never",
            # With 0 the name would be free before the processes have ended.
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "hostname": "plugbox",
            "dnsPolicy": "None",
            "dnsConfig": {"nameservers": [layout.RESOLVER]},
            "runtimeClassName": own.runtime_class,
            "nodeSelector": own.node_selector,
            "tolerations": list(own.tolerations),
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": uid,
                "runAsGroup": uid,
                "fsGroup": uid,
                # Otherwise each start would change the mode of every file.
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
                "sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}],
            },
            "initContainers": [] if prepared else [prepare],
            "containers": [
                container(SANDBOX, command("receive", patience), resources=resources, volumeMounts=mounts),
                container(DOOR, command("keep_door", patience)),
            ],
            "volumes": [
                {"name": "data", "persistentVolumeClaim": {"claimName": name_of(storage)}},
                *({"name": name, "emptyDir": {"medium": "Memory"}} for name in scratch),
                {"name": "accounts", "downwardAPI": {"items": files}},
            ],
        },
    }


def _amounts(cpus: float, memory_bytes: int) -> dict[str, str]:
    return {"cpu": f"{max(1, round(cpus * 1000))}m", "memory": str(memory_bytes)}
