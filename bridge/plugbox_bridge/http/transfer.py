"""One HTTP request, and what has come of it so far."""

from collections import deque
from collections.abc import Callable
from time import monotonic

import pycurl

from plugbox_bridge.lines import MessageBuffer, Oversized
from plugbox_bridge.sse import EventParser

POST_HEADERS = [b"Content-Type: application/json", b"Accept: application/json, text/event-stream"]
GET_HEADERS = [b"Accept: text/event-stream", b"Cache-Control: no-cache"]
#: The caller's loop may serve others, so many small events are read in slices, and for this long at a time.
_SLICE, _MOST_LINES, _SHARE_S = 512, 256, 0.001


class Transfer:
    """One HTTP request. An event stream goes to `on_event` as it arrives; any other reply is in `reply` at `on_end`."""

    curl: pycurl.Curl | None = None
    #: Whether any of the request may have reached the server.
    sent = False
    #: Whether `on_end` has been called, or never will be.
    over = False
    #: Whether chunks of an earlier step of the loop are still unread. No more are taken meanwhile.
    behind = False
    #: libcurl's code and words for how it ended, until the last chunk has been read.
    curl_result: tuple[int, str] | None = None
    status = 0
    media_type = ""
    reply: bytes | Oversized = b""
    events: EventParser | None = None
    #: What went wrong below HTTP, if anything did.
    error: str | None = None
    #: The options with which it was last dialled.
    dial: object = None
    #: The bearer token that it is sent with, or "" for none. None until that is known.
    token: str | None = None
    #: Why the `Auth` has no token for it.
    auth_error: str | None = None
    redirects = failed_dials = renewals = 0
    _buffer: MessageBuffer | None = None

    def __init__(
        self,
        verb: str,
        url: str,
        headers: list[bytes],
        body: bytes,
        on_event: Callable[["Transfer", bytes, bytes | Oversized], None] | None,
        on_end: Callable[["Transfer"], None],
    ) -> None:
        """Without `on_event` the reply is not for the client, so a slow client does not hold it up."""
        self.verb, self.url, self.headers, self.body = verb, url, headers, body
        self.on_event, self.on_end = on_event, on_end
        self.head: list[bytes] = []
        self.chunks: deque[bytes] = deque()

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def header(self, name: bytes) -> bytes | None:
        for line in self.head:
            key, _, value = line.partition(b":")
            if key.lower() == name:
                return value.strip()
        return None

    @property
    def challenge(self) -> str:
        """Its `WWW-Authenticate` headers, as one."""
        lines = (line.partition(b":") for line in self.head)
        return b", ".join(value.strip() for key, _, value in lines if key.lower() == b"www-authenticate").decode(
            "latin-1"
        )

    def before_sending(self, *_addresses: object) -> int:
        """libcurl sends a request again if a reused connection dies in silence. The first one may have run."""
        if self.sent and self.verb == "POST":
            return pycurl.PREREQFUNC_ABORT
        self.sent = True
        return pycurl.PREREQFUNC_OK

    def read_head(self, curl: pycurl.Curl, limit: int) -> None:
        self.status = curl.getinfo(pycurl.RESPONSE_CODE)
        content_type: bytes = curl.getinfo_raw(pycurl.CONTENT_TYPE) or b""
        self.media_type = content_type.partition(b";")[0].strip().lower().decode("latin-1")
        if self.media_type == "text/event-stream" and self.on_event and self.ok:
            self.events = EventParser(limit)
        else:
            self._buffer = MessageBuffer(limit)

    def read_chunks(self, limit: int) -> bool:
        """Take in what has arrived, or of a flood of events a share. False means that the reply is over the limit."""
        chunks = self.chunks
        if self._buffer:
            while chunks:
                self._buffer.add(chunks.popleft())
            return self._buffer.size <= limit
        assert self.events and self.on_event
        ends = monotonic() + _SHARE_S
        while chunks:
            if _is_dense(chunk := chunks.popleft()):
                chunks.extendleft(chunk[at : at + _SLICE] for at in reversed(range(0, len(chunk), _SLICE)))
                continue
            for kind, data in self.events.feed(chunk):
                if data and not self.over:
                    self.on_event(self, kind, data)
            if monotonic() > ends:
                break
        return True

    def restart(self, url: str) -> None:
        self.url, self.sent, self.status, self.head = url, False, 0, []
        self._buffer = self.curl_result = None

    def end(self, error: str | None) -> None:
        self.over, self.error = True, error
        if self._buffer:
            self.reply = self._buffer.take()
        self.on_end(self)
        self.reply = b""  # an idle libcurl handle keeps its last transfer alive


def _is_dense(chunk: bytes) -> bool:
    return len(chunk) > _SLICE and sum(chunk.count(end) for end in (b"\n", b"\r") if end in chunk) > _MOST_LINES
