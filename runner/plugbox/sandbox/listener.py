"""Sockets that the guest holds open inside a sandbox, served by the worker."""

from collections.abc import Awaitable, Callable

from plugbox.errors import SandboxError
from plugbox.sandbox.channel import Channel
from plugbox.sandbox.connection import Connection
from plugbox.sandbox.guest import wire
from plugbox.tasks import Tasks


class Datagram(bytes):
    """A datagram's content, with what `Sandbox.peer` needs to find its sender."""

    #: That of its listener.
    number: int
    sender: bytes


ConnectionHandler = Callable[[Channel], Awaitable[None]]
DatagramHandler = Callable[[Datagram], Awaitable[bytes | None]]
_MAX_DATAGRAMS = 64


class Listener:
    """A bound socket. Closing it stops new connections; those under way go on."""

    #: The port that was bound, or 0 for a unix socket.
    port = 0

    def __init__(self, connection: Connection, tasks: Tasks) -> None:
        self._connection, self._tasks = connection, tasks
        self.number = connection.reserve()
        connection.endpoints[self.number] = self

    def close(self) -> None:
        if self._connection.endpoints.pop(self.number, None):
            self._connection.stream.write(wire.frame(wire.CLOSE, self.number))

    def receive(self, kind: int, payload: bytes) -> None:
        raise ValueError(f"a frame of kind {kind} on a listener")

    def lose(self) -> None:
        """Nothing waits on a listener."""


class StreamListener(Listener):
    """Runs a handler for each connection."""

    def __init__(self, connection: Connection, tasks: Tasks, handler: ConnectionHandler) -> None:
        super().__init__(connection, tasks)
        self._handler = handler

    def receive(self, kind: int, payload: bytes) -> None:
        if kind != wire.ACCEPTED:
            super().receive(kind, payload)
        self._tasks.start(self._serve(self._connection.accept(wire.NUMBER.unpack(payload)[0])))

    async def _serve(self, channel: Channel) -> None:
        try:
            await self._handler(channel)
            await channel.drain()
        except (ConnectionError, SandboxError):
            pass  # The program hung up, or its sandbox ended.
        finally:
            channel.close()


class DatagramListener(Listener):
    """Answers each datagram. It drops those that come while too many are unanswered."""

    def __init__(self, connection: Connection, tasks: Tasks, handler: DatagramHandler) -> None:
        super().__init__(connection, tasks)
        self._handler = handler
        self._waiting = 0

    def receive(self, kind: int, payload: bytes) -> None:
        if kind != wire.DATAGRAM or len(payload) < wire.ADDRESS.size:
            super().receive(kind, payload)
        if self._waiting < _MAX_DATAGRAMS:
            self._waiting += 1
            datagram = Datagram(payload[wire.ADDRESS.size :])
            datagram.number, datagram.sender = self.number, payload[: wire.ADDRESS.size]
            self._tasks.start(self._answer(datagram))

    async def _answer(self, datagram: Datagram) -> None:
        try:
            if reply := await self._handler(datagram):
                self._connection.stream.write(wire.frame(wire.DATAGRAM, self.number, datagram.sender + reply))
                await self._connection.stream.drain()
        except SandboxError:
            pass  # The sandbox has ended.
        finally:
            self._waiting -= 1
