"""Newline-delimited framing, in linear time and bounded memory."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

_EDGE_BYTES = 4096
_SMALL_PIECE_BYTES = 1024
#: At each end. A message has five, and thousands would be slow to read.
_MOST_MEMBERS = 16
_TOKEN = re.compile(rb'"[^"]*"?|[][{},]')


class Oversized:
    """What is kept of a message over the limit: enough to fail the one call that it belongs to."""

    __slots__ = ("head", "size", "tail")

    def __init__(self, data: bytes = b"") -> None:
        self.head, self.tail, self.size = data[:_EDGE_BYTES], data[-_EDGE_BYTES:], len(data)

    def add(self, data: bytes) -> None:
        self.head += data[: _EDGE_BYTES - len(self.head)]
        self.tail = (self.tail + data[-_EDGE_BYTES:])[-_EDGE_BYTES:]
        self.size += len(data)

    @property
    def id(self) -> str | int | None:
        """The message's JSON-RPC id, if it stands near either end."""
        found = self._members().get("id")
        return found if type(found) is str or type(found) is int else None

    @property
    def method(self) -> str | None:
        """The message's method, if it stands near either end. A response has none."""
        found = self._members().get("method")
        return found if isinstance(found, str) else None

    def _members(self) -> dict[str, object]:
        """The top-level members that lie whole within the head or the tail."""
        import json

        forwards = islice(_separators(_without_escapes(self.head), b"{["), _MOST_MEMBERS)
        from_end = islice(_separators(_without_escapes(self.tail)[::-1], b"}]"), _MOST_MEMBERS)
        backwards = [len(self.tail) - 1 - at for at in from_end]
        members: dict[str, object] = {}
        for text, separators in (self.head, forwards), (self.tail, reversed(backwards)):
            for start, end in pairwise(separators):
                try:
                    members |= json.loads(b"{%b}" % text[start + 1 : end])
                except (ValueError, RecursionError):
                    continue
        return members


def _without_escapes(text: bytes) -> bytes:
    """Text of the same length in which every quote delimits a string, so that it reads in either direction."""
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__")


def _separators(text: bytes, openers: bytes) -> Iterator[int]:
    """The positions of the outermost brackets, and of the commas directly between them."""
    depth = 0
    for token in _TOKEN.finditer(text):
        mark = token[0][:1]
        if mark == b'"':
            continue
        depth += mark in openers
        if depth == 1:
            yield token.start()
        depth -= mark not in openers and mark != b","


class MessageBuffer:
    """Collects the pieces of one message. Past the limit it keeps only the two ends."""

    __slots__ = ("_limit", "_oversized", "_pieces", "size")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pieces: list[bytes] = []
        self._oversized: Oversized | None = None
        self.size = 0

    def add(self, piece: bytes) -> None:
        self.size += len(piece)
        pieces = self._pieces
        if self.size > self._limit:
            self._oversized = self._oversized or Oversized()
            for each in (*pieces, piece):
                self._oversized.add(each)
            pieces.clear()
        elif pieces and len(pieces[-1]) < _SMALL_PIECE_BYTES:
            pieces[-1] += piece  # a trickle of tiny objects would take many times its size
        else:
            pieces.append(piece)

    def take(self) -> bytes | Oversized:
        """The message so far. The buffer is empty afterwards."""
        message = self._oversized or b"".join(self._pieces)
        self._pieces, self._oversized, self.size = [], None, 0
        return message


class LineSplitter:
    """Cuts a byte stream into lines of at most `limit` bytes, without their LF or CRLF. Empty lines are dropped."""

    __slots__ = ("_limit", "_partial")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial = MessageBuffer(limit + 1)  # room for the CR of a CRLF

    def feed(self, data: bytes) -> list[bytes | Oversized]:
        """The lines that `data` completes."""
        lines: list[bytes | Oversized] = []
        start = 0
        while (end := data.find(b"\n", start)) >= 0:
            line: bytes | Oversized = data[start:end]
            if not start and self._partial.size:
                self._partial.add(data[:end])
                line = self._partial.take()
            start = end + 1
            if isinstance(line, bytes):
                line = line.removesuffix(b"\r")
                if len(line) > self._limit:
                    line = Oversized(line)
            if line:
                lines.append(line)
        if start < len(data):
            self._partial.add(data[start:])
        return lines

    def finish(self) -> list[bytes | Oversized]:
        """At the end of the stream: the last line, if it had no line ending."""
        return self.feed(b"\n")
