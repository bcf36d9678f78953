"""Reads a task from its transcript, as a response object or as a stream of events."""

from collections.abc import AsyncIterator, Sequence

import msgspec

from plugbox.agents.events import Event, Failure, Finished, Usage
from plugbox.api.http.problems import without_places
from plugbox.api.http.responses import KEEP_ALIVE_SECONDS
from plugbox.api.schemas import Problem
from plugbox.api.uhp.objects import ResponseObject, TokenUsage
from plugbox.api.uhp.output import Json, Output
from plugbox.errors import ShuttingDown
from plugbox.worker.store.database import Database
from plugbox.worker.tasks.artifacts import Artifact
from plugbox.worker.tasks.responses import Task, cited_by
from plugbox.worker.transcript import LOST, TurnSummary

#: With a blank line after it, OpenAI's SDK would take a comment that follows an id for an event without data.
_KEEP_ALIVE = b":\n"
_INTERRUPTIONS = (ShuttingDown.code, LOST.error and LOST.error.code)


class TaskReader:
    """Reads one task's events once, from the first on."""

    def __init__(self, database: Database, task: Task) -> None:
        self._database, self._task, self._transcript = database, task, task.transcript
        self._output = Output(task.id, task.session_name)
        self._position, self._ended = 0, False
        #: The files that the task made, once its end has been read.
        self.files: Sequence[Artifact] = ()

    async def response(self) -> ResponseObject:
        """The response as it stands."""
        await self._transcript.wait(0)  # The first event names the model.
        goal = self._transcript.count
        while self._position < (self._transcript.count if self._transcript.done else goal):
            await self._read_page()
        return self._object()

    async def stream(self, after: int = -1) -> AsyncIterator[bytes]:
        """Server-sent events, from the one that follows number `after`."""
        await self._transcript.wait(0)
        begun, number = self._object().model_dump(), 0
        events: list[Json] = [{"type": f"response.{name}", "response": begun} for name in ("created", "in_progress")]
        while True:
            numbered = [it | {"sequence_number": place} for place, it in enumerate(events, number) if place > after]
            number += len(events)
            yield b"".join(map(_as_text, numbered)) or _KEEP_ALIVE
            if self._ended:
                return
            await self._transcript.wait(self._position, KEEP_ALIVE_SECONDS)
            events = await self._read_page()

    async def _read_page(self) -> list[Json]:
        page: list[Event] = await self._transcript.events(self._position)
        self._position += len(page)
        told = [each for event in page for each in self._output.take(event)]
        if page and isinstance(end := page[-1], Finished):
            self.files = await cited_by(self._database, self._task)
            told += self._output.finish(end, self.files)
            self._ended = True
            response = self._object()
            name = "failed" if response.status == "cancelled" else response.status
            told.append({"type": f"response.{name}", "response": response.model_dump()})
        return told

    def _object(self) -> ResponseObject:
        asked, turn, warnings = self._task.asked, self._transcript.summary, self._output.warnings
        own = {"session_id": turn.session, "harness_id": asked.harness} | ({"warnings": warnings} if warnings else {})
        return ResponseObject(
            id=self._task.id,
            created_at=int(turn.created),
            previous_response_id=asked.previous,
            model=turn.model or "",
            instructions=asked.instructions,
            background=asked.background,
            output=self._output.items,
            metadata=asked.metadata | own,
            **(_ending(turn) if self._ended else {}),
        )


def _as_text(event: Json) -> bytes:
    data = msgspec.json.encode(event)
    return b"id: %d\nevent: %b\ndata: %b\n\n" % (event["sequence_number"], event["type"].encode(), data)


def _ending(turn: TurnSummary) -> Json:
    return {
        "status": turn.status,
        "completed_at": int(turn.ended or turn.created),
        "error": _problem(turn.error) if turn.error else None,
        "incomplete_details": {"reason": turn.reason} if turn.status == "incomplete" else None,
        "usage": _usage(turn.usage) if turn.usage else None,
    }


def _problem(failure: Failure) -> Problem:
    if failure.code in ("harness_error", "provider_error"):
        return Problem(type="harness_error", code=failure.code, message=failure.message, param=None, detail=None)
    detail = {"reason": "interrupted" if failure.code in _INTERRUPTIONS else failure.code}
    message = without_places(failure.message)
    return Problem(type="harness_error", code="harness_error", message=message, param=None, detail=detail)


def _usage(used: Usage) -> TokenUsage:
    taken = used.input_tokens + used.cache_read_tokens + used.cache_write_tokens
    return TokenUsage(
        input_tokens=taken,
        output_tokens=used.output_tokens,
        total_tokens=taken + used.output_tokens,
        cache_read_tokens=used.cache_read_tokens,
        cache_write_tokens=used.cache_write_tokens,
        input_tokens_details={"cached_tokens": used.cache_read_tokens},
    )
