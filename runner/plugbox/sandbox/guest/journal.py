"""Swaps unpacked data for a session's own, so that after a kill at any moment it is wholly old or wholly new.

The workspace and the state are separate mounts, so no one rename can do it. Each has a stage with `new` and `old`.
The state's stage is the journal: it is made first, names the other stage, and goes last. Once it holds `committed`,
`settle` rolls forward, and until then back. Every step of that can be done again.
"""

from __future__ import annotations

import fcntl
import os
import stat

from plugbox.sandbox.guest.trees import remove

TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BufferedReader, BufferedWriter

_STAGE = ".plugbox-restore-"
#: Their names hold the journal's version.
_POINTER, _COMMITTED = "workspace.1", "committed.1"
_THREADS, _BRANCHES, _BRANCH_DEPTH = 8, 32, 12


def lock(journal: str) -> int:
    """Commands that start together settle in turn, and after the last job of a sandbox that is dying."""
    fd = os.open(f"{journal}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    fcntl.flock(fd, fcntl.LOCK_EX)
    return fd


def begin(journal: str, workspace: str) -> tuple[str, str]:
    """Make the folders that take the new state and the new workspace. The caller holds the lock."""
    _settle(journal, workspace)
    os.makedirs(f"{journal}/new")
    os.symlink(name := _STAGE + os.urandom(8).hex(), f"{journal}/{_POINTER}")
    _make_writable(workspace)
    os.makedirs(f"{workspace}/{name}/new")
    return f"{journal}/new", f"{workspace}/{name}/new"


def commit(source: BufferedReader, sink: BufferedWriter, journal: str, workspace: str) -> None:
    lock(journal)
    stage = _stage(journal, workspace)
    if not stage or not os.path.isdir(f"{stage}/new") or not os.path.isdir(f"{journal}/new"):
        raise OSError("a program of the session deleted what was unpacked")
    os.mkdir(f"{journal}/{_COMMITTED}")
    _settle(journal, workspace)


def settle(source: BufferedReader, sink: BufferedWriter, journal: str, workspace: str | None) -> None:
    """Without `workspace`, a user's folder is mounted in its place, and that half waits for a later start."""
    lock(journal)
    _settle(journal, workspace)


def _settle(journal: str, workspace: str | None) -> None:
    stage = _stage(journal, workspace) if workspace else None
    if os.path.isdir(f"{journal}/{_COMMITTED}"):
        _swap(os.path.dirname(journal), journal, whole=False)
        if workspace and stage:
            _swap(workspace, stage, whole=True)
    if workspace:
        if os.path.isdir(f"{journal}/{_COMMITTED}"):
            os.rmdir(f"{journal}/{_COMMITTED}")
        if stage:
            _discard(stage)
        _discard(journal)


def _discard(path: str) -> None:
    """Deleting mostly waits for the disk, so the branches of a large tree go side by side."""
    branches = [path]
    while 0 < len(branches) < _BRANCHES and branches[0].count("/") < _BRANCH_DEPTH:
        branches = [inner for folder in branches for inner in _folders_in(folder)]
    if len(branches) >= _BRANCHES:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_THREADS) as pool:
            for start in range(_THREADS):  # What fails here is met again below.
                pool.submit(list, map(remove, branches[start::_THREADS]))
    remove(path)


def _folders_in(path: str) -> list[str]:
    if os.path.islink(path) or not os.path.isdir(path) or not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        return []
    return [entry.path for entry in os.scandir(path) if entry.is_dir(follow_symlinks=False)]


def _stage(journal: str, workspace: str) -> str | None:
    name = os.readlink(pointer) if os.path.islink(pointer := f"{journal}/{_POINTER}") else ""
    return f"{workspace}/{name}" if name.startswith(_STAGE) and "/" not in name else None


def _swap(root: str, stage: str, *, whole: bool) -> None:
    """Replace all that is in `root`, or only what `new` has a successor for."""
    new, old, incoming = f"{stage}/new", f"{stage}/old", f"{stage}/incoming"
    _make_writable(root)
    if os.path.isdir(new):
        os.makedirs(old, exist_ok=True)
        present = set(os.listdir(root)) - {os.path.basename(stage)}
        for name in present if whole else present.intersection(os.listdir(new)):
            _move(name, root, old)
        os.rename(new, incoming)
    if os.path.isdir(incoming):
        for name in os.listdir(incoming):
            _move(name, incoming, root)


def _move(name: str, here: str, there: str) -> None:
    remove(f"{there}/{name}")  # A start makes an empty home folder, if it finds none.
    mode = _make_writable(f"{here}/{name}")  # Moving a folder rewrites its `..`.
    os.rename(f"{here}/{name}", f"{there}/{name}")
    if mode is not None:
        os.chmod(f"{there}/{name}", mode)


def _make_writable(path: str) -> int | None:
    """Returns the mode that a folder had, if it had to change."""
    mode = os.lstat(path).st_mode
    if not stat.S_ISDIR(mode) or mode & stat.S_IWUSR:
        return None
    os.chmod(path, mode & 0o777 | stat.S_IRWXU)
    return mode & 0o1777
