"""Runs turns that outlive the request which starts them, and keeps their transcripts."""

import os
import re
import sys
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream
from sqlalchemy import Connection, Row, func, select

from plugbox.agents.events import Event, Finished, Usage
from plugbox.errors import PlugboxError, SessionBusy, ShuttingDown, StateError, TurnNotFound
from plugbox.locks import FileLock
from plugbox.sessions.records import principal_of
from plugbox.sessions.session import Session
from plugbox.sessions.turns.options import TurnOptions
from plugbox.sessions.turns.turn import Turn
from plugbox.settings import Settings
from plugbox.state import private_folder, using_state
from plugbox.worker.background import Start
from plugbox.worker.session_rows import SessionRows
from plugbox.worker.store.tables import events, turns
from plugbox.worker.transcript import Transcript, TurnSummary

_ID = re.compile("turn[0-9a-f]{32}")
_REMEMBERED, _BATCH = 256, 64
_STOP_SECONDS = 10
_NOT_RECORDED = Finished.failed("The turn could not be recorded; the worker's log has the cause.")
#: A session's id, and the id of one of its turns.
Key = tuple[str, str]


class Extras(NamedTuple):
    """What a caller stores together with a turn."""

    #: Runs in the transaction that stores the turn.
    at_start: Callable[[Connection], None]
    #: Runs once the agent has stopped, before any reader sees the turn end.
    at_end: Callable[[TurnSummary], Awaitable[None]]


class _Run:
    """A turn that this process runs."""

    def __init__(self, session: Session, turn: Turn, extras: Extras | None) -> None:
        self.session, self.turn, self.extras = session, turn, extras
        self.begun, self.ended = anyio.Event(), anyio.Event()
        self.transcript: Transcript | None = None
        self.refusal: Exception | None = None
        self.deleted = False
        #: What to record as its end, if it was not the caller who stopped the turn.
        self.verdict: Finished | None = None

    def stop(self, verdict: Finished | None = None) -> None:
        self.verdict = self.verdict or verdict
        self.turn.cancel()

    async def started(self) -> Transcript:
        await self.begun.wait()
        if not self.transcript:
            raise self.refusal or ShuttingDown()
        return self.transcript


class Recorder:
    """Starts, finds and stops the worker's turns. Each method takes a session's whole id, with its principal."""

    def __init__(self, settings: Settings, rows: SessionRows, start: Start) -> None:
        self._rows, self._database, self._start = rows, rows.database, start
        self.on_end: list[Callable[[TurnSummary], None]] = []
        self._limit = settings.worker.transcript_bytes
        self._runs: dict[str, tuple[str, _Run]] = {}
        self._ended: OrderedDict[Key, Transcript] = OrderedDict()
        self._recovering = anyio.Lock()
        self.on_drain: list[Callable[[], None]] = []
        self.draining = False
        #: In a cluster, whether this worker owns a session. Only the owner knows that a turn of it was lost.
        self.owns: Callable[[str], bool] = lambda _: True
        rows.on_new.append(self._forget)
        # A process holds the lock of its name while it lives, which tells a turn that runs from one that was lost.
        self._workers, self._name = settings.home / "workers", os.urandom(8).hex()
        with using_state():
            for path in private_folder(self._workers).iterdir():
                self._is_alive(path.name)
            self._lock = FileLock.take(self._workers / self._name)

    @property
    def running(self) -> int:
        return len(self._runs)

    def running_for(self, principal: str) -> int:
        return sum(principal_of(session_id) == principal for session_id in self._runs)

    def running_in(self, session_id: str) -> str | None:
        """The id of the turn that runs in the session, if any."""
        return self._runs[session_id][0] if session_id in self._runs else None

    async def start(
        self, session: Session, turn_id: str, prompt: str, options: TurnOptions, extras: Extras | None = None
    ) -> tuple[Transcript, bool]:
        """Return once the turn has begun, with whether it is new. A refusal is raised, and leaves its id unused.

        The caller must have looked for the id with `find`.
        """
        if run := self._run((session.id, turn_id)):
            return await run.started(), False
        if (earlier := self._ended.get((session.id, turn_id))) and self._rows.exist(session.id):
            return earlier, False
        if self.draining:
            raise ShuttingDown
        if session.id in self._runs:
            raise session.turn_is_running()
        run = _Run(session, Turn(session, prompt, **options), extras)
        self._runs[session.id] = turn_id, run
        self._start(lambda: self._record(turn_id, run))
        return await run.started(), True

    async def refused(self, session_id: str, turn_id: str, error: PlugboxError) -> Transcript:
        """Record a turn that could not begin as one that failed, for a caller that reads no HTTP error."""
        async with self._recovering:
            if not (transcript := self._ended.get((session_id, turn_id))):
                transcript = await self._create(session_id, turn_id, None)
                await transcript.append(Finished.failed(error.message, error.code))
                self._remember(transcript)
        return transcript

    async def find(self, session_id: str, turn_id: str) -> Transcript | None:
        if run := self._run(key := (session_id, turn_id)):
            return await run.started()
        if not (_ID.fullmatch(turn_id) and self._rows.exist(session_id)):
            return None
        if not (transcript := self._ended.get(key)):
            transcript, worker = await self._load(key)
            if worker:  # Either it has begun here meanwhile, or it was lost.
                async with self._recovering:
                    transcript = await self._recover(key)
        return transcript

    async def get(self, session_id: str, turn_id: str) -> Transcript:
        if not (transcript := await self.find(session_id, turn_id)):
            raise TurnNotFound(f"Session `{session_id}` has no such turn.")
        return transcript

    async def summaries(self, session_id: str) -> list[TurnSummary]:
        """Every turn of the session, oldest first."""
        query = select(turns).where(turns.c.session == session_id).order_by(turns.c.created)
        rows = await self._database.rows(query) if self._rows.exist(session_id) else []
        return [await self.summary_in(row) for row in rows]

    async def summary_in(self, row: Row[Any]) -> TurnSummary:
        """How the turn in a row of `turns` stands."""
        return (await self.get(row.session, row.id)).summary if row.worker else TurnSummary.read(row)

    def cancel(self, session_id: str, turn_id: str) -> bool:
        """Ask a turn to stop, without waiting for it. False if it is not running."""
        if run := self._run((session_id, turn_id)):
            run.stop()
        return run is not None

    async def cancel_and_linger(self, transcript: Transcript) -> None:
        """Ask a turn to stop, and wait half a second for its end, so that a caller usually gets the final status."""
        if self.cancel(transcript.session_id, transcript.id):
            await transcript.wait(sys.maxsize, 0.5)

    async def cancel_all(self, session_id: str) -> None:
        """Stop whatever runs in the session and wait for that, before the session is removed or replaced."""
        await self._stop([self._runs[session_id][1]] if session_id in self._runs else [])
        self._forget(session_id)

    async def delete(self, transcript: Transcript) -> None:
        """Delete a turn with its events, now or else once it has ended."""
        key = transcript.session_id, transcript.id
        if run := self._run(key):
            run.deleted = True
            return
        await self._database.change(turns.delete().filter_by(session=key[0], id=key[1]))
        self._ended.pop(key, None)
        await self._database.erase_deleted()

    async def drain(self) -> None:
        """Refuse new turns, and wait for the running ones."""
        self.draining = True
        for tell in self.on_drain if self._runs else ():
            tell()
        for _, run in list(self._runs.values()):
            await run.ended.wait()

    async def aclose(self) -> None:
        self.draining = True
        verdict = Finished.failed("The worker was shut down.", ShuttingDown.code)
        await self._stop((run for _, run in self._runs.values()), verdict)

    async def _stop(self, runs: Iterable[_Run], verdict: Finished | None = None) -> None:
        for run in (runs := list(runs)):
            run.stop(verdict)
        with anyio.move_on_after(_STOP_SECONDS):
            for run in runs:
                await run.ended.wait()

    def _run(self, key: Key) -> _Run | None:
        return self._runs[key[0]][1] if self.running_in(key[0]) == key[1] else None

    async def _record(self, turn_id: str, run: _Run) -> None:
        log, ending = run.session.log.bind(turn=turn_id), _NOT_RECORDED
        run.turn.may_run.clear()  # Else a turn that could not be stored might act, and then be sent again.
        try:
            async with run.turn:
                run.transcript = await self._create(run.session.id, turn_id, run.extras)
                run.begun.set()
                run.turn.may_run.set()
                log.info("turn_started")
                ending = await self._store_events(run, run.transcript)
            if run.extras:
                await run.extras.at_end(run.transcript.summary)
        except Exception as error:
            run.refusal, ending = error, _NOT_RECORDED
            if run.transcript:
                log.error("turn_not_recorded", exc_info=error)
        finally:
            if run.transcript:
                with suppress(PlugboxError), anyio.CancelScope(shield=True):
                    await run.transcript.append(ending)
                self._remember(run.transcript)
                for tell in self.on_end:
                    tell(run.transcript.summary)
                log.info("turn_ended", status=ending.status, code=ending.error and ending.error.code)
            del self._runs[run.session.id]
            run.begun.set()
            run.ended.set()
        if run.deleted and run.transcript:
            await self.delete(run.transcript)

    async def _store_events(self, run: _Run, transcript: Transcript) -> Finished:
        """Store all but the last event, and return that. What arrives during one write goes into the next."""
        ending, too_long = _NOT_RECORDED, None
        sender, receiver = anyio.create_memory_object_stream[Event](_BATCH)

        async def collect() -> None:
            nonlocal ending
            with sender:
                async for event in run.turn:
                    if isinstance(event, Finished):
                        ending = run.verdict if run.verdict and event.status == "cancelled" else event
                    else:
                        await sender.send(event)

        with receiver:
            async with anyio.create_task_group() as group:
                group.start_soon(collect)
                async for first in receiver:
                    batch = [first, *_waiting(receiver)]
                    if transcript.size >= self._limit:
                        batch = [event for event in batch if isinstance(event, Usage)]
                    if batch:
                        await transcript.append(*batch)
                    if transcript.size >= self._limit:
                        too_long = f"The turn's events passed {self._limit} bytes."
                        run.stop()
        return Finished.failed(too_long, "plugbox_turn_too_long") if too_long else ending

    async def _create(self, session_id: str, turn_id: str, extras: Extras | None) -> Transcript:
        summary = TurnSummary(id=turn_id, session=session_id.partition("@")[0], created=time.time())
        transcript = Transcript(self._database, session_id, summary)

        def insert(connection: Connection) -> None:
            transcript.insert(connection, self._name)
            if extras:
                extras.at_start(connection)

        await self._rows.write(session_id, insert)
        return transcript

    async def _load(self, key: Key) -> tuple[Transcript | None, str | None]:
        """The stored turn, and the worker that it names if it has no end yet."""
        count = select(func.max(events.c.until)).filter_by(session=key[0], turn=key[1]).scalar_subquery()
        query = select(turns, count.label("total")).where(turns.c.session == key[0], turns.c.id == key[1])
        for row in await self._database.rows(query):
            return Transcript(self._database, key[0], TurnSummary.read(row), row.total or 0), row.worker
        return None, None

    async def _recover(self, key: Key) -> Transcript | None:
        if run := self._run(key):
            return await run.started()
        transcript, worker = await self._load(key)
        if transcript and worker and self.owns(key[0]):
            if worker != self._name and self._is_alive(worker):
                raise SessionBusy(f"Another worker is running turn `{key[1]}`.")
            with suppress(StateError):  # On a full disk it reads as ended all the same.
                await transcript.recover()
        return transcript

    def _is_alive(self, worker: str) -> bool:
        """This also removes the lock file of one that is dead."""
        if lock := FileLock.take(path := self._workers / worker, create=False):
            with lock:
                path.unlink()
        return path.exists()

    def _remember(self, transcript: Transcript) -> None:
        self._ended[transcript.session_id, transcript.id] = transcript
        if len(self._ended) > _REMEMBERED:
            self._ended.popitem(last=False)

    def _forget(self, session_id: str) -> None:
        for key in [key for key in self._ended if key[0] == session_id]:
            del self._ended[key]


def _waiting(receiver: MemoryObjectReceiveStream[Event]) -> list[Event]:
    return [receiver.receive_nowait() for _ in range(receiver.statistics().current_buffer_used)]


def turn_id_for(session_id: str, key: str | None) -> str:
    """The id follows from the idempotency key, so the transcript itself is the record that the key was used."""
    seed = f"{session_id}/{key}".encode(errors="backslashreplace") if key else os.urandom(32)
    return "turn" + sha256(seed).hexdigest()[:32]
