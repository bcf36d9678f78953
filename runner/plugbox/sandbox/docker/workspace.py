"""Shares the user's own folders with a container."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from plugbox.errors import InvalidInput
from plugbox.sandbox.backend import PluginFolder, Workspace
from plugbox.sandbox.docker.container import User
from plugbox.sandbox.protected_paths import SharedFolders

#: Images keep this folder from other users, so nothing is shown below it.
_CLOSED = "/root"


class HostMounts(Struct, frozen=True):
    """The mounts that show the user's folders in a container."""

    shared: SharedFolders
    #: Each folder with its owner.
    owners: list[tuple[Workspace, User]]
    mounts: list[dict[str, Any]]
    #: For `entry.check_mounts`. Another sandbox may plant a link between this look and the engine's.
    inodes: list[tuple[str, int | None]]

    @property
    def links(self) -> dict[str, str]:
        return {str(path): target for path, target in self.shared.links.items()}


def share(workspace: Workspace | None, folders: Sequence[PluginFolder], home: Path, socket: str | None) -> HostMounts:
    """This blocks. The caller releases the result's `shared`."""
    owners = []
    for folder in [*([workspace] if workspace else []), *(Workspace(it.path, it.read_only) for it in folders)]:
        if socket and Path(socket).resolve().is_relative_to(folder.path):
            raise InvalidInput(f"{folder.path} holds the Docker engine's socket; name a folder that does not.")
        with suppress(FileNotFoundError):
            owners.append((folder, User((status := os.stat(folder.path)).st_uid, status.st_gid)))
    shared = SharedFolders(workspace, folders, home.resolve(), [_CLOSED])
    mounts: list[dict[str, Any]] = []
    inodes: list[tuple[str, int | None]] = []
    for base, path, target, access in shared.mounts:
        if target.is_relative_to(_CLOSED):
            continue
        if access == "hidden":
            mounts.append({"Type": "tmpfs", "Target": str(target), "ReadOnly": True})
            inodes.append((str(target), None))
            continue
        # Not recursive, since older engines leave the mounts below a read-only one writable.
        options = {"ReadOnly": access == "read-only", "BindOptions": {"NonRecursive": True}}
        mounts.append({"Type": "bind", "Source": str(base / path), "Target": str(target), **options})
        inodes.append((str(target), _inode(base / path)))
    return HostMounts(shared, owners, mounts, inodes)


def _inode(path: Path) -> int:
    """0, which fails the container's check, if the path has gone or now has a link in it."""
    with suppress(OSError):
        return os.lstat(path).st_ino if os.path.realpath(path) == str(path) else 0
    return 0


def choose_user(
    worker: User, spare: User, stored: User | None, workspace: Workspace | None, owner: User | None
) -> User:
    """Who a sandbox runs as. `stored` owns the session's data, if it has any; `owner` owns the workspace."""
    # An engine with user namespaces has only 16 bits of ids.
    usual = worker if 0 < min(worker.uid, worker.gid) <= max(worker.uid, worker.gid) < 65534 else spare
    if not workspace or not owner:
        return stored or usual
    # Only root may act for another. A root group would reach the files of the host's root.
    wanted = worker if worker.uid else owner
    wanted = User(wanted.uid, wanted.gid or spare.gid)
    if workspace.read_only:
        return stored or (wanted if wanted.uid else usual)
    if not wanted.uid:
        raise InvalidInput(
            f"The folder {workspace.path} belongs to root, and a Docker sandbox that could write there would run as "
            "the host's root. Share it with `:ro`, give it to an ordinary user, or use --sandbox bubblewrap."
        )
    if stored and stored.uid != wanted.uid:
        raise InvalidInput(
            f"This session's data belongs to uid {stored.uid}, and what it makes in {workspace.path} must belong to "
            f"uid {wanted.uid}. Use another --session for this folder, or share it with `:ro`."
        )
    return stored or wanted


def check_engine(info: dict[str, Any], workspace: Workspace) -> None:
    """Refuse an engine whose uids are not the host's. `info` is its answer to `GET /info`."""
    if not workspace.read_only and {"name=rootless", "name=userns"} & set(info.get("SecurityOptions") or ()):
        raise InvalidInput(
            f"This Docker engine remaps users, so files made in {workspace.path} would not belong to you. "
            "Share it with `:ro`, or use --sandbox bubblewrap."
        )
