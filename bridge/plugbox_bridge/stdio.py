"""Joins a link to this process's stdin and stdout."""

import os
import signal
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from plugbox_bridge.lines import LineSplitter
from plugbox_bridge.link import Link
from plugbox_bridge.loop import Alarm, PollLoop
from plugbox_bridge.remote import Remote
from plugbox_bridge.transports import transport_for

if TYPE_CHECKING:
    from plugbox_bridge.background import AsyncThread

_STDIN, _STDOUT = 0, 1
_READ_BYTES = 1 << 16
_MAX_UNWRITTEN_BYTES = 1 << 20
_MAX_PIECES = 512  # half of IOV_MAX
#: Once stdin has closed, how long to wait for the next answer, and then for the reader to take the next bytes.
_GRACE_S = 2.0


class Stdio:
    """Forwards lines between stdio and a link, with back-pressure both ways."""

    def __init__(self, remote: Remote) -> None:
        self._loop = PollLoop()
        self._link = Link(self._loop, remote, transport_for, self._deliver, self._on_progress, self._spawn)
        self._background: AsyncThread | None = None
        self._lines = LineSplitter(remote.max_message_bytes)
        self._unwritten: deque[bytes | memoryview] = deque()
        self._unwritten_bytes = 0
        self._exit_alarm = Alarm(self._loop)
        self._unfinished: int | None = None
        self._reading = self._hung_up = self._input_over = self._closing = self._closed = self._widened = False

    def run(self) -> bool:
        """Forward until stdin or stdout closes, or a signal asks for the end. False if output was left unread."""
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, lambda *_: None)
        self._loop.add_reader(signals, partial(self._on_signal, signals))
        self._loop.on_hangup(_STDIN, self._on_hangup)
        self._loop.on_hangup(_STDOUT, self._close)
        self._on_progress()
        was_blocking = os.get_blocking(_STDOUT)
        os.set_blocking(_STDOUT, False)
        try:
            self._loop.run()
        finally:
            os.set_blocking(_STDOUT, was_blocking)  # a terminal is shared with the shell
            if self._background:
                self._background.close()
        return not self._unwritten

    def _spawn(self, work: Callable[[], Awaitable[object]], then: Callable[[object], None]) -> None:
        from plugbox_bridge.background import AsyncThread

        self._background = self._background or AsyncThread(self._loop)
        self._background.spawn(work, then)

    def _on_signal(self, signals: int) -> None:
        os.read(signals, 64)
        self._close()

    def _read(self) -> None:
        try:
            data = os.read(_STDIN, _READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        for line in self._lines.feed(data) if data else self._lines.finish():
            self._link.send(line)
        self._input_over = not data
        self._on_progress()

    def _on_progress(self) -> None:
        reading = not (self._input_over or self._closing or self._link.congested)
        if reading != self._reading:
            self._reading = reading
            if reading:
                self._loop.add_reader(_STDIN, self._read)
            else:
                self._loop.remove_reader(_STDIN)
        if self._closing or not (self._input_over or self._hung_up):
            return
        if reading:
            self._unfinished = None
            self._exit_alarm.clear()
        elif self._link.unfinished != self._unfinished:
            self._unfinished = self._link.unfinished
            self._exit_alarm.set(0 if self._input_over and not self._unfinished else _GRACE_S, self._close)

    def _on_hangup(self) -> None:
        """Stdin is closed, though its end may lie behind messages for which there is no room."""
        self._hung_up = True
        self._on_progress()

    def _deliver(self, message: bytes) -> None:
        is_first = not self._unwritten
        self._unwritten += (message, b"\n")
        self._unwritten_bytes += len(message) + 1
        if self._unwritten_bytes > _MAX_UNWRITTEN_BYTES:
            self._link.pause()
            self._widen_pipe()
        # A lone call's answer goes before the tidying up. With more in flight, their answers share a write.
        if is_first and self._link.unfinished == 1 and not self._link.client.paused:
            self._write()
        elif is_first:
            self._loop.call_soon(self._write)

    def _widen_pipe(self) -> None:
        """A wider pipe takes a large message in fewer turns. Its pages count against a quota, so only on need."""
        if not self._widened:
            import fcntl

            self._widened = True
            with suppress(OSError, AttributeError):  # not a pipe, or not Linux
                fcntl.fcntl(_STDOUT, fcntl.F_SETPIPE_SZ, 1 << 20)

    def _write(self) -> None:
        pieces = self._unwritten
        try:
            written = os.writev(_STDOUT, list(islice(pieces, _MAX_PIECES)))
        except BlockingIOError:
            written = 0
        except OSError:
            written = self._unwritten_bytes
            self._loop.call_soon(self._close)
        self._unwritten_bytes -= written
        if self._unwritten_bytes:
            if written and self._unfinished:  # it is the reader that is slow, not the server
                self._unfinished = None
                self._on_progress()
            while written >= len(pieces[0]):
                written -= len(pieces.popleft())
            pieces[0] = memoryview(pieces[0])[written:]
            self._loop.add_writer(_STDOUT, self._write)
        else:
            pieces.clear()
            self._loop.remove_writer(_STDOUT)
        if self._unwritten_bytes <= _MAX_UNWRITTEN_BYTES // 2:
            self._link.resume()
        if self._closed:
            self._stop_when_written()

    def _close(self) -> None:
        if not self._closing:
            self._closing = True
            self._on_progress()
            self._link.close(self._stop_when_written)

    def _stop_when_written(self) -> None:
        self._closed = True
        self._exit_alarm.set(_GRACE_S if self._unwritten else 0, self._loop.stop)
