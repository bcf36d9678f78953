"""A stdio server's process, as a link."""

import asyncio
import signal
from collections import deque
from contextlib import suppress

from plugbox.sandbox.process import Process
from plugbox.sandbox.sandbox import Sandbox
from plugbox.servers.logs import ServerLog
from plugbox.tasks import Tasks
from plugbox_bridge.lines import LineSplitter, Oversized

#: How long a server gets after its stdin has closed, after SIGTERM, and after SIGKILL.
STDIN_SECONDS, SIGTERM_SECONDS, SIGKILL_SECONDS = 0.5, 0.5, 0.2
#: How long after its stdout has closed a server's exit may follow, and its last output after that.
EXIT_SECONDS = 1.5


class ProcessLink:
    def __init__(self, sandbox: Sandbox, process: Process, limit: int, log: ServerLog) -> None:
        self._sandbox, self._process, self._log = sandbox, process, log
        self._splitter = LineSplitter(limit)
        self._lines: deque[bytes | Oversized] = deque()
        self._deaf = False
        self._sent = asyncio.Event()
        self._tasks = Tasks()
        self._stderr = self._tasks.start(log.follow(process.stderr.read))
        self._tasks.start(self._end_tree())
        self._tasks.start(self._watch_stdin())

    def send(self, message: bytes) -> None:
        self._process.stdio.write(message + b"\n")
        self._sent.set()

    async def drain(self) -> None:
        try:
            await self._process.stdio.drain()
        except BrokenPipeError:
            # A server that has closed its stdin can answer nothing more, and its calls must not hang.
            self._deaf = self._process.status is None
            self._process.kill()

    async def receive(self) -> bytes | Oversized | None:
        while not self._lines:
            data = await self._process.stdio.read()
            self._lines.extend(self._splitter.feed(data) if data else self._splitter.finish())
            if not data and not self._lines:
                return None
        return self._lines.popleft()

    async def explain(self) -> str:
        if not await self._exits_within(EXIT_SECONDS):
            return "it closed its stdout"
        await asyncio.wait([self._stderr], timeout=EXIT_SECONDS)
        status = await self._process.wait()
        if self._deaf and status == -signal.SIGKILL and self._sandbox.cause is None:
            return "it closed its stdin"
        return f"it {await self._sandbox.explain_exit(status)}"

    async def aclose(self) -> None:
        """The order of MCP's stdio transport: close stdin, then SIGTERM, then SIGKILL."""
        try:
            self._tasks.start(self._discard_stdout())
            self._process.stdio.write_eof()
            if not await self._exits_within(STDIN_SECONDS):
                self._process.signal(signal.SIGTERM)
                await self._exits_within(SIGTERM_SECONDS)
            self._process.kill()
            await asyncio.wait([self._stderr], timeout=SIGKILL_SECONDS)
        finally:
            self._process.close()
            await self._tasks.aclose()

    async def _exits_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._process.wait()
        return self._process.status is not None

    async def _end_tree(self) -> None:
        """A child that outlives the server would keep its stdout open, and so hide its end."""
        await self._process.wait()
        self._process.kill()

    async def _watch_stdin(self) -> None:
        """A closed stdin shows only some time after a write."""
        while True:
            await self._sent.wait()
            self._sent.clear()
            await asyncio.sleep(EXIT_SECONDS)
            await self.drain()

    async def _discard_stdout(self) -> None:
        """A server that is blocked in a write would never see its stdin close."""
        while await self._process.stdio.read():
            pass
