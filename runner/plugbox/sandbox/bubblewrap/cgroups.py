"""One cgroup per sandbox, below the worker's own."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from plugbox.settings import Limits

_CONTROLLERS = ("memory", "pids", "cpu")
_PERIOD = 100_000
_WORKER_LEAF = "plugbox-worker"
_NAME = re.compile(r"plugbox-(\d+)-(\d+)-[0-9a-f]+")


class Hierarchy:
    """Where this process may make cgroups, by controller. It may have none."""

    def __init__(self, mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> None:
        self.parents: dict[str, Path] = {}
        self.version = 2 if (mount / "cgroup.controllers").exists() else 1
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if self.version == 2 and not controllers:
                with suppress(OSError):
                    self._claim(mount / path.lstrip("/"))
            elif self.version == 1 and os.access(folder := mount / controllers / path.lstrip("/"), os.W_OK):
                self.parents |= {name: folder for name in controllers.split(",") if name in _CONTROLLERS}

    def _claim(self, own: Path) -> None:
        """Use `own` as the parent. Under v2 a parent may hold no process, so a lone worker moves to a child."""
        if own.name == _WORKER_LEAF:
            own = own.parent
        offered = set((own / "cgroup.controllers").read_text().split()).intersection(_CONTROLLERS)
        if not offered or not os.access(own, os.W_OK):
            return
        if (own / "cgroup.procs").read_text().split() == [str(os.getpid())]:
            (own / _WORKER_LEAF).mkdir(exist_ok=True)
            (own / _WORKER_LEAF / "cgroup.procs").write_text("0")
        # `memory` makes this fail, as it should, where other processes remain.
        if "memory" in offered:
            (own / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in sorted(offered)))
            self.parents = dict.fromkeys(offered, own)

    def collect(self) -> None:
        """Remove the cgroups of workers that have died. The kernel refuses to remove one that is in use."""
        for parent in set(self.parents.values()):
            for name in os.listdir(parent):
                owner = _NAME.fullmatch(name)
                if owner and int(owner[1]) == _pid_namespace() and not os.path.exists(f"/proc/{owner[2]}"):
                    with suppress(OSError):
                        (parent / name).rmdir()


def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


class Cgroup:
    """Holds one sandbox's limits, in each controller that the hierarchy offers."""

    def __init__(self, hierarchy: Hierarchy) -> None:
        self.name = name = f"plugbox-{_pid_namespace()}-{os.getpid()}-{os.urandom(4).hex()}"
        self._version = hierarchy.version
        self._folders = {controller: parent / name for controller, parent in hierarchy.parents.items()}

    def create(self, limits: Limits) -> None:
        for folder in set(self._folders.values()):
            folder.mkdir()
        quota = max(1000, int(limits.cpus * _PERIOD))
        self._set("pids", "pids.max", limits.processes)
        if self._version == 2:
            self._set("memory", "memory.max", limits.memory_bytes)
            self._set("cpu", "cpu.max", f"{quota} {_PERIOD}")
            with suppress(OSError):  # Absent without swap accounting.
                self._set("memory", "memory.swap.max", 0)
        else:
            self._set("memory", "memory.limit_in_bytes", limits.memory_bytes)
            with suppress(OSError):
                self._set("memory", "memory.memsw.limit_in_bytes", limits.memory_bytes)
            with suppress(OSError):  # v1 refuses a quota above its parent's, which then holds anyway.
                self._set("cpu", "cpu.cfs_quota_us", quota)

    def enter_thread(self) -> None:
        """On v1, move the calling thread, whose child is then born inside. That spares a machine-wide lock."""
        if self._version == 1:
            for folder in set(self._folders.values()):
                (folder / "tasks").write_text("0")

    def admit(self, pid: int) -> None:
        """On v2, where a thread cannot be moved alone, move the guest before it has been given any work."""
        if self._version == 2:
            for folder in set(self._folders.values()):
                (folder / "cgroup.procs").write_text(str(pid))

    def memory_kills(self) -> int:
        if "memory" not in self._folders:
            return 0
        with suppress(OSError):
            events = self._folders["memory"] / ("memory.events" if self._version == 2 else "memory.oom_control")
            return sum(map(int, re.findall(r"(?m)^oom_kill (\d+)", events.read_text())))
        return 0

    def remove(self) -> None:
        """This blocks while the last processes leave."""
        deadline = time.monotonic() + 2
        for folder in set(self._folders.values()):
            while folder.exists() and time.monotonic() < deadline:
                try:
                    folder.rmdir()
                except OSError:
                    time.sleep(0.002)

    def _set(self, controller: str, file: str, value: object) -> None:
        if controller in self._folders:
            (self._folders[controller] / file).write_text(str(value))
