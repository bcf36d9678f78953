"""Carries a pipe or a socket of the sandbox over a channel, with flow control both ways."""

from __future__ import annotations

import fcntl
import os
import select

from plugbox.sandbox.guest.loop import EventLoop
from plugbox.sandbox.guest.wire import CHUNK, CLOSE, CREDIT, DATA, END, NUMBER, WINDOW

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_SMALL_PIPE = 8 << 10
_SET_PIPE_SIZE, _GET_PIPE_SIZE = 1031, 1032  # Python 3.9 does not name them.


def resize_pipe(pipe: int, size: int) -> None:
    try:
        fcntl.fcntl(pipe, _SET_PIPE_SIZE, size)
    except OSError:
        return  # The user's allowance of pipe buffers is used up.


def small_pipe() -> tuple[int, int]:
    """All sandboxes of one uid share an allowance of pipe buffers, which 256 would use up at the usual size."""
    ends = os.pipe()
    resize_pipe(ends[0], _SMALL_PIPE)
    return ends


def _widen(pipe: int, waiting: int) -> None:
    """Enlarge a pipe if `waiting` bytes would fill half of it."""
    try:
        if waiting >= (size := fcntl.fcntl(pipe, _GET_PIPE_SIZE)) // 2 and size < CHUNK:
            resize_pipe(pipe, 4 * size)
    except OSError:
        return  # It is a socket or a terminal.


class Receiver:
    """Whatever a channel's number stands for in the guest."""

    def receive(self, kind: int, payload: bytes) -> None:
        raise NotImplementedError


class Forwarder(Receiver):
    """Sends what `source` yields, and writes what arrives to `sink`. It owns both; -1 stands for none."""

    def __init__(
        self, loop: EventLoop, number: int, source: int, sink: int, half_close: Callable[[int], None] | None = None
    ) -> None:
        self._loop, self._number, self.source, self.sink = loop, number, source, sink
        self._half_close = half_close
        self._credit = WINDOW
        self._consumed = 0
        self._pending = bytearray()
        self._ending = False
        for fd in {source, sink} - {-1}:
            os.set_blocking(fd, False)
        loop.watch(source, self._read)

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == CREDIT:
            self._credit += NUMBER.unpack(payload)[0]
            if self.source >= 0:
                self._loop.watch(self.source, self._read)
            return
        if kind == CLOSE:
            self._close_source()
        if self.sink >= 0:
            self._pending += payload
            self._ending = kind != DATA
            self._write()

    def _read(self) -> None:
        try:
            data = os.read(self.source, min(CHUNK, self._credit))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._close_source()
            self._loop.send(END, self._number)
            return
        if len(data) >= _SMALL_PIPE:
            _widen(self.source, len(data))
        self._credit -= len(data)
        if not self._credit:
            self._loop.unwatch(self.source)
        self._loop.send(DATA, self._number, data)

    def _write(self) -> None:
        if len(self._pending) >= _SMALL_PIPE:
            _widen(self.sink, len(self._pending))
        try:
            written = os.write(self.sink, self._pending) if self._pending else 0
        except BlockingIOError:
            written = 0
        except OSError:
            self._close_sink()
            self._loop.send(CLOSE, self._number)
            return
        del self._pending[:written]
        self._consumed += written
        if self._consumed >= WINDOW // 4:
            self._loop.send(CREDIT, self._number, NUMBER.pack(self._consumed))
            self._consumed = 0
        if self._pending:
            self._loop.watch(self.sink, self._write, select.POLLOUT)
        elif self._ending:
            if self._half_close:
                self._half_close(self.sink)
            self._close_sink()
        else:
            self._loop.unwatch(self.sink)

    def _close_source(self) -> None:
        self.source = self._release(self.source)

    def _close_sink(self) -> None:
        self._pending.clear()
        self.sink = self._release(self.sink)

    def _release(self, fd: int) -> int:
        if fd >= 0:
            self._loop.unwatch(fd)
            os.close(fd)
        return -1
