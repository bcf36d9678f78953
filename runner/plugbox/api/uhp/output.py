"""Turns a turn's events into a response's output items, and into the events of its stream.

It is a pure function of the events, so a stream has the same numbers each time that it is read.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from plugbox.agents import events
from plugbox.api.uhp.objects import container_of
from plugbox.worker.tasks.artifacts import Artifact

Json = dict[str, Any]
_MOST_WARNINGS = 50


class _Words(NamedTuple):
    """How UHP names the pieces of one kind of item that holds text."""

    item: str
    id_prefix: str
    parts: str
    part: str
    position: str
    part_event: str
    text_event: str


_MESSAGE = _Words("message", "msg", "content", "output_text", "content_index", "content_part", "output_text")
_REASONING = _Words(
    "reasoning", "rs", "summary", "summary_text", "summary_index", "reasoning_summary_part", "reasoning_summary_text"
)


class Output:
    """The output of one response so far. Each method that takes an event yields the stream's events for it."""

    def __init__(self, response_id: str, session_name: str) -> None:
        self._id, self._container = response_id.removeprefix("resp_"), container_of(session_name)
        self._closed: list[Json] = []
        #: The item whose text is still arriving, with its kind and that text.
        self._open: tuple[_Words, Json] | None = None
        self._pieces: list[str] = []
        #: What went wrong without ending the task, such as a server that did not start.
        self.warnings: list[str] = []

    @property
    def items(self) -> list[Json]:
        return [*self._closed, *([self._whole("in_progress", [])] if self._open else [])]

    def take(self, event: events.Event) -> Iterator[Json]:
        match event:
            case events.Text(text):
                yield from self._write(_MESSAGE, text)
            case events.Reasoning(text):
                yield from self._write(_REASONING, text)
            case events.Retracted(characters):
                yield from self._close("incomplete")
                self._retract(characters)
            case events.ToolCall():
                arguments = msgspec.json.encode(event.arguments).decode()
                fields: Json = {"call_id": event.id, "name": event.dotted_name, "arguments": arguments}
                yield from self._add("fc", type="function_call", **fields)
            case events.ToolResult():
                fields = {"call_id": event.id, "output": event.output, "is_error": event.is_error}
                yield from self._add("fco", type="function_call_output", **fields)
            case events.ServerStatus(state="failed" | "needs_login"):
                self._warn(f"The MCP server `{event.name}` is not available: {event.error}")
            case events.Conversation(lost=str()):
                self._warn("The earlier conversation was lost, so this task began a new one.")
            case events.Notice(message):
                self._warn(message)

    def finish(self, end: events.Finished, files: Sequence[Artifact]) -> Iterator[Json]:
        """The last message cites the files that the task made."""
        if files:
            yield from self._write(_MESSAGE, "")
        yield from self._close("completed" if end.status == "completed" else "incomplete", files)

    def _write(self, words: _Words, text: str) -> Iterator[Json]:
        if not self._open or self._open[0] is not words:
            yield from self._close()
            item: Json = self._new(words.id_prefix, type=words.item, status="in_progress") | {words.parts: []}
            self._open = words, item | ({"role": "assistant"} if words is _MESSAGE else {})
            yield self._event("output_item.added", item=self._open[1])
            yield self._part_event(f"{words.part_event}.added", part=self._whole("", [])[words.parts][0])
        if text:
            self._pieces.append(text)
            yield self._part_event(f"{words.text_event}.delta", delta=text)

    def _close(self, status: str = "completed", files: Sequence[Artifact] = ()) -> Iterator[Json]:
        if self._open:
            words, item = self._open[0], self._whole(status, files)
            [part] = item[words.parts]
            for index, annotation in enumerate(part.get("annotations", ())):
                yield self._part_event("output_text.annotation.added", annotation=annotation, annotation_index=index)
            yield self._part_event(f"{words.text_event}.done", text=part["text"])
            yield self._part_event(f"{words.part_event}.done", part=part)
            yield self._event("output_item.done", item=item)
            self._open, self._pieces = None, []
            self._closed.append(item)

    def _add(self, id_prefix: str, **fields: Any) -> Iterator[Json]:
        yield from self._close()
        item = self._new(id_prefix, status="completed", **fields)
        if "arguments" in item:
            yield self._event("output_item.added", item=item | {"status": "in_progress", "arguments": ""})
            yield self._event("function_call_arguments.delta", item_id=item["id"], delta=item["arguments"])
            whole = {"name": item["name"], "arguments": item["arguments"]}
            yield self._event("function_call_arguments.done", item_id=item["id"], **whole)
        else:
            yield self._event("output_item.added", item=item)
        yield self._event("output_item.done", item=item)
        self._closed.append(item)

    def _retract(self, characters: int) -> None:
        """A stream cannot take text back, but the response's own output holds the answer once."""
        for place, item in reversed(list(enumerate(self._closed))):
            if characters and item["type"] == "message":
                [part] = item["content"]
                kept = part["text"][:-characters]
                self._closed[place] = item | {"content": [part | {"text": kept}], "status": "incomplete"}
                characters -= len(part["text"]) - len(kept)

    def _whole(self, status: str, files: Sequence[Artifact]) -> Json:
        assert self._open
        (words, item), text = self._open, "".join(self._pieces)
        cited = {"annotations": [self._citation(file, text) for file in files]} if words is _MESSAGE else {}
        return item | {"status": status, words.parts: [{"type": words.part, "text": text, **cited}]}

    def _citation(self, file: Artifact, text: str) -> Json:
        start = text.find(file.path)
        return {
            "type": "container_file_citation",
            "container_id": self._container,
            "file_id": file.id,
            "filename": file.path,
            "download_url": f"/v1/containers/{self._container}/files/{file.id}/content",
            "start_index": len(text) if start < 0 else start,
            "end_index": len(text) if start < 0 else start + len(file.path),
        }

    def _new(self, id_prefix: str, **fields: Any) -> Json:
        return {"id": f"{id_prefix}_{self._id}_{len(self._closed)}", **fields}

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "output_index": len(self._closed), **fields}

    def _part_event(self, name: str, **fields: Any) -> Json:
        assert self._open
        words, item = self._open
        extra: Json = {"logprobs": []} if name in ("output_text.delta", "output_text.done") else {}
        return self._event(name, item_id=item["id"], **{words.position: 0}, **fields, **extra)

    def _warn(self, message: str) -> None:
        if len(self.warnings) < _MOST_WARNINGS and message not in self.warnings:
            self.warnings.append(message)
