"""Keeps OAuth logins in a database that several workers share, so that a login follows its session."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from sqlalchemy import ColumnElement, Connection, or_, select

from plugbox.errors import PlugboxError
from plugbox.gate.oauth.stored import LOCAL
from plugbox.worker.store.database import Database
from plugbox.worker.store.tables import logins
from plugbox_bridge.oauth.store import TokenStore, digest

T = TypeVar("T")

#: How soon a worker sees another's login or logout, and how long it follows a login that nothing asks for.
_POLL_SECONDS, _FOLLOW_SECONDS = 1, 600


class SharedTokenStore(TokenStore):
    """A `TokenStore` on the table `logins`. What the event loop asks is answered from a copy that `follow` renews."""

    def __init__(self, database: Database) -> None:
        self._database, self._loop = database, asyncio.get_running_loop()
        #: The stamp and the value of each name that is followed, and when each was last asked for.
        self._copies: dict[str, tuple[str, str] | None] = {}
        self._asked: dict[str, float] = {}

    @property
    def is_empty(self) -> bool:
        return False

    def stamp(self, name: str) -> object:
        self._asked[name] = time.monotonic()
        return copy[0] if (copy := self._copies.get(name)) else None

    def get(self, name: str, *, ask_keyring: bool = True) -> str | None:
        if ask_keyring:  # The caller is on a thread.
            copy = self._database.read_now(lambda connection: _read(connection, [name])).get(name)
            if name in self._asked:
                self._copies[name] = copy
        else:
            copy = self._copies.get(name)
        return copy[1] if copy else None

    def put(self, name: str, value: str | None, ttl: int | None = None) -> None:
        self._transact(lambda connection: _replace(connection, name, logins.c.name == name, value, ttl))

    def swap(self, name: str, expected: str | None, value: str | None, ttl: int | None) -> bool:
        def compare_and_set(connection: Connection) -> bool:
            old = _read(connection, [name]).get(name)
            if (old[1] if old else None) != expected:
                return False
            # Of two writers, the second finds the stamp gone, or fails to insert and runs again.
            if old and not connection.execute(logins.delete().filter_by(name=name, stamp=old[0])).rowcount:
                return False
            _replace(connection, name, (logins.c.name == name) & _expired(), value, ttl)
            return True

        swapped = self._transact(compare_and_set)
        self.get(name)
        return swapped

    def remove(self, folder: str, *, only_expired: bool = False) -> None:
        below = logins.delete().where(logins.c.name.startswith(f"{folder}/", autoescape=True))
        self._transact(lambda connection: connection.execute(below.where(_expired()) if only_expired else below))
        if not only_expired:
            self._copies = {name: it for name, it in dict(self._copies).items() if not name.startswith(f"{folder}/")}

    async def follow(self) -> None:
        """Renew the copies, until cancelled. While the database is away they stay as they are."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            oldest = time.monotonic() - _FOLLOW_SECONDS
            self._asked = {name: when for name, when in self._asked.items() if when > oldest}
            with suppress(PlugboxError):
                self._copies = {**await self._database.read(self._read_followed)} if self._asked else {}

    def _read_followed(self, connection: Connection) -> dict[str, tuple[str, str]]:
        return _read(connection, list(self._asked))

    def _transact(self, work: Callable[[Connection], T]) -> T:
        return asyncio.run_coroutine_threadsafe(self._database.write(work), self._loop).result()


class LoginFiles(TokenStore):
    """The logins that a worker has kept in its state folder. Those of the commands are not the worker's."""

    def copy_to(self, connection: Connection) -> None:
        for owner in self._owners():
            for name in (str(path.relative_to(self.folder)) for path in owner.rglob("*") if path.is_file()):
                if (entry := self._entry(name)) and (value := self.get(name)):
                    ttl = math.ceil(entry.expires_at - time.time()) if entry.expires_at else None
                    _replace(connection, name, logins.c.name == name, value, ttl)

    def delete(self) -> None:
        for owner in self._owners():
            self.remove(owner.name)

    def _owners(self) -> list[Path]:
        return [path for path in Path(self.folder).glob("*") if path.is_dir() and path.name != digest(LOCAL)]


def _expired() -> ColumnElement[bool]:
    return logins.c.expires <= time.time()


def _read(connection: Connection, names: list[str]) -> dict[str, tuple[str, str]]:
    query = select(logins).where(logins.c.name.in_(names), or_(logins.c.expires.is_(None), ~_expired()))
    return {row.name: (row.stamp, row.value.decode()) for row in connection.execute(query)}


def _replace(connection: Connection, name: str, old: ColumnElement[bool], value: str | None, ttl: int | None) -> None:
    connection.execute(logins.delete().where(old))
    if value is not None:
        expires = time.time() + ttl if ttl else None
        connection.execute(
            logins.insert().values(name=name, stamp=os.urandom(8).hex(), value=value.encode(), expires=expires)
        )
