"""Which sessions there are, and on which storage each keeps its data."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from plugbox.errors import DamagedRecord, InvalidInput, PlugboxError
from plugbox.locks import FileLock
from plugbox.log import log
from plugbox.state import private_folder, replacing, using_state
from plugbox.tasks import in_spare_thread, uninterrupted

#: It also covers the layout of the storage, so that an earlier Plugbox does not open one that has been migrated.
FORMAT = 2
#: The folder, in a session's own, of what its servers wrote to stderr.
LOGS = "logs"
#: Locked by every process that uses the session, or is removing it.
USE_LOCK = "use.lock"
_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}(@[a-z0-9][a-z0-9_-]{0,31})?")

_FILE = "session.json"
_MARK = "storage."


class Record(Struct, frozen=True, kw_only=True):
    """Says that a session exists, and where its data is."""

    format: int = FORMAT
    id: str
    storage: str
    #: The back ends that hold storage of that name. Each has its own.
    backends: tuple[str, ...]
    #: Unix seconds.
    created: float
    used: float


def check_id(session_id: str) -> str:
    if not _ID.fullmatch(session_id):
        raise InvalidInput(
            "A session id has 1 to 128 letters, digits, `_`, `.` and `-`, and starts with neither `.` nor `-`.",
            param="session",
        )
    return session_id


def principal_of(session_id: str) -> str:
    """Return the tenant that a worker's session `NAME@PRINCIPAL` belongs to. The operator's sessions have none."""
    return session_id.partition("@")[2]


class Registry:
    """Keeps each record in a folder of the state folder. Callers hold that session's lock when they change it."""

    def __init__(self, home: Path) -> None:
        self._sessions, self._trash = home / "sessions", home / "trash"
        #: Whether `touch` does anything. A backup is no use of a session.
        self.notes_use = True

    def folder(self, session_id: str) -> Path:
        """The session's folder on this machine, for its locks and logs. No sandbox sees it."""
        return self._sessions / check_id(session_id)

    def make_folder(self, session_id: str) -> Path:
        return private_folder(self.folder(session_id))

    async def find(self, session_id: str) -> Record | None:
        record = _read(self.folder(session_id))
        if record and record.id != session_id:  # The file system ignores case.
            raise InvalidInput(f"The session id differs only in case from that of `{record.id}`.", param="session")
        return record

    async def all(self) -> list[Record]:
        """Return every record that can be read, and log the others."""
        return await in_spare_thread(self._read_all, "*")

    async def of_tenant(self, principal: str) -> list[Record]:
        return await in_spare_thread(self._read_all, f"*@{principal}")

    def _read_all(self, pattern: str) -> list[Record]:
        records: list[Record] = []
        for folder in sorted(self._sessions.glob(pattern)):
            try:
                records += filter(None, [_read(folder)])
            except PlugboxError as error:
                log.warning("session_unreadable", reason=error.message)
        return records

    def drop_damaged(self, session_id: str) -> None:
        import shutil

        shutil.rmtree(self.folder(session_id))
        log.warning("session_data_left", session=session_id, reason="Its damaged record did not say where it is.")

    async def running_elsewhere(self) -> Collection[str]:
        """The storages on which other machines run a sandbox."""
        return ()

    async def save(self, record: Record) -> None:
        await uninterrupted(in_spare_thread(_write, self.folder(record.id), record))

    async def touch(self, session_id: str) -> None:
        """Note that the session is in use now. The file's time holds that, so that nothing is rewritten."""
        with suppress(FileNotFoundError):
            if self.notes_use:
                os.utime(self.folder(session_id) / _FILE)

    async def condemn(self, record: Record) -> None:
        """Delete the session in one atomic step. The caller then removes its storage, and calls `forget`."""
        self.folder(record.id).rename(private_folder(self._trash) / record.storage)

    async def condemned(self) -> AsyncIterator[Record]:
        """Yield each session whose removal was interrupted, and hold it locked until the next is asked for."""
        for folder in list(self._trash.glob("*")):
            if lock := FileLock.take(folder / USE_LOCK, create=False):
                with lock:
                    if record := _read(folder):
                        yield record

    async def collect(self) -> None:
        """Remove storage that dead runners of other machines made, and that no session owns."""

    async def forget(self, record: Record) -> None:
        import shutil

        await asyncio.to_thread(shutil.rmtree, self._trash / record.storage, ignore_errors=True)


def new_record(session_id: str, storage: str, backend: str) -> Record:
    return Record(id=session_id, storage=storage, backends=(backend,), created=time.time(), used=time.time())


def _write(folder: Path, record: Record) -> None:
    with using_state():
        for backend in record.backends:  # A second copy, in the names of empty files, which outlast damage.
            (folder / f"{_MARK}{backend}.{record.storage}").touch(0o600)
        with replacing(folder / _FILE) as file:
            file.write(msgspec.json.encode(record))
            file.flush()
            os.utime(file.fileno(), (record.used, record.used))


def _read(folder: Path) -> Record | None:
    file = folder / _FILE
    try:
        fields = msgspec.json.decode(file.read_bytes(), type=dict)
        if isinstance(version := fields.get("format"), int) and version > FORMAT:
            raise PlugboxError(f"Session `{folder.name}` was stored by a later Plugbox; upgrade to open it.")
        return msgspec.convert(fields | {"used": file.stat().st_mtime}, Record)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (msgspec.DecodeError, UnicodeError) as error:
        return _rebuild(folder, str(error))


def _rebuild(folder: Path, damage: str) -> Record:
    marks = [mark.name.removeprefix(_MARK).partition(".") for mark in sorted(folder.glob(f"{_MARK}*"))]
    if len(storages := {storage for _, _, storage in marks}) != 1:
        fix = f"Restore {folder / _FILE} from a backup, or run `plugbox sessions rm {folder.name}`."
        raise DamagedRecord(f"The record of session `{folder.name}` is damaged: {damage}. {fix}")
    backends, used = tuple(backend for backend, _, _ in marks), (folder / _FILE).stat().st_mtime
    record = Record(id=folder.name, storage=storages.pop(), backends=backends, created=used, used=used)
    _write(folder, record)
    log.warning("session_record_rebuilt", session=folder.name, file=str(folder / _FILE), damage=damage)
    return record
