"""A stdio server's process, as a link."""

import asyncio
import signal
from collections import deque

from plugbox.pacing import Lines
from plugbox.sandbox.process import Process
from plugbox.sandbox.sandbox import Sandbox
from plugbox.servers.logs import ServerLog
from plugbox.tasks import Tasks, within
from plugbox_bridge.lines import Oversized

#: How long a server gets after its stdin has closed, after SIGTERM, and after SIGKILL. The MCP SDKs give as much.
STDIN_SECONDS, SIGTERM_SECONDS, SIGKILL_SECONDS = 2.0, 2.0, 0.2
#: How long after its stdout has closed a server's exit may follow, and its last output after that.
EXIT_SECONDS = 1.5


class ProcessLink:
    """Carries messages over a process's stdin and stdout, logs its stderr, and stops it in order."""

    def __init__(self, sandbox: Sandbox, process: Process, limit: int, log: ServerLog) -> None:
        self._sandbox, self._process, self._log = sandbox, process, log
        self._stdout = Lines(process.stdio.read, limit)
        self._lines: deque[bytes | Oversized] = deque()
        self._unsent: list[bytes] = []
        self._gathering = self._in_burst = self._closed_stdin = False
        self._sent = asyncio.Event()
        self._tasks = Tasks()
        self._stderr = self._tasks.start(log.follow(process.stderr.read))
        self._tree_watch = self._tasks.start(self._end_tree())
        self._tasks.start(self._watch_stdin())

    def send(self, message: bytes) -> None:
        """The messages of one step of the event loop share a write. While they come singly, each goes at once."""
        self._unsent.append(message)
        if not self._gathering:
            if not self._in_burst:
                self._flush()
            self._gathering = True
            asyncio.get_running_loop().call_soon(self._end_gathering)

    @property
    def backlog(self) -> int:
        return self._process.stdio.backlog

    def _end_gathering(self) -> None:
        self._gathering, self._in_burst = False, len(self._unsent) > self._in_burst
        self._flush()

    def _flush(self) -> None:
        if self._unsent:
            self._process.stdio.write(b"\n".join([*self._unsent, b""]))
            self._unsent.clear()
            self._sent.set()

    async def drain(self) -> None:
        self._flush()
        try:
            await self._process.stdio.drain()
        except BrokenPipeError:
            # A server that has closed its stdin can answer nothing more, and its calls must not hang.
            self._closed_stdin = self._process.status is None
            self._process.kill()

    async def receive(self) -> bytes | Oversized | None:
        if not self._lines:
            self._lines.extend(await self._stdout.next_group())
        return self._lines.popleft() if self._lines else None

    async def explain(self) -> str:
        if not await self._exits_within(EXIT_SECONDS):
            return "it closed its stdout"
        await asyncio.wait([self._stderr], timeout=EXIT_SECONDS)
        status = await self._process.wait()
        if self._closed_stdin and status == -signal.SIGKILL and self._sandbox.cause is None:
            return "it closed its stdin"
        return f"it {await self._sandbox.explain_exit(status)}"

    async def aclose(self) -> None:
        """The order of MCP's stdio transport: close stdin, then SIGTERM, then SIGKILL."""
        sent = None
        try:
            stdout = self._tasks.start(self._discard_stdout())
            self._flush()
            self._process.stdio.write_eof()
            if not await self._exits_within(STDIN_SECONDS):
                # A launcher dies of SIGTERM at once, while the server behind it, which holds stdout, still saves.
                self._tree_watch.cancel()
                self._process.signal(signal.SIGTERM)
                ending = [stdout, self._tasks.start(self._process.wait())]
                _, unfinished = await asyncio.wait(ending, timeout=SIGTERM_SECONDS)
                sent = "SIGKILL" if unfinished else "SIGTERM"
            self._process.kill()
            await asyncio.wait([self._stderr], timeout=SIGKILL_SECONDS)
            if sent:
                await self._log.note_kill(sent)
        finally:
            self._process.close()
            await self._tasks.aclose()

    async def _exits_within(self, seconds: float) -> bool:
        await within(seconds, self._process.wait())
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
