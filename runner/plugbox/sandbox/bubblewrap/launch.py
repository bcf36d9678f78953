"""Starts one bubblewrap process."""

import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from plugbox.errors import SandboxError
from plugbox.sandbox import layout, seccomp
from plugbox.sandbox.backend import GUEST_ARGUMENTS, PluginFolder, Workspace
from plugbox.sandbox.bubblewrap import arguments, toolchains
from plugbox.sandbox.bubblewrap.cgroups import Cgroup, Hierarchy
from plugbox.sandbox.bubblewrap.ownership import claim
from plugbox.sandbox.bubblewrap.toolchains import Toolchains
from plugbox.settings import Settings
from plugbox.state import private_folder

if TYPE_CHECKING:
    from plugbox.sandbox.protected_paths import SharedFolders

INSTALL = "install it (`sudo apt-get install bubblewrap`, or `dnf`, `pacman` or `zypper`), or use --sandbox docker"
OUTDATED = "--workspace needs bubblewrap 0.10, or your distribution's latest update of an older one"


def find_bwrap() -> str:
    for folder in filter(os.path.isabs, os.get_exec_path()):
        if os.access(file := f"{folder}/bwrap", os.X_OK):
            return os.path.realpath(file)
    raise SandboxError(f"bubblewrap is not installed; {INSTALL}.")


class Launcher:
    """One sandbox's processes and cgroup. `run` and `release` block."""

    def __init__(self, settings: Settings, tools: Toolchains, hierarchy: Hierarchy) -> None:
        self._settings, self._tools, self._hierarchy = settings, tools, hierarchy
        self.cgroup = Cgroup(hierarchy)
        self.stream, self._guest_end = socket.socketpair()
        self._stderr, self._guest_stderr = socket.socketpair()
        self.process: subprocess.Popen[bytes] | None = None
        #: The guest's pid as the host sees it, or 0 if bubblewrap failed before there was one.
        self.guest = 0
        #: The inode of its mount namespace, which tells the guest from a later process with that pid.
        self.namespace = 0
        self.shared: SharedFolders | None = None

    def run(self, storage: Path, workspace: Workspace | None, folders: Sequence[PluginFolder]) -> None:
        """Call this on a thread that ends afterwards: its mounts, cgroup and affinity are changed for the child."""
        with ExitStack() as stack, self._guest_end, self._guest_stderr:
            passed: list[int] = []

            def keep(fd: int) -> str:
                stack.callback(os.close, fd)
                passed.append(fd)
                return str(fd)

            def data(content: bytes) -> str:
                # Each fits a pipe's least size. Many builds of Python have no `os.memfd_create`.
                reader, writer = os.pipe()
                with open(writer, "wb") as file:
                    file.write(content)
                return keep(reader)

            bwrap = find_bwrap()
            state, work = self._make_storage(storage)
            home = self._settings.home.resolve()
            tools, shared = self._tools, self._share(workspace, folders, home) if workspace or folders else None
            if workspace:
                tools = toolchains.with_project_python(tools, workspace.path)
            users_folders = {str(mount.base) for mount in shared.mounts} if shared else set()
            prefix, sources = self._drop_root([bwrap, state, work, *tools.paths], users_folders)
            command = [*prefix, sources.get(bwrap, bwrap), *arguments.ISOLATION]
            command += arguments.file_system(tools, sources, str(home), data)
            command += arguments.memory_limit(self._settings.limits.memory_bytes, self.cgroup.name, data)
            command += ["--bind", sources.get(state, state), layout.STATE]
            if shared:
                from plugbox.sandbox.bubblewrap.workspace import mounts

                command += mounts(shared.mounts, sources, keep)
                command += [word for path, target in shared.links.items() for word in ("--symlink", target, str(path))]
            if not workspace:
                command += ["--bind", sources.get(work, work), layout.WORKSPACE]
            rules = seccomp.program(
                os.uname().machine,
                shares_files=bool(shared),
                pins_cpus=self._pin_cpus(),
                allows_set_gid=bool(shared and shared.allows_set_gid),
            )
            command += ["--remount-ro", "/", "--seccomp", data(rules)]
            self.cgroup.create(self._settings.limits)
            self.cgroup.enter_thread()
            self._spawn(command, passed)

    def _share(self, workspace: Workspace | None, folders: Sequence[PluginFolder], home: Path) -> "SharedFolders":
        from plugbox.sandbox.protected_paths import SharedFolders

        self.shared = SharedFolders(workspace, folders, home, self._tools.paths)
        return self.shared

    def _spawn(self, command: list[str], passed: list[int]) -> None:
        reader, writer = os.pipe()
        with open(reader, "rb") as info:
            try:
                self.process = subprocess.Popen(
                    [*command, "--info-fd", str(writer), self._tools.python, *GUEST_ARGUMENTS],
                    stdin=self._guest_end.fileno(),
                    stdout=self._guest_end.fileno(),
                    stderr=self._guest_stderr.fileno(),
                    pass_fds=[*passed, writer],
                    env={"LC_ALL": "C.UTF-8", "PATH": "/usr/bin:/bin:/run/current-system/sw/bin"},
                    cwd="/",
                    start_new_session=True,  # Ctrl-C is the worker's to handle.
                )
            finally:
                os.close(writer)
            if report := info.read():
                facts = msgspec.json.decode(report)
                self.guest, self.namespace = facts["child-pid"], facts["mnt-namespace"]
                with suppress(ProcessLookupError):
                    self.cgroup.admit(self.guest)

    def _make_storage(self, storage: Path) -> tuple[str, str]:
        private_folder(storage.parent)
        folders = str(storage / "state"), str(storage / "workspace")
        for folder in folders:
            os.makedirs(folder, exist_ok=True)
        claim(storage, self._settings.sandbox_uid)
        return folders

    def _drop_root(self, paths: list[str], users_folders: set[str]) -> tuple[list[str], dict[str, str]]:
        """As root: a command prefix that drops to the sandbox's uid, and where bubblewrap then finds each path."""
        if os.geteuid():
            return [], {}
        from plugbox.sandbox.bubblewrap.staging import stage

        uid = self._settings.sandbox_uid
        # `setpriv`, since Popen's own `user` would fork the whole worker.
        return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"], stage(paths, users_folders, uid)

    def _pin_cpus(self) -> bool:
        """Without a cgroup, hold the CPU limit by giving the sandbox only so many cores."""
        cores, allowed = sorted(os.sched_getaffinity(0)), ceil(self._settings.limits.cpus)
        if "cpu" in self._hierarchy.parents or allowed >= len(cores):
            return False
        first = int.from_bytes(os.urandom(2))
        os.sched_setaffinity(0, {cores[(first + step) % len(cores)] for step in range(allowed)})
        return True

    def last_error(self) -> str:
        """The last line that bubblewrap or the guest wrote to stderr."""
        try:
            tail = self._stderr.recv(1 << 20, socket.MSG_DONTWAIT | socket.MSG_PEEK)[-500:]
        except OSError:
            return ""
        return tail.decode(errors="replace").strip().rpartition("\n")[2].rstrip(".")

    def wait(self, seconds: float) -> int | None:
        """bubblewrap's exit status, if it ends in time. It outlives every process of its sandbox."""
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(seconds) if self.process else None
        return None

    def release(self) -> None:
        """End the sandbox, remove its cgroup, and give the user's folders back."""
        if self.process and self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.guest or self.process.pid, 9)
            self.wait(10)
        self.cgroup.remove()
        self._stderr.close()
        if self.shared:
            self.shared.release()
