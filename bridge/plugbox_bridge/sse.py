"""Server-sent events (WHATWG HTML, 9.2.6), in linear time and bounded memory."""

from plugbox_bridge.lines import MessageBuffer, Oversized

#: An event's type and its data.
Event = tuple[bytes, bytes | Oversized]

_BOM = b"\xef\xbb\xbf"
_MAX_FIELD_BYTES = 8192


class EventParser:
    """Cuts one connection's bytes into events whose data is at most `limit` bytes long.

    A line of more than 8 KiB that is not data is ignored.
    """

    def __init__(self, limit: int) -> None:
        #: The id in force at the last complete event, or None if the stream has named none.
        self.last_id: bytes | None = None
        #: How long the server wants a client to wait before it reconnects.
        self.retry_ms: int | None = None
        self._id: bytes | None = None
        self._type = self._line = b""
        self._data = MessageBuffer(limit)
        self._has_data = self._in_data = self._after_cr = False
        self._first_line = True

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that `chunk` completes."""
        if not chunk:
            return []
        start = 1 if self._after_cr and chunk.startswith(b"\n") else 0
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        events: list[Event] = []
        while (end := chunk.find(b"\n", start)) >= 0:
            if self._in_data:
                self._data.add(chunk[start:end])
                self._in_data = False
            elif line := self._line_with(chunk[start:end]):
                self._read_field(line)
            else:
                self._dispatch(events)
            self._line, self._first_line, start = b"", False, end + 1
        if start < len(chunk):
            self._keep(chunk[start:])
        return events

    def _line_with(self, rest: bytes) -> bytes:
        line = self._line + rest
        return line.removeprefix(_BOM) if self._first_line else line

    def _keep(self, unfinished: bytes) -> None:
        if self._in_data:
            self._data.add(unfinished)
        # Only the byte after the colon tells whether there is a space to drop.
        elif (line := self._line_with(unfinished)).startswith(b"data:") and line != b"data:":
            self._read_field(line)
            self._in_data = True
        else:
            self._line = (self._line + unfinished)[: 2 * _MAX_FIELD_BYTES]

    def _read_field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            if self._has_data:
                self._data.add(b"\n")
            self._data.add(value)
            self._has_data = True
        elif len(line) > _MAX_FIELD_BYTES:
            return
        elif name == b"event":
            self._type = value
        elif name == b"id" and b"\0" not in value:
            self._id = value
        elif name == b"retry" and value.isdigit() and len(value) < 16:
            self.retry_ms = int(value)

    def _dispatch(self, events: list[Event]) -> None:
        self.last_id = self._id
        if self._has_data:
            events.append((self._type or b"message", self._data.take()))
        self._type, self._has_data = b"", False
