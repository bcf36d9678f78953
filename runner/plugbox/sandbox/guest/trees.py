"""Walks over folder trees that a plugin may have made: any depth, any mode, any symlink."""

from __future__ import annotations

import os
import stat

from plugbox.sandbox.guest.system import pids
from plugbox.sandbox.guest.walk import FOLDER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from io import BufferedReader, BufferedWriter


def walk_bottom_up(
    path: str, access: int = stat.S_IRUSR | stat.S_IXUSR, omit: Callable[[int, str], bool] | None = None
) -> Iterator[tuple[int, str, os.stat_result]]:
    """Yield `path` and all below it, children first, as (folder's descriptor, name, status).

    It follows no symlink, and holds one descriptor however deep the tree is. A folder whose mode lacks `access`
    has it while the walk is inside. It stops with an error if that folder is moved meanwhile. `omit` takes a
    folder's descriptor and a name.
    """
    parent, name = os.path.split(path)
    here = os.open(parent or ".", os.O_RDONLY | os.O_DIRECTORY)
    try:
        stack = [("", os.fstat(here), [name])]
        while len(stack) > 1 or stack[0][2]:
            if not stack[-1][2]:
                name, status, _ = stack.pop()
                here = _move(here, "..")
                if not os.path.samestat(os.fstat(here), stack[-1][1]):
                    raise OSError(f"{name} was moved while it was read")
                if _locked(status, access):
                    os.chmod(name, status.st_mode & 0o777, dir_fd=here)
                yield here, name, status
                continue
            name = stack[-1][2].pop()
            try:
                if omit and omit(here, name):
                    continue
                status = os.stat(name, dir_fd=here, follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    if _locked(status, access):
                        os.chmod(name, status.st_mode & 0o777 | access, dir_fd=here)
                    here = _move(here, name)
                    stack.append((name, status, os.listdir(here)))
                    continue
            except FileNotFoundError:
                continue
            yield here, name, status
    finally:
        os.close(here)


def _locked(folder: os.stat_result, access: int) -> bool:
    return folder.st_mode & access != access and os.geteuid() != 0


def _move(folder: int, name: str) -> int:
    there = os.open(name, FOLDER, dir_fd=folder)
    os.close(folder)
    return there


def remove(path: str) -> None:
    if os.path.lexists(path):
        for folder, name, status in walk_bottom_up(path, stat.S_IRWXU, _unlinked):
            (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(name, dir_fd=folder)


def _unlinked(folder: int, name: str) -> bool:
    """Delete the entry, unless it is a folder. Most are not, and so need no `stat`."""
    try:
        os.unlink(name, dir_fd=folder)
    except (IsADirectoryError, PermissionError):  # A refusal is met again, if the entry is a file.
        return False
    return True


def delete(source: BufferedReader, sink: BufferedWriter, paths: list[str], remake: Sequence[str] = ()) -> None:
    """A job: remove each path, with all below it; then make the folders in `remake`."""
    for path in paths:
        remove(path)
    for folder in remake:
        os.makedirs(folder)


def link(source: BufferedReader, sink: BufferedWriter, links: dict[str, str]) -> None:
    """A job: make each path a symlink to its target. A file or folder that is in the way is renamed."""
    for path, target in links.items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.symlink(target, draft := f"{path}.{os.urandom(4).hex()}")
        if os.path.lexists(path) and not os.path.islink(path):
            os.rename(path, f"{draft}.earlier")
        os.rename(draft, path)


def usage(source: BufferedReader, sink: BufferedWriter, paths: list[str]) -> None:
    """A job: print the bytes that the trees take on disk, with their deleted files that are still open."""
    devices = {os.stat(path).st_dev for path in paths}
    total = 0
    shared = {}  # Files that may be met twice, by inode.
    for path in paths:
        for _, _, status in walk_bottom_up(path):
            if status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
                shared[status.st_dev, status.st_ino] = status.st_blocks
            else:
                total += max(status.st_blocks, 8)  # An empty file still takes an inode.
    for status in _open_files():
        if not status.st_nlink and status.st_dev in devices:
            shared[status.st_dev, status.st_ino] = status.st_blocks
    sink.write(b"%d" % ((total + sum(shared.values())) * 512))


def _open_files() -> Iterator[os.stat_result]:
    for pid in pids():
        try:
            for fd in os.listdir(f"/proc/{pid}/fd"):
                yield os.stat(f"/proc/{pid}/fd/{fd}")
        except OSError:
            continue
