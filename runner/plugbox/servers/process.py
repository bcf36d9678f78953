"""A stdio server's process, as a link."""

import asyncio
import signal
from collections import deque
from contextlib import suppress
from functools import partial

from plugbox.sandbox.process import Process
from plugbox.sandbox.sandbox import Sandbox
from plugbox.servers.logs import ServerLog
from plugbox.tasks import Tasks
from plugbox_bridge.lines import LineSplitter, Oversized

#: How long a server gets after its stdin has closed, after SIGTERM, and after SIGKILL.
STOP_SECONDS = (0.3, 0.6, 0.1)
#: How long after its stdout has closed a server's exit may follow, and its last output after that.
EXIT_SECONDS = 2.0


class ProcessLink:
    def __init__(self, sandbox: Sandbox, process: Process, limit: int, log: ServerLog) -> None:
        self._sandbox, self._process, self._log = sandbox, process, log
        self._splitter = LineSplitter(limit)
        self._lines: deque[bytes | Oversized] = deque()
        self._tasks = Tasks()
        self._stderr = self._tasks.start(log.follow(process.stderr.read))
        self._tasks.start(self._end_tree())

    def send(self, message: bytes) -> None:
        self._process.stdio.write(message + b"\n")

    async def drain(self) -> None:
        try:
            await self._process.stdio.drain()
        except BrokenPipeError:
            # A server that has closed its stdin can answer nothing more, and its calls must not hang.
            self._process.signal(signal.SIGTERM)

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
        return f"it {await self._sandbox.explain_exit(await self._process.wait())}"

    async def aclose(self) -> None:
        """The order of MCP's stdio transport: close stdin, then SIGTERM, then SIGKILL."""
        try:
            self._tasks.start(self._discard_stdout())
            process = self._process
            steps = process.stdio.write_eof, partial(process.signal, signal.SIGTERM), process.kill
            for step, seconds in zip(steps, STOP_SECONDS, strict=True):
                step()
                if await self._exits_within(seconds):
                    break
            await asyncio.wait([self._stderr], timeout=STOP_SECONDS[-1])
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

    async def _discard_stdout(self) -> None:
        """A server that is blocked in a write would never see its stdin close."""
        while await self._process.stdio.read():
            pass
