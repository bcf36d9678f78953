"""Mounts the user's own project, with its protected paths."""

import os
import stat
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path, PurePath

from plugbox.sandbox.backend import Workspace
from plugbox.sandbox.layout import WORKSPACE
from plugbox.sandbox.protected_paths import protected_paths

#: Keeps a descriptor open for bubblewrap, and returns its number as an argument.
Keep = Callable[[int], str]


def mounts(workspace: Workspace, source: str, home: Path, keep: Keep) -> list[str]:
    """Arguments for bubblewrap. `source` is where it finds the folder.

    A sandbox can write here, so each part is opened without following links, and mounted by its descriptor.
    """

    @cache
    def opened(path: PurePath) -> int:
        if path.name:
            fd = os.open(path.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=opened(path.parent))
        else:
            fd = os.open(source, os.O_PATH | os.O_DIRECTORY)
        stack.callback(os.close, fd)
        return fd

    def kind(path: PurePath) -> int | None:
        try:
            return stat.S_IFMT(os.fstat(opened(path)).st_mode)
        except FileNotFoundError:
            return None

    arguments = []
    with ExitStack() as stack:
        for path, access in protected_paths(workspace, home, kind):
            target = str(WORKSPACE / path)
            if access == "hidden":
                arguments += ["--tmpfs", target, "--remount-ro", target]
            else:
                bind = "--bind-fd" if access == "writable" else "--ro-bind-fd"
                arguments += [bind, keep(os.dup(opened(path))), target]
    return arguments
