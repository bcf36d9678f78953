"""The worker's end of the stream to a guest: it routes frames, and trusts none of them."""

import asyncio
import struct
from collections.abc import Callable
from typing import Protocol

from plugbox.errors import Refused, SandboxError
from plugbox.sandbox.backend import Instance
from plugbox.sandbox.bundle import dumps
from plugbox.sandbox.channel import Channel
from plugbox.sandbox.guest import wire

#: A guest answers at once. This is for one that a loaded machine has starved, or that has hung.
ANSWER_SECONDS = 60


class Endpoint(Protocol):
    """A channel or a listener: what takes the frames that carry its number."""

    def receive(self, kind: int, payload: bytes) -> None: ...

    def lose(self) -> None: ...


class Connection:
    """Sends requests to one guest, and hands each of its frames to whatever waits for it."""

    def __init__(self, stream: Instance) -> None:
        self.stream = stream
        self.endpoints: dict[int, Endpoint] = {}
        #: Called with a process's exit status, or with None if the sandbox ends first.
        self.exits: dict[int, Callable[[int | None], None]] = {}
        #: Why the sandbox ended, once it has.
        self.cause: str | None = None
        self.ended = asyncio.Event()
        self.frames_read = 0
        self._answers: dict[int, asyncio.Future[int]] = {}
        self._last_number = 0
        self._accepted: set[int] = set()

    def reserve(self) -> int:
        """A new number, and the one after it."""
        self._last_number += 2
        return self._last_number

    def channel(self, number: int) -> Channel:
        self.endpoints[number] = channel = Channel(self.stream, number, self.forget)
        return channel

    def accept(self, number: int) -> Channel:
        if number <= wire.FIRST_ACCEPTED or number in self._accepted or len(self._accepted) >= wire.MAX_ACCEPTED:
            raise ValueError("a connection that it may not open")
        self._accepted.add(number)
        return self.channel(number)

    def forget(self, number: int) -> None:
        self.endpoints.pop(number, None)
        self._accepted.discard(number)

    def tell(self, number: int, operation: str, *arguments: object) -> None:
        self.stream.write(wire.frame(wire.REQUEST, number, dumps((operation, arguments))))

    async def request(self, number: int, operation: str, *arguments: object) -> int:
        self.tell(number, operation, *arguments)
        return await self.answer(number)

    async def answer(self, number: int) -> int:
        self.check()
        answer: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._answers[number] = answer
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return await answer
        except TimeoutError:
            self.end(f"it did not answer for {ANSWER_SECONDS} s")
            raise self.error() from None
        finally:
            del self._answers[number]

    def error(self) -> SandboxError:
        return SandboxError(f"The sandbox has ended: {self.cause}.")

    def check(self) -> None:
        if self.cause is not None:
            raise self.error()

    async def run(self) -> None:
        """Route frames until the stream ends, or the guest breaks the protocol."""
        frames = wire.FrameDecoder(max_payload=wire.CHUNK)
        try:
            while self.cause is None and (data := await self.stream.read()):
                for kind, number, payload in frames.feed(data):
                    self._route(kind, number, payload)
                    self.frames_read += 1
                    if not self.frames_read % 256:
                        await asyncio.sleep(0)  # A flood of small frames must not starve other sessions.
        except (ValueError, struct.error) as error:
            self.end(f"its guest broke the protocol ({error})")
        if self.cause is None:
            self.end(await self.stream.explain())

    def end(self, cause: str) -> None:
        """Fail all that waits on the guest. The first cause is the one that is kept."""
        if self.cause is not None:
            return
        self.cause = cause
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(self.error())
        while self.endpoints:
            self.endpoints.popitem()[1].lose()
        while self.exits:
            self.exits.popitem()[1](None)
        self.ended.set()

    def _route(self, kind: int, number: int, payload: bytes) -> None:
        if kind in (wire.DONE, wire.FAILED):
            answer = self._answers.get(number)
            if answer and not answer.done():
                if kind == wire.DONE:
                    answer.set_result(wire.NUMBER.unpack(payload)[0])
                else:
                    answer.set_exception(Refused(payload[:4096].decode(errors="replace")))
        elif kind == wire.EXITED:
            status = wire.NUMBER.unpack(payload)[0]
            if not -64 <= status <= 255:
                raise ValueError(f"exit status {status}")
            if exited := self.exits.pop(number, None):
                exited(status)
        elif endpoint := self.endpoints.get(number):
            endpoint.receive(kind, payload)
        elif kind == wire.ACCEPTED:  # It crossed with the listener's closing.
            self.accept(wire.NUMBER.unpack(payload)[0]).close()
        elif not wire.DATA <= kind <= wire.DATAGRAM:
            raise ValueError(f"a frame of kind {kind}")
