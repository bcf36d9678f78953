"""Queues a turn's events for its caller, and decides how the turn ends."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec.structs import astuple

from plugbox.agents.events import (
    Event,
    Finished,
    Notice,
    Reasoning,
    Retracted,
    SubagentEvent,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from plugbox.gate.credentials.secrets import Secrets
from plugbox.sessions.turns.secrets import Redaction
from plugbox.sessions.turns.transcript import TurnTranscript

#: With this many events unread, the client has to wait for the caller.
_BACKLOG = 64


class TurnProgress:
    """The unread events, the tokens so far, and the outcome of one turn."""

    def __init__(self) -> None:
        #: The first cause to end the turn decides this.
        self.outcome: Finished | None = None
        self.redaction = Redaction(Secrets())
        #: Kept only if something will read it.
        self.transcript: TurnTranscript | None = None
        self._usage = Usage()
        self._events: deque[Event] = deque()
        self._changed = asyncio.Event()
        self._deadline: asyncio.Timeout | None = None
        self._finished = False
        self._characters = 0

    def count(self, usage: Usage) -> None:
        self._usage = Usage(*map(sum, zip(astuple(self._usage), astuple(usage), strict=True)))

    async def emit(self, event: Event) -> None:
        if self.transcript:
            self.transcript.note(event)
        self._add(event)
        await self._room()

    async def _room(self) -> None:
        while len(self._events) >= _BACKLOG:
            await self._change()

    def next_answer(self, *, retry: bool) -> None:
        """The model is asked again. If that is a `retry`, the text of its last answer is taken back."""
        if self.transcript:
            self.transcript.next_answer(retry=retry)
        if retry:
            self.redaction.discard()
            if self._characters:
                self._add(Retracted(self._characters))
        self._characters = 0

    async def next_event(self) -> Event:
        while not self._events:
            if self._finished:
                raise StopAsyncIteration
            await self._change()
        self._changed.set()
        return self._events.popleft()

    def settle(self, outcome: Finished) -> None:
        self.outcome = self.outcome or outcome

    def end(self, outcome: Finished, grace: float = 0) -> None:
        """Interrupt the work, after `grace` seconds in which it may end by itself."""
        self.settle(outcome)
        if (deadline := self._deadline) and not deadline.expired():
            when = asyncio.get_running_loop().time() + grace
            deadline.reschedule(min(when, deadline.when() or when))

    @asynccontextmanager
    async def until_ended(self) -> AsyncIterator[None]:
        """A block that `end` cuts short."""
        deadline = asyncio.timeout(0 if self.outcome else None)
        try:
            async with deadline as self._deadline:
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
        finally:
            self._deadline = None

    def finish(self) -> Finished:
        outcome = self.outcome or Finished("cancelled")
        if self._usage != Usage():  # Clients count zero for what a provider did not report.
            self._add(self._usage)
        self._add(outcome)
        self._finished = True
        return outcome

    def _add(self, event: Event) -> None:
        for shown in self.redaction.apply(event):
            self._characters += len(shown.text) if isinstance(shown, Text) else 0
            self._queue(shown)

    def _queue(self, event: Event) -> None:
        if not self._finished:
            self._events.append(event)
            self._changed.set()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class SubagentProgress(TurnProgress):
    """The progress of one task. It has an outcome of its own, and its events and tokens go to the turn's."""

    def __init__(self, turn: TurnProgress, agent: str, task: int) -> None:
        super().__init__()
        self._turn, self._agent, self._task = turn, agent, task

    def count(self, usage: Usage) -> None:
        self._turn.count(usage)

    async def _room(self) -> None:
        await self._turn._room()

    def _queue(self, event: Event) -> None:
        if isinstance(event, Text | Retracted | Reasoning | ToolCall | ToolResult | Notice):
            self._turn._queue(SubagentEvent(self._agent, self._task, event))
