"""What the state folder knows of one back end's installs. The back end itself keeps their files.

| Folder | Holds |
|---|---|
| `records` | For each key, the install that answers it. Writing it is the step that publishes an install. |
| `kept` | For each install, a file that holds its key. Its users share a lock on it, and its time is the last use. |
| `drafts` | A locked file for each clean sandbox's storage, so that a dead runner's can be found. |
| `locks` | A locked file for each key that is being installed. |
| `tries` | A file for each piece of background work, whose time is its last start. |
| `lists` | The tool lists that clean sandboxes gave. |
"""

import asyncio
import hashlib
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from plugbox.locks import FileLock
from plugbox.state import private_folder, replacing

DAY = 86400
_POLL_SECONDS = 0.05


class InstallRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The outcome of following a recipe: an install, or the reason why each session needs its own."""

    id: str | None = None
    reason: str | None = None
    #: The command that starts the server.
    program: tuple[str, ...] = ()
    #: Changes with the version of any package.
    fingerprint: str = ""
    #: When the registry was last asked, by `time.time`.
    checked: float
    #: The installs that this one has replaced, newest first. A session may still be running one.
    earlier: tuple[str, ...] = ()


def key_of(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:32]


def age(path: Path) -> float:
    """The seconds since a file was changed; endless for one that is absent."""
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return float("inf")


def write_file(path: Path, content: bytes, *, synced: bool = False) -> None:
    private_folder(path.parent)
    with replacing(path, synced=synced) as file:
        file.write(content)


class InstallStore:
    """The records and locks through which all runners on one state folder share installs."""

    def __init__(self, home: Path, backend: str) -> None:
        folder = home / "installs-v1" / backend
        self.records, self.kept, self.drafts = folder / "records", folder / "kept", folder / "drafts"
        self.locks, self.tries, self.lists = folder / "locks", folder / "tries", folder / "lists"

    def record(self, key: str) -> InstallRecord | None:
        try:
            return msgspec.json.decode((self.records / key).read_bytes(), type=InstallRecord)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def publish(self, key: str, record: InstallRecord) -> None:
        """If the record names a draft, that is an install from now on."""
        if record.id and (draft := self.drafts / record.id).exists():
            draft.write_text(key)
            draft.rename(private_folder(self.kept) / record.id)
        write_file(self.records / key, msgspec.json.encode(record), synced=True)

    def touch(self, install: str) -> bool:
        """Note a use. This returns whether the install is still there."""
        try:
            os.utime(self.kept / install)
        except FileNotFoundError:
            return False
        return True

    def disown(self, install: str) -> None:
        """Leave an install that the back end has lost, or lost a part of, to the next collection."""
        with suppress(FileNotFoundError):
            (self.kept / install).rename(self.drafts / install)

    def is_due(self, work: str) -> bool:
        return age(self.tries / work) > DAY

    def note_try(self, work: str) -> None:
        (private_folder(self.tries) / work).touch(0o600)

    @asynccontextmanager
    async def alone(self, key: str) -> AsyncIterator[None]:
        """Wait until no other task or process is installing for this key."""
        path = private_folder(self.locks) / key
        while not (lock := FileLock.take(path)):
            await asyncio.sleep(_POLL_SECONDS)
        with lock:
            try:
                yield
            finally:
                with suppress(FileNotFoundError):
                    path.unlink()
