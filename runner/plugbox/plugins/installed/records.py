"""The records of the installed plugins. Each has a file of its own, so that a damaged one costs only itself."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from plugbox.errors import StateError
from plugbox.plugins.formats.manifest import is_plugin_name
from plugbox.plugins.model import Preferences
from plugbox.state import opened_folder, private_folder, replacing, using_state

_FOLDER, _RECORDS, _UNINSTALLED = "installed", "v2", "uninstalled-v1"
#: It has the version of the format. In version 1 it also had every record.
_INDEX = "plugins.json"


class InstallRecord(Struct, frozen=True, kw_only=True):
    """Where an installed plugin came from, its stored package, and what the user has configured."""

    #: In canonical form. An update loads it again, and grants follow it.
    source: str
    digest: str
    enabled: bool = True
    preferences: Preferences = Preferences()


#: Stands in for a record that cannot be read. It can be listed, replaced and removed.
DAMAGED = InstallRecord(source="", digest="")


class _Index(Struct, frozen=True, omit_defaults=True):
    """The contents of `plugins.json`."""

    version: Literal[1, 2]
    plugins: dict[str, msgspec.Raw] = {}


def read_records(home: Path) -> dict[str, InstallRecord]:
    """The installed plugins by name."""
    with using_state():
        if not (folder := home / _FOLDER / _RECORDS).exists():
            return _first_version(home)
        found = {path.stem: read_record(home, path.stem) for path in sorted(folder.glob("*.json"))}
    return {name: record for name, record in found.items() if record}


def read_record(home: Path, name: str) -> InstallRecord | None:
    with using_state(), suppress(FileNotFoundError):
        if not (folder := home / _FOLDER / _RECORDS).exists():
            return _first_version(home).get(name)
        return _decoded((folder / f"{name}.json").read_bytes()) if is_plugin_name(name) else None
    return None


def installed_stamp(home: Path) -> object:
    """A value that changes whenever a plugin is installed, updated, configured, switched or removed."""
    with suppress(OSError), os.scandir(home / _FOLDER / _RECORDS) as entries:
        return {(it.name, it.inode(), it.stat().st_mtime_ns) for it in entries if it.name.endswith(".json")}
    return None


def note_uninstalled(home: Path, name: str, source: str) -> None:
    """The data may outlast the plugin, and a later `uninstall` must delete no other source's."""
    with using_state():
        _write(private_folder(home / _FOLDER / _UNINSTALLED) / name, source)


def uninstalled_source(home: Path, name: str) -> str | None:
    with using_state(), suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode((home / _FOLDER / _UNINSTALLED / name).read_bytes(), type=str)
    return None


@contextmanager
def changing_records(home: Path) -> Iterator[dict[str, InstallRecord]]:
    """The records, for one process at a time to change. They are saved if the block succeeds."""
    with using_state(), opened_folder(private_folder(home / _FOLDER)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        before, folder = read_records(home), home / _FOLDER / _RECORDS
        records = dict(before)
        yield records
        if not folder.exists():
            _migrate(before, folder)
        for name, record in records.items():
            if record != before.get(name):
                _write(folder / f"{name}.json", record)
        for name in before.keys() - records.keys():
            (folder / f"{name}.json").unlink()


def _first_version(home: Path) -> dict[str, InstallRecord]:
    try:
        index = msgspec.json.decode((home / _FOLDER / _INDEX).read_bytes(), type=_Index)
    except FileNotFoundError:
        return {}
    except (msgspec.DecodeError, UnicodeError) as error:
        message = f"{_FOLDER}/{_INDEX} in the state folder is damaged, or from a newer Plugbox: {error}."
        raise StateError(f"{message} If it is damaged, delete it and install the plugins again.") from None
    return {name: _decoded(bytes(record)) for name, record in index.plugins.items() if is_plugin_name(name)}


def _migrate(records: dict[str, InstallRecord], folder: Path) -> None:
    """The folder appears whole. Then the index tells an older Plugbox that it must not touch the packages."""
    import shutil

    shutil.rmtree(draft := folder.with_suffix(".partial"), ignore_errors=True)
    private_folder(draft)
    for name, record in records.items():
        _write(draft / f"{name}.json", record)
    draft.rename(folder)
    _write(folder.with_name(_INDEX), _Index(2))


def _decoded(data: bytes) -> InstallRecord:
    try:
        return msgspec.json.decode(data, type=InstallRecord)
    except (msgspec.DecodeError, UnicodeError):
        return DAMAGED


def _write(path: Path, value: object) -> None:
    with replacing(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(value)))
