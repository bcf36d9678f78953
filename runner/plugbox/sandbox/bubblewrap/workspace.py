"""Mounts the user's own project, and shields the parts of it that the host would run or trust."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from plugbox.errors import InvalidInput
from plugbox.sandbox.backend import Workspace
from plugbox.sandbox.layout import WORKSPACE

#: Keeps a descriptor open for bubblewrap, and returns its number as an argument.
Keep = Callable[[int], str]


def mounts(workspace: Workspace, source: str, home: Path, keep: Keep) -> list[str]:
    """Arguments for bubblewrap. `source` is where it finds the folder.

    A sandbox can write here, so each part is opened without following links, and mounted by its descriptor.
    """
    bind = "--ro-bind-fd" if workspace.read_only else "--bind-fd"
    root = os.open(source, os.O_PATH | os.O_DIRECTORY)
    arguments = [bind, keep(root), WORKSPACE]
    if not workspace.read_only:
        arguments += _git(root, keep)
    if workspace.path.is_relative_to(home):
        raise InvalidInput(f"The workspace {workspace.path} lies in Plugbox's state folder; name another.")
    if home.is_relative_to(workspace.path):
        # A mount point cannot be renamed, so the state folder cannot be swapped for one with other settings.
        folder, target = root, WORKSPACE
        for name in home.relative_to(workspace.path).parts[:-1]:
            folder, target = _open(folder, name), f"{target}/{name}"
            arguments += [bind, keep(folder), target]
        arguments += ["--tmpfs", f"{target}/{home.name}", "--remount-ro", f"{target}/{home.name}"]
    return arguments


def _open(folder: int, name: str) -> int:
    return os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)


def _kind(folder: int, name: str) -> int | None:
    with suppress(FileNotFoundError):
        return stat.S_IFMT(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode)
    return None


def _git(root: int, keep: Keep) -> list[str]:
    """Git on the host runs what `hooks` holds and what `config` names."""
    kind = _kind(root, ".git")
    if kind == stat.S_IFLNK:
        raise InvalidInput("The workspace's .git is a symlink, which cannot be shielded; share it with `:ro`.")
    if kind is None:
        return []
    git, target = _open(root, ".git"), f"{WORKSPACE}/.git"
    usual = {"hooks": stat.S_IFDIR, "config": stat.S_IFREG}
    if kind != stat.S_IFDIR or any(_kind(git, name) != expected for name, expected in usual.items()):
        return ["--ro-bind-fd", keep(git), target]  # What is absent or a link cannot be mounted over.
    arguments = ["--bind-fd", keep(git), target]
    # Submodules and linked work trees have hooks and configs of their own.
    for name in (*usual, "config.worktree", "modules", "worktrees"):
        if _kind(git, name) in usual.values():
            arguments += ["--ro-bind-fd", keep(_open(git, name)), f"{target}/{name}"]
    return arguments
