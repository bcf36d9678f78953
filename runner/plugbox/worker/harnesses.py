"""The harnesses, in an SQLite file of the state folder. Their packages are in the store."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import msgspec

from plugbox.errors import HarnessNotFound, StateError
from plugbox.plugins.packages.store import Store
from plugbox.settings import Settings
from plugbox.state import private_folder, using_state
from plugbox.worker.harness import Harness, written

FORMAT = 1
_TABLE = "CREATE TABLE IF NOT EXISTS harnesses (id TEXT PRIMARY KEY, document BLOB NOT NULL)"


class Harnesses:
    """Every method blocks."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._path, self._limits, self._store = settings.home / "harnesses.sqlite", settings.limits, store

    def all(self) -> list[Harness]:
        """Oldest first."""
        with self._database() as database:
            rows = database.execute("SELECT document FROM harnesses ORDER BY rowid")
            return [msgspec.json.decode(document, type=Harness) for (document,) in rows]

    def get(self, harness_id: str) -> Harness:
        with self._database() as database:
            row = database.execute("SELECT document FROM harnesses WHERE id = ?", [harness_id]).fetchone()
        if not row:
            raise _missing()
        return msgspec.json.decode(row[0], type=Harness)

    def create(self, value: dict[str, Any]) -> Harness:
        harness = written(value, None, self._limits, self._store)
        with self._database() as database:
            database.execute("INSERT INTO harnesses VALUES (?, ?)", [harness.id, msgspec.json.encode(harness)])
        return harness

    def replace(self, harness_id: str, value: dict[str, Any]) -> Harness:
        while True:  # Once more if another write came between, whose new credentials this one would undo.
            earlier = self.get(harness_id)
            harness = written(value, earlier, self._limits, self._store)
            with self._database() as database:
                database.execute("BEGIN IMMEDIATE")
                if self.get(harness_id) == earlier:
                    document = msgspec.json.encode(harness)
                    database.execute("UPDATE harnesses SET document = ? WHERE id = ?", [document, harness_id])
                    return harness

    def delete(self, harness_id: str) -> None:
        with self._database() as database:
            if not database.execute("DELETE FROM harnesses WHERE id = ?", [harness_id]).rowcount:
                raise _missing()

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        with using_state():
            if not self._path.exists():
                private_folder(self._path.parent)
                self._path.touch(0o600)  # It holds credentials. SQLite gives its journal the same mode.
        try:
            with closing(sqlite3.connect(self._path, timeout=30)) as database, database:
                database.execute("PRAGMA secure_delete = ON")
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if not version:
                    database.executescript(f"{_TABLE}; PRAGMA user_version = {FORMAT}")
                elif version != FORMAT:
                    raise StateError("The harnesses were stored by a later Plugbox; upgrade to read them.")
                yield database
        except sqlite3.Error as error:
            raise StateError(f"The database of harnesses cannot be used: {error}.") from error


def _missing() -> HarnessNotFound:
    return HarnessNotFound("There is no such harness.")
