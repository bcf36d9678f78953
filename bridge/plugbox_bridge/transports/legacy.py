"""The HTTP+SSE transport of revision 2024-11-05."""

from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

from plugbox_bridge import urls
from plugbox_bridge.http import replies
from plugbox_bridge.http.backoff import Backoff, is_transient
from plugbox_bridge.http.replies import Failure
from plugbox_bridge.http.transfer import GET_HEADERS, POST_HEADERS, Transfer
from plugbox_bridge.jsonrpc import Message
from plugbox_bridge.lines import Oversized
from plugbox_bridge.link import Link
from plugbox_bridge.loop import Alarm
from plugbox_bridge.outbox import Call

_ENDPOINT_S = 30
#: How long a POST may take to show that it was refused, once its session is gone.
_REFUSAL_S = 1.0
_MAX_PREFIXES = 4


class LegacySse:
    """A `Transport` whose session lasts as long as its one event stream, which names the endpoint to post to."""

    def __init__(self, link: Link) -> None:
        self._link, self._remote = link, link.remote
        self._origin = str(link.remote.origin)
        self._stream: Transfer | None = None
        #: The path and query that the server announced.
        self._endpoint: str | None = None
        #: A gateway may serve the server under a path that the server's endpoint lacks. The prefixes that it could
        #: be are tried in turn, until the first POST is accepted.
        self._prefix = ""
        self._other_prefixes: list[str] = []
        self._prefix_known = False
        self._alarm, self._backoff = Alarm(link.loop), Backoff()
        self._lost = Failure(f"the event stream from {link.remote.origin} was cut during the call, which may have run")

    def connect(self) -> bool:
        if self._stream is None:
            url = urls.parse(self._remote.url)[1]
            self._stream = Transfer("GET", url, GET_HEADERS, b"", self._on_event, self._on_stream_end)
            self._link.client.start(self._stream)
            self._alarm.set(_ENDPOINT_S, self._on_no_endpoint)
        return self._endpoint is not None

    def post(self, call: Call) -> None:
        assert self._endpoint
        url = f"{self._origin}{self._prefix}{self._endpoint}"
        call.transfer = Transfer("POST", url, POST_HEADERS, call.raw, None, partial(self._on_posted, call))
        self._link.client.start(call.transfer)

    def on_answer(self, call: Call, answer: Message, raw: bytes) -> bytes:
        return raw

    def cancel(self, call: Call | None) -> bool:
        return False

    def disconnect(self) -> None:
        link = self._link
        self._alarm.clear()
        if self._stream:
            link.client.cancel(self._stream)
        self._stream = self._endpoint = None
        for call in [] if link.closed else list(link.pending.values()):
            if call.transfer:
                link.fail_after(_REFUSAL_S, call, self._lost)
            elif call.session is not None:
                link.finish(call, self._lost)

    def close(self, then: Callable[[], None]) -> None:
        then()

    def _on_no_endpoint(self) -> None:
        hint = "if it speaks Streamable HTTP, use the transport 'http'"
        self._give_up(Failure(f"{self._remote.origin} sent no endpoint event within {_ENDPOINT_S} s; {hint}"))

    def _on_event(self, stream: Transfer, kind: bytes, data: bytes | Oversized) -> None:
        if kind == b"message":
            self._link.receive(data, self._link.pending.values())
        elif kind == b"endpoint" and isinstance(data, bytes):
            try:
                self._endpoint = urls.within_origin(stream.url, data).removeprefix(self._origin)
            except ValueError as error:
                text = f"refused the endpoint that {self._remote.origin} named: {error}"
                self._give_up(Failure(self._link.client.redact(text)))
                return
            if not self._prefix_known:
                self._prefix, self._other_prefixes = "", _prefixes(stream.url, self._endpoint)
            self._alarm.clear()
            self._link.repeat_handshake()
            self._link.pump()

    def _on_stream_end(self, stream: Transfer) -> None:
        if self._endpoint is None:
            self._give_up(replies.failure_of(stream, self._link.client, "an event stream with an endpoint event"))
        else:
            self._link.lose_session()
        if self._link.handshake.params is not None and is_transient(stream) and self._stream is None:
            self._alarm.set(self._backoff.after(stream), self.connect)
        self._link.pump()

    def _give_up(self, failure: Failure) -> None:
        self._link.lose_session()
        self._link.fail_queued(failure)

    def _on_posted(self, call: Call, transfer: Transfer) -> None:
        link, may_lack_prefix = self._link, self._prefix or self._other_prefixes
        if call.done:
            link.hang_up(call)
        elif transfer.ok:
            call.transfer, self._prefix_known = None, True
            if not call.is_request:
                link.finish(call, None)
            elif call.session != link.session:
                link.finish(call, self._lost)
        elif transfer.status in (404, 405) and not self._prefix_known and self._endpoint and may_lack_prefix:
            self._try_next_prefix(call, transfer.status)
        else:
            if not (replies.session_is_gone(transfer, call.ids) and link.retry_in_new_session(call)):
                link.on_http_error(call, transfer)
            call.transfer = None

    def _try_next_prefix(self, call: Call, status: int) -> None:
        if self._other_prefixes:
            self._prefix = self._other_prefixes.pop()
            self.post(call)
            return
        call.transfer = None
        text = f"{self._origin} answered HTTP {status} at the endpoint that it announced, also under its stream's path"
        self._link.finish(call, Failure(f"{text}; a gateway before it may need a prefix that it does not know", status))
        self._link.lose_session()
        self._link.pump()


def _prefixes(stream_url: str, endpoint: str) -> list[str]:
    """The folders of the stream's path that the endpoint is not within, shortest first."""
    path = urlsplit(stream_url).path.rstrip("/")
    folders = [path[:at] for at in range(1, len(path)) if path[at] == "/"]
    return [folder for folder in folders if not endpoint.startswith(f"{folder}/")][-_MAX_PREFIXES:]
