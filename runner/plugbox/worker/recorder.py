"""Runs turns that outlive the request which starts them, and keeps their transcripts."""

import asyncio
import os
import re
import shutil
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Unpack

import anyio

from plugbox.agents.events import Finished
from plugbox.errors import PlugboxError, ShuttingDown, TurnNotFound
from plugbox.sessions.runner import Runner
from plugbox.sessions.session import Session
from plugbox.sessions.turns.options import TurnOptions
from plugbox.sessions.turns.turn import Turn
from plugbox.worker.background import Start
from plugbox.worker.transcript import Transcript, TurnSummary, read_summary

_ID = re.compile("turn[0-9a-f]{32}")
_REMEMBERED = 256
_STOP_SECONDS = 10
Key = tuple[str, str]


class _Run:
    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.begun, self.ended = anyio.Event(), anyio.Event()
        self.transcript: Transcript | None = None
        self.refusal: Exception | None = None
        #: What to record in place of `cancelled`, if it was not the caller who stopped the turn.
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
    def __init__(self, runner: Runner, start: Start, on_end: Callable[[TurnSummary], None]) -> None:
        self._runner, self._on_end = runner, on_end
        self._runs: dict[Key, _Run] = {}
        self._ended: OrderedDict[Key, Transcript] = OrderedDict()
        self._loading = anyio.Lock()
        self._start = start
        self.draining = False

    @property
    def running(self) -> int:
        return len(self._runs)

    async def start(
        self, session: Session, prompt: str, *, key: str | None = None, **options: Unpack[TurnOptions]
    ) -> tuple[Transcript, bool]:
        """Return once the turn has begun, with whether it is new. A refusal is raised, and leaves `key` unused."""
        if earlier := await self.repeated(session.id, key):
            return earlier, False
        name = session.id, _turn_id(session.id, key)
        if run := self._runs.get(name):
            return await run.started(), False
        if self.draining:
            raise ShuttingDown
        run = self._runs[name] = _Run(Turn(session, prompt, **options))
        self._start(lambda: self._record(session, name, run))
        return await run.started(), True

    async def refused(self, session_id: str, error: PlugboxError, *, key: str | None = None) -> Transcript:
        """Record a turn that could not begin as one that failed, for a caller that reads no HTTP error."""
        if earlier := await self.repeated(session_id, key):
            return earlier
        transcript = self._create(name := (session_id, _turn_id(session_id, key)))
        transcript.append(Finished.failed(error.message, error.code))
        self._remember(name, transcript)
        return transcript

    async def repeated(self, session_id: str, key: str | None) -> Transcript | None:
        """The turn that this idempotency key has started in the session, if any."""
        return await self._find((session_id, _turn_id(session_id, key))) if key else None

    async def get(self, session_id: str, turn_id: str) -> Transcript:
        if _ID.fullmatch(turn_id) and (transcript := await self._find((session_id, turn_id))):
            return transcript
        raise TurnNotFound(f"Session `{session_id}` has no such turn.")

    async def summaries(self, session_id: str) -> list[TurnSummary]:
        """Every turn of the session, oldest first."""
        folder = self._folder(session_id)
        stored = await asyncio.to_thread(lambda: [read_summary(folder, it.stem) for it in folder.glob("*.json")])
        current = [it if it.ended else (await self.get(session_id, it.id)).summary for it in stored if it]
        return sorted(current, key=lambda it: it.created)

    def cancel(self, session_id: str, turn_id: str) -> bool:
        """Ask a turn to stop, without waiting for it. False if it is not running."""
        if run := self._runs.get((session_id, turn_id)):
            run.stop()
        return run is not None

    async def cancel_all(self, session_id: str) -> None:
        """Stop whatever runs in the session, and wait for that."""
        await self._stop([run for name, run in self._runs.items() if name[0] == session_id])

    def forget(self, session_id: str) -> None:
        """Drop what is left of a session that has been removed, or that has had only refused turns."""
        shutil.rmtree(self._folder(session_id), ignore_errors=True)
        for name in [name for name in self._ended if name[0] == session_id]:
            del self._ended[name]

    async def drain(self) -> None:
        """Refuse new turns, and wait for the running ones."""
        self.draining = True
        for run in list(self._runs.values()):
            await run.ended.wait()

    async def aclose(self) -> None:
        self.draining = True
        await self._stop(self._runs.values(), Finished.failed("The worker was shut down.", ShuttingDown.code))

    async def _stop(self, runs: Iterable[_Run], verdict: Finished | None = None) -> None:
        for run in (runs := list(runs)):
            run.stop(verdict)
        with anyio.move_on_after(_STOP_SECONDS):
            for run in runs:
                await run.ended.wait()

    async def _record(self, session: Session, name: Key, run: _Run) -> None:
        log = session.log.bind(turn=name[1])
        ending = Finished.failed("The turn could not be recorded; the worker's log has the cause.")
        try:
            async with run.turn as events:
                transcript = run.transcript = self._create(name)
                run.begun.set()
                log.info("turn_started")
                limit = session.settings.worker.transcript_bytes
                async for event in events:
                    if isinstance(event, Finished):
                        ending = run.verdict if run.verdict and event.status == "cancelled" else event
                    elif transcript.size < limit:
                        transcript.append(event)
                    else:
                        ending = Finished.failed(f"The turn's events passed {limit} bytes.", "plugbox_turn_too_long")
                        break
        except Exception as error:
            run.refusal = error
            if run.transcript:
                log.error("turn_not_recorded", exc_info=error)
        finally:
            del self._runs[name]
            run.ended.set()
            run.begun.set()
            if run.transcript:
                with suppress(PlugboxError):
                    run.transcript.append(ending)
                self._remember(name, run.transcript)
                self._on_end(run.transcript.summary)
                log.info("turn_ended", status=ending.status, code=ending.error and ending.error.code)

    async def _find(self, name: Key) -> Transcript | None:
        if name not in self._runs and name not in self._ended:
            if not (self._folder(name[0]) / f"{name[1]}.json").exists():
                return None
            async with self._loading:
                found = self._ended.get(name) or await asyncio.to_thread(
                    Transcript.load, self._folder(name[0]), name[1]
                )
                if found:
                    self._remember(name, found)
                return found
        return await self._runs[name].started() if name in self._runs else self._ended[name]

    def _create(self, name: Key) -> Transcript:
        return Transcript.create(self._folder(name[0]), TurnSummary(id=name[1], session=name[0], created=time.time()))

    def _remember(self, name: Key, transcript: Transcript) -> None:
        self._ended[name] = transcript
        if len(self._ended) > _REMEMBERED:
            self._ended.popitem(last=False)

    def _folder(self, session_id: str) -> Path:
        return self._runner.registry.folder(session_id) / "turns"


def _turn_id(session_id: str, key: str | None) -> str:
    """The id follows from the key, so the transcript itself is the lasting record that the key was used."""
    seed = f"{session_id}/{key}".encode(errors="backslashreplace") if key else os.urandom(32)
    return "turn" + sha256(seed).hexdigest()[:32]
