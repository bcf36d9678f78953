"""Removes what killed installs left behind, and the installs and lists that nothing uses."""

from pathlib import Path

from plugbox.locks import FileLock
from plugbox.sandbox import installs
from plugbox.sandbox.backend import Backend
from plugbox.servers.installs.store import DAY, InstallStore, age

UNUSED_SECONDS = 30 * DAY
#: A sandbox that is starting has chosen its installs, and does not hold them yet.
_REPLACED_SECONDS = 600


async def collect_drafts(backend: Backend, store: InstallStore) -> None:
    for mark in _files(store.drafts):
        if lock := FileLock.take(mark, create=False):
            with lock:
                await installs.remove(backend, mark.name)
                mark.unlink(missing_ok=True)


async def collect_unused(backend: Backend, store: InstallStore, seconds: float = UNUSED_SECONDS) -> int:
    """Remove all that no sandbox holds, and none has used for so long. This returns the number of installs."""
    removed = 0
    for mark in _files(store.kept):
        if age(mark) < min(seconds, _REPLACED_SECONDS) or not (lock := FileLock.take(mark, create=False)):
            continue
        with lock:
            record = store.record(key := mark.read_text())
            if record and record.id == mark.name:
                if age(mark) < seconds:
                    continue
                (store.records / key).unlink(missing_ok=True)
            # As a draft, what is left of it is found again if this is interrupted.
            draft = mark.rename(store.drafts / mark.name)
            await installs.remove(backend, mark.name)
            draft.unlink()
            removed += 1
    for file in _files(store.records):
        if age(file) >= seconds and not ((record := store.record(file.name)) and record.id):
            file.unlink(missing_ok=True)
    for file in (*_files(store.lists), *_files(store.tries)):
        if age(file) >= seconds:
            file.unlink(missing_ok=True)
    return removed


def _files(folder: Path) -> list[Path]:
    return list(folder.iterdir()) if folder.is_dir() else []
