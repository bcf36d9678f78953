"""Changes what one running sandbox sees, above all to show it installs.

Two overlays on one folder of changes would not see each other's writes. So when commands overlap on a session, the
later sandbox takes the mount of the earlier one, which it finds by a locked file beside the storage.
"""

import fcntl
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

from plugbox.errors import SessionBusy
from plugbox.locks import FileLock
from plugbox.log import log
from plugbox.sandbox import layout
from plugbox.sandbox.backend import Install
from plugbox.sandbox.bubblewrap.ownership import claim
from plugbox.state import opened_folder, private_folder

_MOUNTER = str(Path(__file__).with_name("mounter.py"))
_WORK = f"{layout.STATE}/overlay-work"


def install_folder(storages: Path, install: Install) -> Path:
    return storages / install.id / "state" / install.changes.removeprefix(f"{layout.STATE}/")


class Views:
    """The methods block, and say whether the change was made."""

    def __init__(self, storage: Path, guest: int, namespace: int, sandbox_uid: int) -> None:
        self._storage, self._sandbox_uid = storage, sandbox_uid
        self._guest, self._namespace = guest, namespace
        self._held: dict[str, FileLock] = {}

    def mount_for_building(self, install: Install) -> bool:
        return self._mount("bind", install, install.changes)

    def mount(self, install: Install) -> bool:
        key = sha256(install.root.encode()).hexdigest()[:16]
        holders = private_folder(self._storage / "views" / key)
        with opened_folder(holders) as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            try:
                if replaced := self._held.pop(key, None):
                    replaced.release()
                mounted = self._join_or_mount(install, holders, f"{_WORK}/{key}")
                if replaced and not mounted:
                    raise install.in_use()
                name = f"{install.id} {self._guest} {self._namespace}"
                if mounted and (lock := FileLock.take(holders / name)):
                    self._held[key] = lock
                return mounted
            finally:
                fcntl.flock(turn, fcntl.LOCK_UN)  # A child that is being started may have a copy of the descriptor.

    def hide_processes(self) -> None:
        if cause := self._run_mounter("hide", "/proc"):
            log.warning("command_lines_not_hidden", cause=cause)

    def route_to_loopback(self, network: str) -> bool:
        if cause := self._run_mounter("route", network, kind="net"):
            log.info("route_not_added", network=network, cause=cause)
        return not cause

    def release(self) -> None:
        while self._held:
            self._held.popitem()[1].release()

    def _join_or_mount(self, install: Install, holders: Path, work: str) -> bool:
        for holder in list(holders.iterdir()):
            if abandoned := FileLock.take(holder, create=False):
                holder.unlink()
                abandoned.release()
                continue
            install_id, guest, inode = holder.name.split(" ")
            try:
                with _open_namespace(int(guest), int(inode)) as other:
                    if install_id != install.id:
                        raise install.in_use()
                    if self._mount("join", install, str(other.fileno()), passed=(other.fileno(),)):
                        return True
            except (FileNotFoundError, ProcessLookupError):
                continue  # That sandbox has ended.
            raise SessionBusy(f"Another command of this session uses {install.name}; try again when it ends.")
        if not (lower := install_folder(self._storage.parent, install)).is_dir():
            return False
        claim(self._storage.parent / install.id, self._sandbox_uid)
        return self._mount("overlay", install, str(lower), install.changes, work)

    def _mount(self, action: str, install: Install, *arguments: str, passed: tuple[int, ...] = ()) -> bool:
        if cause := self._run_mounter(action, install.root, *arguments, passed=passed):
            log.info("install_not_mounted", install=install.name, cause=cause)
        return not cause

    def _run_mounter(self, action: str, *arguments: str, passed: tuple[int, ...] = (), kind: str = "mnt") -> str | None:
        """Return why it failed, if it did."""
        with _open_namespace(self._guest, self._namespace, kind) as namespace:
            done = subprocess.run(
                [sys.executable, "-I", "-S", _MOUNTER, action, str(namespace.fileno()), *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                pass_fds=[namespace.fileno(), *passed],
                start_new_session=True,
            )
        return (done.stderr.decode(errors="replace") or "it was killed") if done.returncode else None


@contextmanager
def _open_namespace(guest: int, inode: int, kind: str = "mnt") -> Iterator[BinaryIO]:
    """`inode` is that of the guest's mount namespace. It tells the guest from a later process with the same id."""
    with open(f"/proc/{guest}/ns/{kind}", "rb") as namespace:
        if os.stat(f"/proc/{guest}/ns/mnt").st_ino != inode:
            raise ProcessLookupError("the sandbox has ended")
        yield namespace
