"""The file that lists the installed plugins."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from plugbox.errors import StateError
from plugbox.state import opened_folder, private_folder, replacing, using_state

_FOLDER, _FILE = "installed", "plugins.json"


class InstallRecord(Struct, frozen=True, kw_only=True):
    """Where an installed plugin came from, and its stored package."""

    #: In canonical form. An update loads it again, and grants follow it.
    source: str
    digest: str
    enabled: bool = True


class _Contents(Struct, frozen=True):
    """The stored file."""

    version: Literal[1]
    plugins: dict[str, InstallRecord]


def read_records(home: Path) -> dict[str, InstallRecord]:
    """The installed plugins by name."""
    with using_state():
        try:
            return msgspec.json.decode((home / _FOLDER / _FILE).read_bytes(), type=_Contents).plugins
        except FileNotFoundError:
            return {}
        except msgspec.DecodeError as error:
            message = f"{_FOLDER}/{_FILE} in the state folder is damaged, or from a newer Plugbox: {error}."
            raise StateError(message) from None


@contextmanager
def changing_records(home: Path) -> Iterator[dict[str, InstallRecord]]:
    """The records, for one process at a time to change. They are saved, whole, if the block succeeds."""
    with using_state(), opened_folder(private_folder(home / _FOLDER)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        records = read_records(home)
        yield records
        with replacing(home / _FOLDER / _FILE) as file:
            file.write(msgspec.json.format(msgspec.json.encode(_Contents(1, dict(sorted(records.items()))))))
