"""Finds the process at the other end of a connection or a datagram that the guest has taken."""

from __future__ import annotations

import _socket
import os
import struct

from plugbox.sandbox.guest.system import PROC, pids

_CREDENTIALS = struct.Struct("3i")
# From linux/inet_diag.h, each after its netlink header: a request for one socket, and its state and inode.
_REQUEST, _ANSWER = struct.Struct("=IHH8xBB2xI4s16s16s4xq"), struct.Struct("=4xH11xB66xI")
_NETLINK_SOCK_DIAG, _BY_FAMILY, _ANY_STATE, _NO_COOKIE, _LISTENING = 4, 20, 0xFFFFFFFF, -1, 10


class Peers:
    """A unix socket names its peer. Otherwise the kernel names only the other socket, whose holder is searched for."""

    def __init__(self) -> None:
        self._last = 0

    def pid(self, fd: int, sender: tuple[str, int] | None = None) -> int:
        """`sender` is a datagram's. The result is 0 if the peer has gone, or has hidden its descriptors."""
        sock = _socket.socket(fileno=fd)
        try:
            if sock.family == _socket.AF_UNIX:
                credentials = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, _CREDENTIALS.size)
                return int(_CREDENTIALS.unpack(credentials)[0])
            link = f"socket:[{_other_end(sock, sender)}]"
        except OSError:
            return 0
        finally:
            sock.detach()
        if not _holds(self._last, link):  # Connections come in bursts, and mostly from new processes.
            self._last = next((pid for pid in reversed(pids()) if _holds(pid, link)), 0)
        return self._last


def _other_end(sock: _socket.socket, sender: tuple[str, int] | None) -> int:
    """The inode of the socket that gets what `sock` answers."""
    # Linux takes the two ends in one order for UDP, and in the other for TCP.
    ends = (sock.getsockname(), sender) if sender else (sock.getpeername(), sock.getsockname())
    ports, hosts = struct.pack("!2H", ends[0][1], ends[1][1]), (_socket.inet_pton(sock.family, it[0]) for it in ends)
    kernel = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, _NETLINK_SOCK_DIAG)
    try:
        kind = sock.family, _socket.IPPROTO_UDP if sender else _socket.IPPROTO_TCP, _ANY_STATE
        kernel.send(_REQUEST.pack(_REQUEST.size, _BY_FAMILY, 1, *kind, ports, *hosts, _NO_COOKIE))
        message, state, inode = _ANSWER.unpack_from(kernel.recv(4096, _socket.MSG_DONTWAIT).ljust(_ANSWER.size))
    finally:
        kernel.close()
    if message != _BY_FAMILY or state == _LISTENING or not inode:
        raise ConnectionResetError
    return int(inode)


def _holds(pid: int, link: str) -> bool:
    try:
        folder = os.open(f"{PROC}/{pid}/fd", os.O_RDONLY)
    except OSError:
        return False
    try:
        return any(_target(folder, name) == link for name in reversed(os.listdir(folder)))
    except OSError:
        return False
    finally:
        os.close(folder)


def _target(folder: int, name: str) -> str:
    try:
        return os.readlink(name, dir_fd=folder)
    except FileNotFoundError:
        return ""  # It has just been closed.
