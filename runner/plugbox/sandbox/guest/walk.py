"""Reads a folder tree from the top down, with each entry's path. It follows no symlink."""

from __future__ import annotations

import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
#: Without O_NONBLOCK, a FIFO that has taken a file's place would hold the job for ever.
FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def nothing(path: str, name: str) -> bool:
    return False


def walk_top_down(
    top: int, omit: Callable[[str, str], bool] = nothing, *, unlock: bool = False, deep: bool = True
) -> Iterator[tuple[int, str, str, os.stat_result]]:
    """Yield (folder's descriptor, name, path, status) for all below `top`, by name, each folder before its content.

    `omit` takes a path and a name. A folder that its owner may not read counts as empty, or with `unlock` is
    readable while the walk is in it.
    """
    stack: list[tuple[int, str, Iterator[str], int | None]] = [(os.dup(top), "", iter(sorted(os.listdir(top))), None)]
    try:
        while stack:
            folder, prefix, names, locked_mode = stack[-1]
            if (name := next(names, None)) is None:
                stack.pop()
                _leave(folder, locked_mode)
                continue
            if omit(path := prefix + name, name):
                continue
            try:
                status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            except (FileNotFoundError, PermissionError):
                continue
            yield folder, name, path, status
            if deep and stat.S_ISDIR(status.st_mode):
                locked = unlock and status.st_mode & 0o500 != 0o500
                try:
                    if locked:
                        os.chmod(name, status.st_mode & 0o777 | 0o500, dir_fd=folder)
                    inner = os.open(name, FOLDER, dir_fd=folder)
                except (FileNotFoundError, NotADirectoryError):
                    continue
                except PermissionError:
                    if unlock:
                        raise
                    continue
                stack.append((inner, f"{path}/", iter(sorted(os.listdir(inner))), status.st_mode if locked else None))
    finally:
        for folder, _, _, locked_mode in reversed(stack):
            _leave(folder, locked_mode)


def _leave(folder: int, mode: int | None) -> None:
    if mode is not None:
        os.fchmod(folder, mode & 0o777)
    os.close(folder)
