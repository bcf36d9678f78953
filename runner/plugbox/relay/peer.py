"""The relay's JSON-RPC connection to one run of a server."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable, Iterable
from time import thread_time
from typing import Any

from msgspec import UNSET, Raw

from plugbox.pacing import Ration, Share
from plugbox.relay.client import Call
from plugbox.relay.link import Link
from plugbox.relay.redaction import Redactor
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Malformed, Message
from plugbox_bridge.lines import Oversized

OnAnswer = Callable[[Message], None]

_OPENING_BRACE = ord("{")


def as_number(echoed: object) -> int:
    """Return the number that a server was given as an id or a token, even if it wrote it as text; 0 for any other."""
    if isinstance(echoed, str):
        return int(echoed) if echoed.isdecimal() and len(echoed) < 20 else 0
    return echoed if isinstance(echoed, int) else 0


def _repair(answer: Message) -> None:
    """Leave an answer with either an object as its result, or an error that has a code and a message."""
    if answer.error:
        try:
            fields = jsonrpc.members(answer.error)
        except Malformed:
            fields = {"message": answer.error}
        code, words = jsonrpc.read(fields.get("code"), int), fields.get("message", answer.error)
        text = jsonrpc.read(words, str)
        sound = {
            "code": jsonrpc.INTERNAL_ERROR if code is None else code,
            "message": str(words, errors="replace") if text is None else text,
        }
        answer.result, answer.error = jsonrpc.ABSENT, jsonrpc.raw(fields | sound)
    elif answer.result == jsonrpc.NULL:
        answer.result = jsonrpc.raw({})
    else:
        reason = f"The result is no JSON object: {str(answer.result, errors='replace')}"
        answer.result, answer.error = jsonrpc.ABSENT, jsonrpc.failure(jsonrpc.INTERNAL_ERROR, reason).error


class Peer:
    """Sends requests over a link, each under a new id, and hands each answer to whoever asked."""

    def __init__(self, link: Link, limit: int, log_output: Callable[[bytes], Awaitable[None]]) -> None:
        self.link, self.log_output = link, log_output
        self.redactor: Redactor | None = None
        #: Takes the server's own requests and notifications.
        self.on_message: OnAnswer = lambda _: None
        self._limit = limit
        #: The method of each unanswered request, and who takes its answer.
        self._pending: dict[jsonrpc.Id, tuple[str, OnAnswer]] = {}
        self._last_id = 0
        self._answered_bytes = 0
        #: Whether the server has answered a request during the reader's present share of the loop.
        self._has_answered = False

    def ignores_input(self, awaited: Iterable[Call]) -> bool:
        """Whether more than a message's worth lies unread, beyond the bytes of the calls that are still `awaited`."""
        return (over := self.link.backlog - self._limit) > 0 and over > sum(call.weight for call in awaited)

    def request(self, method: str, params: Raw, on_answer: OnAnswer) -> int:
        self._last_id += 1
        self._pending[self._last_id] = method, on_answer
        self.link.send(jsonrpc.encode(Message("2.0", self._last_id, method, params)))
        return self._last_id

    async def ask(self, method: str, params: Any) -> Message:
        answer: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        number = self.request(method, jsonrpc.raw(params), lambda it: None if answer.done() else answer.set_result(it))
        try:
            return await answer
        finally:
            self._pending.pop(number, None)

    def cancel(self, number: int, params: jsonrpc.Members) -> None:
        if self._pending.pop(number, None):
            self.notify(jsonrpc.notification("notifications/cancelled", params | {"requestId": number}))

    def notify(self, message: Message) -> None:
        self.link.send(jsonrpc.encode(message))

    def answer(self, request: jsonrpc.Id, answer: Message) -> None:
        answer.id = request
        line = jsonrpc.encode(answer)
        self._answered_bytes += len(line)
        self.link.send(line)

    async def run(self, room: Callable[[], Awaitable[None] | None]) -> None:
        """Read until the link ends. `room` gives something to wait for while nobody can take more."""
        share, ration = Share(), Ration()
        while (line := await self.link.receive()) is not None:
            for part in self._parts(line):
                began = 0 if self._has_answered else thread_time()
                text = self._take(part)
                took = 0 if self._has_answered else thread_time() - began
                if text:
                    await self.log_output(text + b"\n")
                if share.spent:
                    if not self._has_answered:
                        await ration.charge(took)
                    self._has_answered = False
                    await share.renew()
            if self._answered_bytes > jsonrpc.SMALL_BYTES:
                # A server that asks without reading must not pile answers up here.
                self._answered_bytes = 0
                await self.link.drain()
            if pause := room():
                await pause

    def _parts(self, line: bytes | Oversized) -> list[bytes] | list[bytes | Oversized]:
        if isinstance(line, bytes) and line.startswith(b"["):
            try:
                parts = jsonrpc.batch(line)
            except Malformed:
                return [line]
            if all(b'"jsonrpc"' in part for part in parts):
                return parts
        return [line]

    def _take(self, line: bytes | Oversized) -> bytes:
        """Deliver a line's message. What is no message is returned, for the server's log."""
        if isinstance(line, Oversized):
            return self._unreadable(line, f"{line.size} bytes long, over the limit of {self._limit} (message_bytes)")
        if (start := line.find(b"{")) < 0:
            return line
        banner = line[:start].removeprefix(BOM_UTF8).strip()
        try:
            message = jsonrpc.decode(line[start:])
        except Malformed as error:
            if banner or not (b'"jsonrpc"' in line or b'"result"' in line):
                return line
            return self._unreadable(jsonrpc.ends_of(line), str(error))
        if message.method is None and message.id is not UNSET and message.id is not None:
            if pending := self._pending.pop(message.id, None) or self._pending.pop(as_number(message.id), None):
                self._has_answered = True
                method, on_answer = pending
                # A list of tools is redacted entry by entry, so that its tools stay callable.
                self._clean(message, line, redact=method != "tools/list" or bool(message.error))
                on_answer(message)
            # A banner without a line ending runs into the next answer.
            return banner if pending or b'"jsonrpc"' in line else line
        if banner or b'"jsonrpc"' not in line:  # It is a log line, perhaps a copy of what the server has received.
            return line
        self._clean(message, line)
        if message.method is not None:
            self.on_message(message)
            return b""
        if jsonrpc.problem(message).code == jsonrpc.PARSE_ERROR:
            self._unattributed(message)
        return line

    def _clean(self, message: Message, line: bytes, *, redact: bool = True) -> None:
        """Make a message fit for any client: well formed, and without secrets."""
        message.jsonrpc = "2.0"
        if message.method is not None:
            message.result = message.error = jsonrpc.ABSENT
        elif message.error or memoryview(message.result)[0] != _OPENING_BRACE:
            _repair(message)
        if redact and (redactor := self.redactor) and redactor.secrets.forms and redactor.suspects(line):
            redactor.message(message)

    def _unreadable(self, ends: Oversized, reason: str) -> bytes:
        refusal = jsonrpc.failure(jsonrpc.INTERNAL_ERROR, f"The server's message is {reason}.")
        request = jsonrpc.id_of(ends)
        if request is not None and ends.method is not None:
            self.answer(request, refusal)
        elif pending := self._pending.pop(as_number(request), None):
            pending[1](refusal)
        start = ends.head if ends.size == len(ends.head) else b""  # A secret that is cut would escape redaction.
        return b"[plugbox] Dropped a message that is %b. %b" % (reason.encode(), start)

    def _unattributed(self, error: Message) -> None:
        """Fail every pending request with an error that has no id, so that the one it belongs to does not hang."""
        pending, self._pending = self._pending, {}
        for number, (_, on_answer) in pending.items():
            on_answer(Message("2.0", number, error=error.error))
