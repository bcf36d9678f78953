"""Plans the mounts that share the user's own folders, and keep a sandbox from what the host runs or trusts there."""

import os
import stat
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

from plugbox.errors import InvalidInput
from plugbox.log import log
from plugbox.sandbox import git, layout
from plugbox.sandbox.backend import PluginFolder, Workspace
from plugbox.sandbox.clean_up import CleanUp
from plugbox.sandbox.wrappers import GIT_FOLDER

Access = Literal["writable", "read-only", "hidden"]
#: Each takes two mounts, and at the start three of the usual 1,024 descriptors.
MAX_PATHS = 200
#: Top-level folders that are the sandbox's own, so that no folder of the host can be shown at its path in them.
_RESERVED = ("bin", "dev", "etc", "lib", "lib32", "lib64", "nix", "proc", "sbin", "sys", "usr", layout.WORKSPACE[1:])


class Mount(NamedTuple):
    """One path of the user's to mount. Even a writable one protects, since a mount point cannot be renamed."""

    #: A folder of the host that no sandbox can replace, and a path in it that must be reached through no link.
    base: Path
    path: PurePath
    target: PurePath
    access: Access


class SharedFolders:
    """One sandbox's use of the user's folders: the workspace, and those of its plugins. Making and releasing block."""

    def __init__(
        self, workspace: Workspace | None, folders: Sequence[PluginFolder], home: Path, taken: Sequence[str] = ()
    ) -> None:
        """All paths are resolved. No plugin's folder is shown at a path that overlaps one of `taken`."""
        self._home, self._taken = home, [PurePath(path) for path in taken]
        #: The host's paths at which plugins' folders are shown.
        self._shown: list[Path] = []
        #: Each comes after those that it lies in.
        self.mounts: list[Mount] = []
        #: Links to make in the sandbox's root, with their targets.
        self.links: dict[PurePath, str] = {}
        self.home_links: dict[str, dict[str, str]] = {}
        #: Whether programs may set the set-gid bit, which every subfolder of a set-gid folder has and `chmod` keeps.
        self.allows_set_gid = False
        self._git_identity = git.identity(workspace.path) if workspace and workspace.git else {}
        self._protects_git = bool(workspace and not workspace.read_only and not workspace.git)
        self._clean_ups: list[CleanUp] = []
        with ExitStack() as self._stack:
            # A folder comes before those in it, and of two plugins' mounts of one folder the writable one is shown.
            for folder in sorted(filter(self._is_usable, folders), key=lambda it: (it.path, it.read_only)):
                self._add_folder(folder, workspace)
            if workspace:
                self._add_workspace(workspace)
            for clean_up in self._clean_ups:
                clean_up.has_placeholder = bool(self._protects_git and workspace and workspace.path == clean_up.root)
                clean_up.set_gid_since = time.time() - 2 if self.allows_set_gid else None
                if clean_up.protected or clean_up.set_gid_since:
                    self._stack.enter_context(clean_up.pending())
            self.release = self._stack.pop_all().close

    def environment(self, variables: dict[str, str]) -> dict[str, str]:
        """The variables of the sandbox's programs, with what git needs."""
        if self._protects_git:
            return variables | {"PATH": f"{GIT_FOLDER}:{variables.get('PATH', os.defpath)}"}
        return variables | self._git_identity

    def _is_usable(self, folder: PluginFolder) -> bool:
        """One plugin's folder may be on a disk that is unplugged, and that should stop no other plugin."""
        try:
            check_folder(folder.path, self._home)
        except InvalidInput as error:
            log.warning("folder_not_shared", plugin=folder.plugin, reason=error.message)
            return False
        return True

    def _add_folder(self, folder: PluginFolder, workspace: Workspace | None) -> None:
        places, own = [PurePath(folder.target)], PurePath(layout.plugin_host_folders(folder.plugin))
        outer = next((it for it in self.mounts if it.target.parent == own and it.base in folder.path.parents), None)
        if outer:  # It lies in each mount of that one.
            places.append(outer.target / folder.path.relative_to(outer.base))
            places += [folder.path] if any(it.target == outer.base for it in self.mounts) else []
        elif Path.home().resolve() in folder.path.parents:
            in_home = f"{layout.plugin_home(folder.plugin)}/{folder.path.relative_to(Path.home().resolve())}"
            self.home_links.setdefault(folder.plugin, {})[in_home] = folder.target
        shown = [*self._shown, *([workspace.path] if workspace else [])]
        if not can_show_at_own_path(folder.path) or any(_overlap(folder.path, path) for path in self._taken):
            log.warning("folder_not_at_own_path", plugin=folder.plugin, folder=str(folder.path), shown_at=folder.target)
        elif not any(map(folder.path.is_relative_to, shown)):
            self._shown.append(folder.path)
            if folder.path.is_relative_to("/tmp"):  # A mount there would be open to every program.
                self.links[folder.path] = folder.target
            else:  # By this link the guest knows to close the path to others.
                self.links[PurePath(f"{layout.HOST_FOLDERS}/.host-paths/{len(self._shown)}")] = str(folder.path)
                places.append(folder.path)
        self._add(Workspace(folder.path, folder.read_only), places)

    def _add_workspace(self, workspace: Workspace) -> None:
        root = workspace.path
        if root.is_relative_to(self._home):
            raise InvalidInput(f"The workspace {root} lies in Plugbox's state folder; name another.")
        if self._protects_git:
            git.hold_placeholder(root / ".git", self._stack)
        # Git in a linked work tree or a submodule needs the repository, at the path that `.git` names.
        linked = git.linked_repository(root)
        if (
            linked
            and self._is_free(linked)
            and not any(_overlap(linked, it) for it in (root, self._home, *self._shown))
        ):
            self.mounts.append(Mount(linked, PurePath(), linked, "writable" if workspace.git else "read-only"))
        self._add(workspace, [PurePath(layout.WORKSPACE), *([root] if self._is_free(root) else [])])

    def _is_free(self, path: Path) -> bool:
        return can_show_at_own_path(path) and not any(map(path.is_relative_to, self.links))

    def _add(self, folder: Workspace, places: list[PurePath]) -> None:
        """Mount a folder at each of the places, with what must be protected in it."""
        root = folder.path
        wanted: dict[Path, Access] = {root: "read-only" if folder.read_only else "writable"}
        if not folder.read_only:
            protected = None if folder.git else self._protect_git(root)
            wanted |= dict.fromkeys(protected.paths if protected else (), "read-only")
            self._clean_ups.append(CleanUp(root, self._home, protected))
            self.allows_set_gid |= bool(root.stat().st_mode & stat.S_ISGID)
        if self._home.is_relative_to(root):
            wanted[self._home] = "hidden"
        paths = _with_parents(root, wanted)
        _check_count(root, len(paths))
        self.mounts += [Mount(root, path, place / path, access) for place in places for path, access in paths.items()]

    def _protect_git(self, root: Path) -> git.Protected:
        if (top := root / ".git").is_symlink():
            raise InvalidInput(f"{top} is a symlink, which cannot be protected; share the folder with `:ro`.")
        found = git.find(root, self._home)
        _check_count(root, len(found.pointers) + sum(folder.name == ".git" for folder in found.folders))
        return git.Protected(git.trusted_paths(root, found), list(found.pointers.items()))


def check_folder(path: Path, home: Path) -> None:
    """Raise `InvalidInput` unless a plugin can be given this folder. `home` is the state folder."""
    if not os.path.isdir(path):
        raise InvalidInput(f"{path} is not a folder.")
    if os.path.realpath(path) != str(path):  # A sandbox may have put the link there.
        raise InvalidInput(f"{path} has a symlink in it; name the folder by its real path.")
    if path.is_relative_to(home.resolve()) or not path.name or path.parts[1] in ("proc", "sys", "dev"):
        raise InvalidInput(f"{path} belongs to the system or to Plugbox's state, and cannot be shared.")


def _with_parents(root: Path, wanted: dict[Path, Access]) -> dict[PurePath, Access]:
    """The mounts, relative to `root`. The folders above each are mounted too, so that none can be swapped."""
    paths: dict[Path, Access] = {}
    for path, access in sorted(wanted.items()):
        parents = [folder for folder in reversed(path.parents) if folder.is_relative_to(root)]
        outer = next((paths[folder] for folder in reversed(parents) if folder in paths), None)
        if outer not in (access, "hidden"):
            paths |= {folder: outer for folder in parents if outer and folder not in paths} | {path: access}
    return {PurePath(path.relative_to(root)): access for path, access in paths.items()}


def _check_count(root: Path, count: int) -> None:
    if count > MAX_PATHS:
        raise InvalidInput(
            f"{root} holds too many git repositories to protect ({MAX_PATHS} paths at most). "
            "Name a narrower folder, or share it with `:ro`."
        )


def _overlap(first: PurePath, second: PurePath) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)


def can_show_at_own_path(path: PurePath) -> bool:
    """Whether a folder of the host can be mounted at the same path, and hide nothing that a sandbox needs."""
    top = path.parts[1] if path.name else "bin"
    is_plugboxs = top.startswith("plugbox") or path.is_relative_to("/opt/plugbox")
    return top not in _RESERVED and not is_plugboxs and str(path) not in ("/tmp", "/opt")
