"""One container, and the stream to its guest."""

import asyncio
import struct
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

import msgspec

from plugbox.errors import EngineUnreachable, SandboxError
from plugbox.sandbox.backend import Install, SocketInstance, out_of_memory
from plugbox.sandbox.docker.container import PYTHON
from plugbox.sandbox.docker.engine import Engine, StreamPair
from plugbox.settings import Limits

_HEADER = struct.Struct(">B3xI")
_STDOUT = 1


class Frames:
    """Splits what the engine sends of an attached container into its stdout, and the end of its stderr."""

    def __init__(self) -> None:
        self.stderr = b""
        self._header = b""
        self._kind = self._left = 0

    def feed(self, data: bytes) -> bytes:
        stdout, rest = [], memoryview(data)
        while rest:
            piece = rest[: self._left or _HEADER.size - len(self._header)]
            rest = rest[len(piece) :]
            if not self._left:
                self._header += piece
                if len(self._header) == _HEADER.size:
                    (self._kind, self._left), self._header = _HEADER.unpack(self._header), b""
                continue
            self._left -= len(piece)
            if self._kind == _STDOUT:
                stdout.append(piece)
            else:
                self.stderr = (self.stderr + piece)[-500:]
        return b"".join(stdout)


class Container(SocketInstance):
    """One running container, and the attached stream to its guest."""

    python = PYTHON
    #: The installs that it was created with.
    installs: Sequence[Install] = ()

    def __init__(
        self, engine: Engine, name: str, stream: StreamPair, limits: Limits, remove: Callable[[str], Awaitable[None]]
    ) -> None:
        super().__init__(*stream)
        self.name = name
        self._engine, self._limits, self._remove = engine, limits, remove
        #: Closed once the container is gone.
        self.after_stop = AsyncExitStack()
        self._frames = Frames()
        self._memory_events: set[int] = set()

    async def read(self) -> bytes:
        while data := await super().read():
            if stdout := self._frames.feed(data):
                return stdout
        return b""

    async def explain(self) -> str:
        if words := self._frames.stderr.decode(errors="replace").strip().rpartition("\n")[2].rstrip("."):
            return words
        kills = len(self._memory_events)
        try:
            events = await self._events(lambda event: event["Action"] == "die", seconds=5)
        except EngineUnreachable:
            return "the Docker engine stopped"
        except SandboxError:
            events = {}
        if not events.keys() & {"start", "die"}:
            return "the Docker engine restarted, or the connection to it broke"
        if "kill" in events:
            return "its container was killed through Docker, by a command or because the engine is stopping"
        if "die" not in events:
            return "the connection to the Docker engine broke"
        if (status := events["die"].get("exitCode")) != "137":
            return f"its guest ended with status {status}"
        if len(self._memory_events) > kills:
            return f"it {out_of_memory(self._limits)}"
        return "it was killed"

    async def stop(self) -> None:
        self._writer.transport.abort()
        async with self.after_stop:
            await self._remove(self.name)

    async def mount(self, install: Install) -> bool:
        if any(each.root == install.root and each.id != install.id for each in self.installs):
            raise install.in_use()
        return install in self.installs

    async def memory_kills(self) -> int:
        # The engine hears of a kill a moment after the guest does.
        kills = len(self._memory_events)
        with suppress(SandboxError):
            await self._events(lambda _: len(self._memory_events) > kills, seconds=0.5)
        return len(self._memory_events)

    async def _events(self, enough: Callable[[Any], bool], seconds: float) -> dict[str, dict[str, str]]:
        """The attributes of this container's recent and coming events, by action. They outlast the container."""
        events = {}
        filters = msgspec.json.encode({"container": [self.name], "event": ["start", "oom", "kill", "die"]})
        with suppress(TimeoutError, OSError):
            async with asyncio.timeout(seconds):
                reader, writer = await self._engine.follow("events", {"since": 1, "filters": filters})
                try:
                    async for line in reader:
                        event = msgspec.json.decode(line)
                        events[event["Action"]] = event["Actor"]["Attributes"]
                        if event["Action"] == "oom":
                            self._memory_events.add(event["timeNano"])
                        if enough(event):
                            break
                finally:
                    writer.transport.abort()
        return events
