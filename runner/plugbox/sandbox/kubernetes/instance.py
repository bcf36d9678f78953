"""One pod, and the stream to its guest."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import aiohttp
import msgspec

from plugbox.errors import SandboxError
from plugbox.sandbox import bundle
from plugbox.sandbox.backend import Instance
from plugbox.sandbox.guest.wire import WINDOW
from plugbox.sandbox.kubernetes.cluster import Cluster, Socket
from plugbox.sandbox.kubernetes.objects import DOOR
from plugbox.sandbox.kubernetes.watch import WatchedPod
from plugbox.tasks import Tasks, within

T = TypeVar("T")
_STDIN, _STDOUT = b"\0", b"\1"
_ANSWER_SECONDS = 60
#: A kubelet looks at its containers once a second.
_STATUS_SECONDS = 8


class Pod(Instance):
    """One running pod, and the exec stream to its guest."""

    def __init__(
        self, cluster: Cluster, followed: WatchedPod, socket: Socket, remove: Callable[[WatchedPod], Awaitable[None]]
    ) -> None:
        self.name = followed.name
        self._cluster, self._followed, self._socket, self._remove = cluster, followed, socket, remove
        self._unsent = bytearray()
        self._has_unsent, self._has_room = asyncio.Event(), asyncio.Event()
        self._complaint = b""
        self._tasks = Tasks()
        self._sending = self._tasks.start(self._send())
        # The stream from a node that has failed would otherwise stay open.
        followed.on_ending = lambda: self._tasks.start(self._hang_up())

    async def ask(self, call: str, shape: type[T]) -> T:
        """Call a function of `inside.py`, before the guest starts. It answers with one line."""
        self.write(bundle.counted(f"{call}\nproceed()".encode()))
        line = b""
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                while not line.endswith(b"\n") and len(line) < WINDOW:
                    if not (data := await self.read()):
                        raise SandboxError(f"The sandbox did not start: {await self.explain()}.")
                    line += data
            return msgspec.json.decode(line, type=shape)
        except (TimeoutError, msgspec.DecodeError):
            raise SandboxError(f"The sandbox did not start: pod {self.name} gave no usable answer.") from None

    async def read(self) -> bytes:
        while (message := await self._socket.receive()).type is aiohttp.WSMsgType.BINARY:
            data: bytes = message.data
            if data[:1] != _STDOUT:
                self._complaint = (self._complaint + data[1:])[-500:]
            elif len(data) > 1:
                return data[1:]
        return b""

    def write(self, data: bytes) -> None:
        if not self._sending.done():
            self._unsent += data
            self._has_unsent.set()

    async def drain(self) -> None:
        while len(self._unsent) > WINDOW:
            self._has_room.clear()
            await self._has_room.wait()

    async def explain(self) -> str:
        await self._followed.until(lambda _: False, _STATUS_SECONDS)
        said = " ".join(self._complaint.decode(errors="replace").split())
        if not said and not self._followed.pod["metadata"].get("deletionTimestamp"):
            # An exec that ends tells its outcome. This one was cut, and the guest ended only because of that.
            ending = self._followed.ending
            if not ending or "status 0" in ending:
                return "its stream through the Kubernetes API server broke"
        return self._followed.ending or f"its stream ended ({said})"

    async def stop(self) -> None:
        self._followed.on_ending = lambda: None
        await self._hang_up()
        await self._tasks.aclose()
        await self._remove(self._followed)

    async def memory_kills(self) -> int:
        with suppress(SandboxError):
            events = await self._cluster.output(self.name, DOOR, ["cat", "/proc/1/fd/9"])
            if found := re.search(rb"^oom_kill (\d+)", events, re.MULTILINE):
                return int(found[1])
        return 0

    async def _hang_up(self) -> None:
        """The guest ends with its stream."""
        self._sending.cancel()
        await within(1, self._socket.close())

    async def _send(self) -> None:
        try:
            with suppress(aiohttp.ClientError, OSError):
                while await self._has_unsent.wait():
                    message = _STDIN + self._unsent[:WINDOW]
                    del self._unsent[:WINDOW]
                    if not self._unsent:
                        self._has_unsent.clear()
                    await self._socket.send_bytes(message)
                    self._has_room.set()
        finally:
            self._unsent.clear()
            self._has_room.set()
