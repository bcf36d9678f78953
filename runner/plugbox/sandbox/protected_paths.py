"""Plans the mounts that share the user's own folder, and keep a sandbox from what the host runs or trusts in it."""

import fcntl
import os
import stat
import time
from contextlib import ExitStack, suppress
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

from plugbox.errors import InvalidInput
from plugbox.sandbox import git, layout
from plugbox.sandbox.backend import Workspace
from plugbox.sandbox.wrappers import GIT_FOLDER

Access = Literal["writable", "read-only", "hidden"]
#: Each takes two mounts, and at the start three of the usual 1,024 descriptors.
MAX_PATHS = 200
#: Top-level folders that are the sandbox's own, so that no folder of the host can be shown at its path in them.
_RESERVED = ("bin", "dev", "etc", "lib", "lib32", "lib64", "nix", "proc", "sbin", "sys", "usr", layout.WORKSPACE[1:])


class Mount(NamedTuple):
    """Even a writable one protects, since a mount point cannot be renamed."""

    #: A folder of the host that no sandbox can replace, and a path in it that must be reached through no link.
    base: Path
    path: PurePath
    target: PurePath
    access: Access


class SharedWorkspace:
    """One sandbox's use of the user's folder. Making and releasing it block."""

    def __init__(self, workspace: Workspace, home: Path) -> None:
        """Both folders are resolved paths."""
        self.root, self._home = workspace.path, home
        if self.root.is_relative_to(home):
            raise InvalidInput(f"The workspace {self.root} lies in Plugbox's state folder; name another.")
        #: Whether programs may set the set-gid bit, which every folder made here has and `chmod` keeps.
        self.allows_set_gid = not workspace.read_only and bool(self.root.stat().st_mode & stat.S_ISGID)
        self._git_identity = git.identity(self.root) if workspace.git else {}
        self._protects_git = not workspace.read_only and not workspace.git
        with ExitStack() as stack:
            if self.allows_set_gid:
                stack.callback(_clear_set_gid, self.root, time.time() - 2)
            paths: dict[Path, Access] = {self.root: "read-only" if workspace.read_only else "writable"}
            if self._protects_git:
                paths |= dict.fromkeys(self._protect_git(stack), "read-only")
            if home.is_relative_to(self.root):
                paths[home] = "hidden"
            #: Each comes after those that it lies in.
            self.mounts = self._linked_repository(workspace) + self._mounts(paths)
            self.release = stack.pop_all().close

    def environment(self, variables: dict[str, str]) -> dict[str, str]:
        """The variables of the sandbox's programs, with what git needs."""
        if self._protects_git:
            return variables | {"PATH": f"{GIT_FOLDER}:{variables.get('PATH', os.defpath)}"}
        return variables | self._git_identity

    def _protect_git(self, stack: ExitStack) -> set[Path]:
        top = self.root / ".git"
        if top.is_symlink():
            raise InvalidInput(f"{top} is a symlink, which cannot be protected; share the folder with `:ro` or `:git`.")
        _hold_placeholder(top, stack)
        found = git.find(self.root, self._home)
        self._check_count(len(found.pointers) + sum(folder.name == ".git" for folder in found.folders))
        protected = git.trusted_paths(self.root, found)
        stack.callback(git.disarm, self.root, found, protected, self._home)
        return protected

    def _mounts(self, wanted: dict[Path, Access]) -> list[Mount]:
        """The folders above a protected path are mounted too, so that none can be swapped for another."""
        paths: dict[Path, Access] = {}
        for path, access in sorted(wanted.items()):
            parents = [folder for folder in reversed(path.parents) if folder.is_relative_to(self.root)]
            outer = next((paths[folder] for folder in reversed(parents) if folder in paths), None)
            if outer not in (access, "hidden"):
                paths |= {folder: outer for folder in parents if outer and folder not in paths} | {path: access}
        self._check_count(len(paths))
        places = [PurePath(layout.WORKSPACE), *([self.root] if can_show_at_own_path(self.root) else [])]
        relative = {PurePath(path.relative_to(self.root)): access for path, access in paths.items()}
        return [Mount(self.root, path, place / path, access) for place in places for path, access in relative.items()]

    def _linked_repository(self, workspace: Workspace) -> list[Mount]:
        """Git in a linked work tree or a submodule needs the repository, at the path that `.git` names."""
        folder = git.linked_repository(self.root)
        if not folder or not can_show_at_own_path(folder):
            return []
        if any(folder.is_relative_to(other) or other.is_relative_to(folder) for other in (self.root, self._home)):
            return []
        return [Mount(folder, PurePath(), folder, "writable" if workspace.git else "read-only")]

    def _check_count(self, count: int) -> None:
        if count > MAX_PATHS:
            raise InvalidInput(
                f"The workspace {self.root} holds too many git repositories to protect ({MAX_PATHS} paths at most). "
                "Name a narrower folder, or share it with `:ro`."
            )


def can_show_at_own_path(path: PurePath) -> bool:
    """Whether a folder of the host can be mounted at the same path, and hide nothing that a sandbox needs."""
    top = path.parts[1] if path.name else "bin"
    is_plugboxs = top.startswith("plugbox") or path.is_relative_to("/opt/plugbox")
    return top not in _RESERVED and not is_plugboxs and str(path) not in ("/tmp", "/opt")


def _hold_placeholder(path: Path, stack: ExitStack) -> None:
    """Where there is no `.git`, keep an empty one to mount over, which git ignores. Its last user removes it."""

    def remove(folder: int) -> None:
        with suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.rmdir()
        os.close(folder)

    while not os.path.lexists(path) or (path.is_dir() and not os.listdir(path)):
        try:
            path.mkdir(exist_ok=True)
        except OSError:
            return  # Then the sandbox cannot make one either.
        with suppress(FileNotFoundError):  # Another command has just removed it.
            folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            fcntl.flock(folder, fcntl.LOCK_SH)
            if os.fstat(folder).st_nlink:
                if not os.geteuid():
                    os.fchown(folder, (owner := path.parent.stat()).st_uid, owner.st_gid)
                stack.callback(remove, folder)
                return
            os.close(folder)


def _clear_set_gid(root: Path, since: float) -> None:
    """Take the bit from each file that has changed since then, so that no set-gid program is left."""
    from plugbox.sandbox.guest.walk import FILE, FOLDER, walk_top_down

    with ExitStack() as stack, suppress(OSError):
        stack.callback(os.close, top := os.open(root, FOLDER))
        for folder, name, _, status in walk_top_down(top, unlock=True):
            if stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_ISGID and status.st_ctime >= since:
                with suppress(OSError), open(os.open(name, FILE, dir_fd=folder), "rb") as file:
                    os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode) & ~stat.S_ISGID)
