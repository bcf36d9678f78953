"""Mounts the user's own folders, with their protected paths."""

import os
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from plugbox.errors import SandboxError

if TYPE_CHECKING:
    from plugbox.sandbox.protected_paths import Mount

#: Keeps a descriptor open for bubblewrap, and returns its number as an argument.
Keep = Callable[[int], str]


def open_without_links(folder: str) -> int:
    """Open a real path. One shared folder may lie in another, where a sandbox can put a link in its place."""
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    if os.readlink(f"/proc/thread-self/fd/{fd}") != folder:
        os.close(fd)
        raise SandboxError(f"The sandbox did not start: {folder} has just become a symlink.")
    return fd


def mounts(planned: Sequence["Mount"], sources: Mapping[str, str], keep: Keep) -> list[str]:
    """Arguments for bubblewrap. `sources` maps a folder to where bubblewrap finds it, if that differs.

    A sandbox can write here, so each part is opened without following links, and mounted by its descriptor.
    """

    @cache
    def opened(base: Path, path: PurePath) -> int:
        if path.name:
            fd = os.open(path.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=opened(base, path.parent))
        else:
            fd = open_without_links(sources.get(str(base), str(base)))
        stack.callback(os.close, fd)
        if stat.S_ISLNK(os.fstat(fd).st_mode):
            raise SandboxError(f"The sandbox did not start: {base / path} has just become a symlink.")
        return fd

    arguments = []
    with ExitStack() as stack:
        for base, path, target, access in planned:
            if access == "hidden":
                arguments += ["--tmpfs", str(target), "--remount-ro", str(target)]
            else:
                bind = "--bind-fd" if access == "writable" else "--ro-bind-fd"
                arguments += [bind, keep(os.dup(opened(base, path))), str(target)]
    return arguments
