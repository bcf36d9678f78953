"""Translates the namespaced tools of OpenAI's Responses API to plain functions, and their calls back.

Codex sends each MCP server's tools as one tool of the type `namespace`, which other providers drop in silence.
"""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

_LONGEST_LINE = 16 << 20
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class FlatTools:
    """The translation of one request and its streamed answer."""

    def __init__(self) -> None:
        #: The `namespace` and `name` that each flat name stands for.
        self._names: dict[str, dict[str, str]] = {}
        self._partial_line = bytearray()

    def request(self, body: bytes) -> bytes:
        """The body to send. One that has no namespace, or cannot be read, stays as it is."""
        if b'"namespace"' in body:
            with suppress(*_UNREADABLE):
                members = msgspec.json.decode(body, type=dict[str, Raw])
                tools = msgspec.json.decode(members.get("tools", b"[]"), type=list[dict[str, Any]])
                items = msgspec.json.decode(members.get("input", b"[]"), type=list[Raw])
                changed = {"tools": [flat for tool in tools for flat in self._functions(tool)]}
                if self._names:
                    return msgspec.json.encode({**members, **changed, "input": [*map(_flat_call, items)]})
        return body

    def answer(self, data: bytes) -> bytes:
        """What to pass on for the next piece of the answer, or for an empty one at its end."""
        if not self._names:
            return data
        self._partial_line += data
        if data and b"\n" not in data and len(self._partial_line) < _LONGEST_LINE:
            return b""
        end = self._partial_line.rfind(b"\n") + 1 or len(self._partial_line)
        lines = bytes(self._partial_line[:end]).split(b"\n")
        del self._partial_line[:end]
        return b"\n".join(map(self._restored, lines))

    def _functions(self, tool: dict[str, Any]) -> list[dict[str, Any]]:
        match tool:
            case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                functions = []
                for member in members:
                    if isinstance(member, dict) and isinstance(name := member.get("name"), str):
                        self._names[flat := f"{namespace}__{name}"] = {"namespace": namespace, "name": name}
                        functions.append(member | {"name": flat})
                return functions
        return [tool]

    def _restored(self, line: bytes) -> bytes:
        if line.startswith(b"data:") and b'"function_call"' in line:
            with suppress(*_UNREADABLE):
                match event := msgspec.json.decode(line[5:]):
                    case {"item": item}:
                        self._restore(item)
                    case {"response": {"output": list(items)}}:
                        for item in items:
                            self._restore(item)
                return b"data: " + msgspec.json.encode(event)
        return line

    def _restore(self, item: Any) -> None:
        match item:
            case {"type": "function_call", "name": str(name)} if name in self._names:
                item.update(self._names[name])


def _flat_call(item: Raw) -> object:
    """An item of the history, with the flat name if it is a call."""
    if b'"namespace"' in bytes(item):
        match msgspec.json.decode(item):
            case {"namespace": str(namespace), "name": str(name), **rest}:
                return {**rest, "name": f"{namespace}__{name}"}
    return item
