"""A client's process, as an adapter sees it. All that it prints is untrusted."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

import msgspec

from plugbox.agents.adapter import PromptImage
from plugbox.pacing import Lines, Share
from plugbox.sandbox.process import Process
from plugbox.tasks import Tasks, within
from plugbox_bridge.lines import Oversized

_ERROR_BYTES = 2000
_EXIT_SECONDS = 0.5
_STDERR_SECONDS = 5
_DECODER = msgspec.json.Decoder(dict[str, Any])


class ClientProcess:
    """Implements `ClientStreams` on a process in the sandbox."""

    def __init__(self, process: Process, line_bytes: int) -> None:
        self.process = process
        self.warm = False
        self.images: Sequence[PromptImage] = ()
        self.model_calls: list[dict[str, Any]] = []
        self._stdout, self._share = Lines(process.stdio.read, line_bytes), Share()
        self._lines: deque[bytes | Oversized] = deque()
        self._errors = b""
        self._errors_ended = asyncio.Event()
        self._waiting = asyncio.Event()

    def send(self, message: object) -> None:
        self.write(msgspec.json.encode(message) + b"\n")

    def write(self, data: bytes) -> None:
        self.process.stdio.write(data)

    def write_eof(self) -> None:
        self.process.stdio.write_eof()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> dict[str, Any]:
        while self._lines or await self._read():
            if self._share.spent:
                await self._share.renew()
            if isinstance(line := self._lines.popleft(), bytes):
                try:
                    return _DECODER.decode(line)
                except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                    continue
        raise StopAsyncIteration

    async def _read(self) -> bool:
        with suppress(BrokenPipeError):
            await self.process.stdio.drain()  # Else a client that asks and never listens would pile our answers up.
        self._waiting.set()
        self._lines.extend(await self._stdout.next_group())
        if self._lines:
            self._waiting.clear()
        return bool(self._lines)

    async def caught_up(self) -> None:
        """Return once the adapter has dealt with all that the client has printed so far."""
        while not self._waiting.is_set():
            await self._waiting.wait()

    async def errors(self) -> str:
        await within(_STDERR_SECONDS, self.process.wait())
        self.process.kill()
        await within(_STDERR_SECONDS, self._errors_ended.wait())
        return self._errors.decode(errors="replace").strip()

    @asynccontextmanager
    async def supervised(self) -> AsyncIterator[None]:
        """Collect its stderr during the block. If it exits, kill its children, which would hold its output open."""
        tasks = Tasks()
        tasks.start(self._collect_errors())
        tasks.start(self._reap())
        try:
            yield
        finally:
            await tasks.aclose()

    async def _collect_errors(self) -> None:
        async for data in self.process.stderr:
            self._errors = (self._errors + data)[-_ERROR_BYTES:]
        self._errors_ended.set()

    async def _reap(self) -> None:
        await self.process.wait()
        self.process.kill()

    async def aclose(self) -> None:
        """End it, with all that it started."""
        self.process.close()
        await within(_EXIT_SECONDS, self.process.wait())
