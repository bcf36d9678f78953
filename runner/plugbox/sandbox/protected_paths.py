"""Which parts of the user's own project a sandbox must not change or see, because the host runs or trusts them."""

import stat
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

from plugbox.errors import InvalidInput
from plugbox.sandbox.backend import Workspace

#: The file type (`stat.S_IFMT`) of a path in the workspace, without following a link; None if it is absent.
Kind = Callable[[PurePath], int | None]
_GIT = PurePath(".git")


class ProtectedPath(NamedTuple):
    """A mount in the workspace. Even a writable one helps, since a mount point cannot be renamed."""

    path: PurePath
    access: Literal["writable", "read-only", "hidden"]


def protected_paths(workspace: Workspace, home: Path, kind: Kind) -> list[ProtectedPath]:
    """The mounts, each after its parent, starting with the workspace itself. Both folders are resolved paths."""
    if workspace.path.is_relative_to(home):
        raise InvalidInput(f"The workspace {workspace.path} lies in Plugbox's state folder; name another.")
    whole = ProtectedPath(PurePath(), "read-only" if workspace.read_only else "writable")
    found = [whole] if workspace.read_only else [whole, *_git(kind)]
    if home.is_relative_to(workspace.path):
        # The folders above are pinned, so that the state folder cannot be swapped for one with other settings.
        hidden = PurePath(home.relative_to(workspace.path))
        for folder in reversed(hidden.parents):
            if all(folder != each.path for each in found):
                above = [each for each in found if folder.is_relative_to(each.path)]
                found.append(ProtectedPath(folder, above[-1].access))
        found.append(ProtectedPath(hidden, "hidden"))
    return found


def _git(kind: Kind) -> list[ProtectedPath]:
    """Git on the host runs what `hooks` holds and what `config` names."""
    if (git := kind(_GIT)) is None:
        return []
    if git == stat.S_IFLNK:
        raise InvalidInput("The workspace's .git is a symlink, which cannot be protected; share it with `:ro`.")
    usual = {"hooks": stat.S_IFDIR, "config": stat.S_IFREG}
    if git != stat.S_IFDIR or any(kind(_GIT / name) != expected for name, expected in usual.items()):
        return [ProtectedPath(_GIT, "read-only")]  # What is absent or a link cannot be mounted over.
    # Submodules and linked work trees have hooks and configs of their own.
    parts = [_GIT / name for name in (*usual, "config.worktree", "modules", "worktrees")]
    return [
        ProtectedPath(_GIT, "writable"),
        *(ProtectedPath(part, "read-only") for part in parts if kind(part) in usual.values()),
    ]
