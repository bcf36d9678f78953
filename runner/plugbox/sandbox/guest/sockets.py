"""Listens inside the sandbox on the worker's behalf."""

from __future__ import annotations

import _socket  # `socket` imports `enum` and more, which would add a third to the guest's start.
import os

from plugbox.sandbox.guest.channels import Forwarder, Receiver
from plugbox.sandbox.guest.loop import EventLoop
from plugbox.sandbox.guest.peers import Peers
from plugbox.sandbox.guest.wire import ACCEPTED, ADDRESS, CLOSE, DATAGRAM, FIRST_ACCEPTED, MAX_ACCEPTED, NUMBER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def _half_close(fd: int) -> None:
    sock = _socket.socket(fileno=fd)
    try:
        sock.shutdown(_socket.SHUT_WR)
    except OSError:
        return  # The peer has gone already.
    finally:
        sock.detach()


def _bind(address: str | tuple[str, int], kind: int) -> _socket.socket:
    if isinstance(address, str):
        os.makedirs(os.path.dirname(address), exist_ok=True)
        if os.path.lexists(address):
            os.unlink(address)
        family = _socket.AF_UNIX
    else:
        family = _socket.AF_INET6 if ":" in address[0] else _socket.AF_INET
    sock = _socket.socket(family, kind)
    sock.setblocking(False)
    if kind == _socket.SOCK_STREAM and family != _socket.AF_UNIX:
        sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        sock.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)  # Accepted sockets inherit it.
    # A host given as text would import the IDNA codec.
    sock.bind(address if isinstance(address, str) else (address[0].encode(), address[1]))
    return sock


class Sockets:
    """All listeners. With too many connections open they stop accepting, and new ones wait in the backlog."""

    def __init__(self, loop: EventLoop, endpoints: dict[int, Receiver], label: Callable[[int], str | None]) -> None:
        self.loop, self._endpoints, self.label = loop, endpoints, label
        self.listeners: set[Acceptor] = set()
        self.peers = Peers()
        self._next = FIRST_ACCEPTED
        self._open = 0
        self._admitted: list[tuple[int, int]] = []

    def listen(self, number: int, address: str | tuple[str, int], datagrams: bool, only: list[str]) -> int:
        """With `only`, a connection is closed unless its process has one of those labels."""
        sock = _bind(address, _socket.SOCK_DGRAM if datagrams else _socket.SOCK_STREAM)
        self._endpoints[number] = (
            DatagramSocket(self.loop, number, sock) if datagrams else Acceptor(self, number, sock, only)
        )
        self.count(0)
        return 0 if isinstance(address, str) else int(sock.getsockname()[1])

    def peer(self, number: int, sender: bytes | None) -> int:
        """The process at the other end of a connection, or that sent a listener a datagram from `sender`; or 0."""
        channel = self._endpoints.get(number)
        if sender and isinstance(channel, DatagramSocket):
            host, port = ADDRESS.unpack(sender)
            return self.peers.pid(channel.fd, (_socket.inet_ntoa(host), port))
        fd = max(channel.source, channel.sink) if isinstance(channel, Forwarder) else -1
        return self.peers.pid(fd) if fd >= 0 else 0

    def adopt(self, listener: int, fd: int) -> None:
        if self._open >= MAX_ACCEPTED:
            self._admitted.append((listener, fd))
            return
        self._next += 1
        self._endpoints[self._next] = Forwarder(self.loop, self._next, fd, os.dup(fd), _half_close)
        self.loop.send(ACCEPTED, listener, NUMBER.pack(self._next))
        self.count(+1)

    def count(self, change: int) -> None:
        self._open += change
        if not change or MAX_ACCEPTED in (self._open, self._open - change):
            for listener in self.listeners:
                # Some never pause: the pid of a peer that waited could have passed to another process.
                listener.watch(self._open < MAX_ACCEPTED or bool(listener.only))
        if change < 0 and self._admitted:
            self.adopt(*self._admitted.pop(0))


class Acceptor(Receiver):
    """A listening socket, whose connections become channels."""

    def __init__(self, sockets: Sockets, number: int, sock: _socket.socket, only: list[str]) -> None:
        self._sockets, self._number, self._sock, self.only = sockets, number, sock, only
        sock.listen(1024)
        sockets.listeners.add(self)

    def watch(self, accepting: bool) -> None:
        if accepting:
            self._sockets.loop.watch(self._sock.fileno(), self._accept)
        else:
            self._sockets.loop.unwatch(self._sock.fileno())

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == CLOSE:
            self._sockets.listeners.remove(self)
            self.watch(False)
            self._sock.close()

    def _accept(self) -> None:
        try:
            fd, _ = self._sock._accept()  # type: ignore[attr-defined]
        except (BlockingIOError, ConnectionError):
            return
        if self.only and self._sockets.label(self._sockets.peers.pid(fd)) not in self.only:
            os.close(fd)
        else:
            self._sockets.adopt(self._number, fd)


class DatagramSocket(Receiver):
    """A UDP socket on IPv4. A datagram that cannot be passed on is dropped, as on any network."""

    def __init__(self, loop: EventLoop, number: int, sock: _socket.socket) -> None:
        self._loop, self._number, self._sock = loop, number, sock
        self.fd = sock.fileno()
        loop.watch(self.fd, self._read)

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == CLOSE:
            self._loop.unwatch(self.fd)
            self._sock.close()
            return
        host, port = ADDRESS.unpack_from(payload)
        try:
            self._sock.sendto(payload[ADDRESS.size :], (_socket.inet_ntoa(host).encode(), port))
        except OSError:
            return

    def _read(self) -> None:
        try:
            data, (host, port) = self._sock.recvfrom(4096)
        except OSError:
            return
        self._loop.send(DATAGRAM, self._number, ADDRESS.pack(_socket.inet_aton(host), port) + data)
