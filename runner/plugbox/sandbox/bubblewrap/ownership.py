"""Keeps each storage in the hands of the uid that sandboxes run as. A copy by root, as with `cp -r`, changes that."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from plugbox.errors import SandboxError
from plugbox.sandbox.backend import Check

#: Each is changed only after all that is in it, so a change that was interrupted is taken up again.
_SAMPLED = ("state", "state/home", "workspace")


def claim(storage: Path, sandbox_uid: int) -> None:
    """As root, give the storage to `sandbox_uid` if root has it. An ordinary user is told what to run."""
    if 0 not in _owners(storage):
        return
    if os.geteuid():
        raise SandboxError(f"The session's data in {storage} belongs to root. {_fix(storage.parent)}")
    from plugbox.sandbox.guest.trees import walk_bottom_up

    for top in ("state", "workspace"):
        for folder, name, status in walk_bottom_up(str(storage / top)):
            if not status.st_uid:
                os.chown(name, sandbox_uid, sandbox_uid, dir_fd=folder, follow_symlinks=False)


def check(storages: Path) -> list[Check]:
    """A failed check, if there is storage that this user can neither use nor mend."""
    try:
        if not os.geteuid() or all(0 not in _owners(storage) for storage in storages.iterdir()):
            return []
    except FileNotFoundError:
        return []
    except PermissionError:
        pass
    return [Check("storage", False, f"files in {storages} belong to another user", _fix(storages))]


def _owners(storage: Path) -> Iterator[int]:
    for name in _SAMPLED:
        with suppress(FileNotFoundError):
            yield os.lstat(storage / name).st_uid


def _fix(storages: Path) -> str:
    return f"Run `sudo chown -R {os.geteuid()}:{os.getegid()} {shlex.quote(str(storages.parent))}`."
