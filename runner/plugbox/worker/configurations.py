"""Keeps each session's configuration beside its other records, so that it outlasts a stop and a restart.

Packages are named by digest. The file also holds the credentials of the configuration's own remote servers, so it is
private, and lies where no sandbox and no checkpoint reaches.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from msgspec import Struct, json

from plugbox.errors import ConfigurationLost
from plugbox.plugins.configuration.composition import Composition, Configuration, NetworkRequest, compose
from plugbox.plugins.configuration.parsing import parse_configuration
from plugbox.plugins.model import RemoteServer
from plugbox.plugins.packages.store import Store
from plugbox.sessions.session import Session
from plugbox.settings import Limits
from plugbox.worker.private import read_private, write_private

FORMAT = 1
_FILE = "configuration.json"
#: There from when a session is taken over from another worker, until it is given a configuration.
_LOST = "configuration.lost"


class Blob(Struct, frozen=True):
    """A plugin or a skill by the digest of its package. It can be sent in place of the files."""

    name: str
    blob: str
    enabled: bool


class Stored(Struct, frozen=True, rename="camel"):
    """A configuration as `parse_configuration` reads it."""

    plugins: tuple[Blob, ...] = ()
    mcp_servers: tuple[RemoteServer, ...] = ()
    skills: tuple[Blob, ...] = ()
    disabled_tools: tuple[str, ...] = ()
    network: NetworkRequest | None = None
    #: The harness that it was taken from.
    harness: str | None = None

    @classmethod
    def of(cls, configuration: Configuration, harness: str | None = None) -> "Stored":
        return cls(
            tuple(Blob(it.name, it.package.digest, it.enabled) for it in configuration.plugins),
            tuple(configuration.mcp_servers),
            tuple(Blob(it.name, it.package.digest, it.enabled) for it in configuration.skills),
            tuple(configuration.disabled_tools),
            configuration.network,
            harness,
        )

    @property
    def digests(self) -> set[str]:
        return {it.blob for it in (*self.plugins, *self.skills)}

    def load(self, limits: Limits, store: Store) -> Configuration:
        """This blocks."""
        return parse_configuration(json_values(self), limits=limits, store=store)


class Effective(NamedTuple):
    stored: Stored
    composition: Composition


class Configurations:
    def __init__(self, limits: Limits, store: Store) -> None:
        self._limits, self._store = limits, store
        self._known: WeakKeyDictionary[Session, Effective] = WeakKeyDictionary()

    def parse(self, value: object) -> Effective:
        """A configuration from a request. This blocks."""
        configuration = parse_configuration(value, limits=self._limits, store=self._store)
        return Effective(Stored.of(configuration), compose(configuration))

    def load(self, stored: Stored) -> Effective:
        """This blocks."""
        return Effective(stored, compose(stored.load(self._limits, self._store)))

    async def recall(self, session: Session) -> Stored:
        """Give a session that the runner had forgotten its last configuration again. This starts no sandbox."""
        if session not in self._known:
            effective = await asyncio.to_thread(lambda: self.load(read_stored(session.folder)))
            if self._known.setdefault(session, effective) is effective:
                if not session.plan:
                    session.recall(effective.composition)
                elif session.composition == Composition() and not session.claimed:
                    await session.configure(effective.composition)
        return self._known[session].stored

    def forget(self, session: Session) -> None:
        """Drop what is in memory of a stopped session that has been with another worker."""
        self._known.pop(session, None)
        session.recall(None)

    def mark_lost(self, session: Session) -> None:
        (session.folder / _LOST).touch()

    def loss(self, session: Session) -> ConfigurationLost | None:
        """The error for a request that needs the session's configuration, if that stayed with another worker."""
        if not (session.folder / _LOST).exists():
            return None
        return ConfigurationLost(
            f"Session `{session.id}` has moved to another worker with its data, but without its configuration. "
            "Send that again, with PUT or in a turn."
        )

    async def apply(self, session: Session, effective: Effective) -> None:
        """During a turn, only the configuration that the session has already is accepted."""
        with self.applying(session, effective) as composition:
            if not session.claimed:
                await session.configure(composition)
            elif composition is not session.composition:
                raise session.turn_is_running()

    @contextmanager
    def applying(self, session: Session, effective: Effective) -> Iterator[Composition]:
        """Store the configuration if the block gives the session what this yields, even if it then fails."""
        if (known := self._known.get(session)) and known.stored == effective.stored:
            effective = known
        try:
            yield effective.composition
        finally:
            taken = session.composition is effective.composition and not session.retired
            if taken and not (self._known.get(session) is effective and (session.folder / _FILE).exists()):
                write_private(session.folder / _FILE, FORMAT, effective.stored)
                self._known[session] = effective
            if taken:
                (session.folder / _LOST).unlink(missing_ok=True)


def read_stored(folder: Path) -> Stored:
    """The configuration in a session's folder, or an empty one."""
    return read_private(folder / _FILE, FORMAT, Stored) or Stored()


def json_values(value: Struct) -> dict[str, Any]:
    """Unlike `to_builtins`, this makes a list of each tuple."""
    return json.decode(json.encode(value), type=dict)
