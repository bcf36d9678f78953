"""A turn's record on disk: `ID.json` says how it stands, and `ID.events` has a line for each event, with its time."""

import asyncio
import os
import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from plugbox.agents.events import Conversation, Event, Failure, Finished, Reason, Started, Status, Usage
from plugbox.errors import SessionBusy
from plugbox.locks import FileLock
from plugbox.state import private_folder, using_state
from plugbox.worker.private import read_private, write_private

FORMAT = 1
PAGE_BYTES = 1 << 20
#: The place of one event in each stretch of this size is kept in memory, and of no other.
_STRETCH_BYTES = 64 << 10
#: A line starts with its Unix time, in this many bytes, a space included.
_STAMP_BYTES = 15
_LOST = Finished.failed("The worker stopped during the turn.", "plugbox_turn_lost")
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


class Transcript:
    """Events are numbered from 0, and the last is always `Finished`."""

    def __init__(self, folder: Path, summary: TurnSummary) -> None:
        self.id, self.summary = summary.id, summary
        #: How many events there are so far, and their size.
        self.count = self.size = 0
        self._path = folder / f"{summary.id}.events"
        self._marks = [(0, 0)]
        self._changed = asyncio.Event()
        self._file = -1
        self._lock: FileLock | None = None

    @classmethod
    def create(cls, folder: Path, summary: TurnSummary) -> Self:
        transcript = cls(folder, summary)
        with using_state():
            private_folder(folder)
            transcript._open()
            transcript._save()
        return transcript

    @classmethod
    def load(cls, folder: Path, turn_id: str) -> Self | None:
        """A turn that this process does not run. If nobody does, and it has no end, it gets one. This blocks."""
        if not (summary := read_summary(folder, turn_id)):
            return None
        transcript, last = cls(folder, summary), b""
        with using_state():
            with suppress(FileNotFoundError), transcript._path.open("rb") as lines:
                for line in lines:
                    if line.endswith(b"\n"):
                        transcript._note(len(line))
                        last = line[_STAMP_BYTES:]
            ending = _decode(last) if last.startswith(b'{"type":"finished"') else None
            if not (ending and transcript.done):
                transcript._open()
                if ending:
                    transcript._follow(ending)
                else:
                    transcript.append(transcript.outcome or _LOST)
        return transcript

    @property
    def done(self) -> bool:
        return self.summary.status != "in_progress"

    @property
    def outcome(self) -> Finished | None:
        it = self.summary
        return None if it.status == "in_progress" else Finished(it.status, it.reason, it.error)

    def append(self, event: Event) -> None:
        """On a full disk this raises, but a `Finished` ends the turn all the same."""
        line = b"%014.3f %b\n" % (time.time(), _encode(event))
        try:
            with using_state():
                written = 0
                while written < len(line):
                    written += os.pwrite(self._file, line[written:], self.size + written)
            self._note(len(line))
        finally:
            self._changed.set()
            self._follow(event)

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
        if since >= self.count:
            return []
        first, start = self._marks[bisect_right(self._marks, since, key=lambda mark: mark[0]) - 1]
        beyond = bisect_right(self._marks, start + PAGE_BYTES, key=lambda mark: mark[1])
        end = self._marks[beyond][1] if beyond < len(self._marks) else self.size

        def read() -> list[bytes]:
            with using_state(), self._path.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), end - start, start).split(b"\n")[since - first : -1]

        return await asyncio.to_thread(read)

    def _open(self) -> None:
        if not (lock := FileLock.take(self._path)):
            raise SessionBusy(f"Another worker is running turn `{self.id}`.")
        self._lock, self._file = lock, os.open(self._path, os.O_WRONLY)
        os.ftruncate(self._file, self.size)

    def _note(self, size: int) -> None:
        if self.size - self._marks[-1][1] >= _STRETCH_BYTES:
            self._marks.append((self.count, self.size))
        self.count += 1
        self.size += size

    def _follow(self, event: Event) -> None:
        match event:
            case Started():
                self._save(agent=event.agent, model=event.model)
            case Conversation():
                self._save(conversation=event.id)
            case Usage():
                self._save(usage=event)
            case Finished():
                try:
                    self._save(status=event.status, reason=event.reason, error=event.error, ended=time.time())
                finally:
                    assert self._lock
                    os.close(self._file)
                    self._lock.release()
                    self._file = -1

    def _save(self, **changes: object) -> None:
        self.summary = replace(self.summary, **changes)
        write_private(self._path.with_suffix(".json"), FORMAT, self.summary)


def read_summary(folder: Path, turn_id: str) -> TurnSummary | None:
    return read_private(folder / f"{turn_id}.json", FORMAT, TurnSummary)
