"""A turn's record in the database: a summary of how it stands, and each event with its time."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, Row, select

from plugbox.agents.events import Conversation, Event, Failure, Finished, Reason, Started, Status, Usage
from plugbox.errors import DatabaseAway, StateError, TurnNotFound
from plugbox.log import log
from plugbox.sessions.records import principal_of
from plugbox.worker.store import tables
from plugbox.worker.store.database import Database
from plugbox.worker.usage import add_usage

PAGE_BYTES = 1 << 20
_ROW_BYTES = 64 << 10
_AWAY_SECONDS = 120
#: A line starts with its Unix time, in this many bytes, a space included.
_STAMP_BYTES = 15
LOST = Finished.failed("The worker stopped during the turn.", "plugbox_turn_lost")
_DAMAGED = Failure("plugbox_record_damaged", "The stored summary of this turn is damaged; its events can be read.")
_encode = msgspec.json.Encoder().encode
_decode: Callable[[bytes], Event] = msgspec.json.Decoder(Event).decode


class TurnSummary(Struct, frozen=True, kw_only=True):
    """How a turn stands. A status other than `in_progress` never changes."""

    id: str
    session: str
    status: Literal["in_progress"] | Status = "in_progress"
    reason: Reason | None = None
    error: Failure | None = None
    agent: str | None = None
    model: str | None = None
    conversation: str | None = None
    usage: Usage | None = None
    #: Unix seconds.
    created: float
    ended: float | None = None

    @classmethod
    def read(cls, row: Row[Any]) -> Self:
        """The summary in a row of `turns`. A damaged one reads as a turn that failed, and says so."""
        try:
            return msgspec.json.decode(row.document, type=cls)
        except (msgspec.DecodeError, UnicodeError):
            log.warning("record_damaged", session=row.session, turn=row.id)
            name, at = row.session.partition("@")[0], row.created
            return cls(id=row.id, session=name, status="failed", error=_DAMAGED, created=at, ended=at)

    def after(self, event: Event) -> Self:
        match event:
            case Started():
                return replace(self, agent=event.agent, model=event.model)
            case Conversation():
                return replace(self, conversation=event.id)
            case Usage():
                return replace(self, usage=event)
            case Finished() if not self.ended:
                return replace(self, status=event.status, reason=event.reason, error=event.error, ended=time.time())
        return self


class Transcript:
    """Stores and reads one turn's events. They are numbered from 0, and the last is always `Finished`.

    A reader sees an event only once it is stored, so what it has seen outlasts a kill of the worker.
    """

    def __init__(self, database: Database, session_id: str, summary: TurnSummary, count: int = 0) -> None:
        self.id, self.session_id, self.summary = summary.id, session_id, summary
        #: How many events there are so far, and the size of those that this process has stored.
        self.count, self.size = count, 0
        self._database = database
        #: The last few lines, which a reader that keeps up gets without a query.
        self._latest: list[bytes] = []
        self._changed = asyncio.Event()
        self._own_events = (tables.events.c.session == session_id) & (tables.events.c.turn == summary.id)
        self._own_row = (tables.turns.c.session == session_id) & (tables.turns.c.id == summary.id)

    def insert(self, connection: Connection, worker: str) -> None:
        """Store a turn that the process `worker` has just begun."""
        row = {"session": self.session_id, "id": self.id, "created": self.summary.created, "worker": worker}
        connection.execute(tables.turns.insert(), row | {"document": _encode(self.summary)})

    @property
    def done(self) -> bool:
        return self.summary.status != "in_progress"

    async def append(self, *events: Event) -> None:
        """On a full disk this raises, but a `Finished` ends the turn all the same."""
        lines = [b"%014.3f %b" % (time.time(), _encode(event)) for event in events]
        summary, last = self.summary, isinstance(events[-1], Finished)
        for event in events:
            summary = summary.after(event)

        def write(connection: Connection) -> None:
            rows = [{"session": self.session_id, "turn": self.id} | run for run in _runs(lines, self.count)]
            if (
                self._database.shared
                and connection.execute(select(tables.events.c.until).filter_by(**rows[-1])).first()
            ):
                return  # An earlier try was committed, and only its answer was lost.
            changes = {"document": _encode(summary)} | ({"worker": None} if last else {})
            running = tables.turns.update().where(self._own_row, tables.turns.c.worker.is_not(None))
            if not connection.execute(running.values(changes)).rowcount:
                raise StateError("The turn has been deleted, or another worker has given it an end.")
            connection.execute(tables.events.insert(), rows)
            if last and summary.model and not self.done:
                add_usage(connection, principal_of(self.session_id), summary.model, summary.usage or Usage())

        try:
            await _patiently(lambda: self._database.write(write, synced=last))
        except (StateError, DatabaseAway):
            if last:
                self._show(lines[-1:], summary)
            raise
        self._show(lines, summary)

    async def recover(self) -> None:
        """Give an end to a turn that no worker runs any longer, if it lacks one."""
        last = await self.events(self.count - 1) if self.count else []
        if not (last and isinstance(last[0], Finished)):
            it = self.summary
            return await self.append(LOST if it.status == "in_progress" else Finished(it.status, it.reason, it.error))
        self.summary = self.summary.after(last[0])
        changes = {"document": _encode(self.summary), "worker": None}
        await self._database.change(tables.turns.update().where(self._own_row).values(changes))
        return None

    async def wait(self, count: int, seconds: float | None = None) -> None:
        """Wait until there are more than `count` events, or the turn is done, but no longer than `seconds`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.count <= count and not self.done:
                    self._changed.clear()
                    await self._changed.wait()

    async def lines(self, since: int) -> list[bytes]:
        """A page of the events from number `since` on, as JSON. It is empty only if there are no more yet."""
        return [line[_STAMP_BYTES:] for line in await self._page(since)]

    async def events(self, since: int) -> list[Event]:
        """As `lines`, decoded."""
        return list(map(_decode, await self.lines(since)))

    async def timed_events(self, since: int) -> list[tuple[float, Event]]:
        """As `events`, each with its time in Unix seconds."""
        return [(float(line[:_STAMP_BYTES]), _decode(line[_STAMP_BYTES:])) for line in await self._page(since)]

    async def _page(self, since: int) -> list[bytes]:
        if (missing := self.count - since) <= len(self._latest):
            return self._latest[-missing:] if missing > 0 else []
        until = tables.events.c.until
        query = select(until, tables.events.c.lines).where(self._own_events, until > since, until <= self.count)

        def read(connection: Connection) -> list[bytes]:
            page, size = list[bytes](), 0
            with connection.execute(query.order_by(until).execution_options(yield_per=16)) as rows:
                for end, lines in rows:
                    page += lines.split(b"\n")[:-1][since + len(page) - end :]
                    if (size := size + len(lines)) > PAGE_BYTES:
                        break
            return page

        if not (page := await self._database.read(read)):
            raise TurnNotFound("The turn has been deleted.")
        return page

    def _show(self, lines: list[bytes], summary: TurnSummary) -> None:
        size = sum(map(len, lines)) + len(lines)
        self.count, self.size, self.summary = self.count + len(lines), self.size + size, summary
        self._latest = lines if size < _ROW_BYTES else lines[-1:] if self.done else []
        self._changed.set()


async def _patiently(write: Callable[[], Awaitable[None]]) -> None:
    """A turn goes on through a restart or a failover of the database."""
    deadline = time.monotonic() + _AWAY_SECONDS
    while time.monotonic() < deadline:
        with suppress(DatabaseAway):
            return await write()
        await asyncio.sleep(1)
    return await write()


def _runs(lines: Sequence[bytes], first: int) -> Iterator[dict[str, object]]:
    """The rows for lines that start at event number `first`."""
    run = bytearray()
    for until, line in enumerate(lines, first + 1):
        run += line + b"\n"
        if len(run) > _ROW_BYTES or until == first + len(lines):
            yield {"until": until, "lines": bytes(run)}
            run.clear()
