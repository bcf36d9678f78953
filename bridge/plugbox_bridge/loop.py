"""The little that the bridge needs of an event loop, and a loop that offers only that.

Importing asyncio would add half to the command's start-up time, and a quarter to its memory.
"""

import select
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Protocol

Callback = Callable[[], object]


class Timer(Protocol):
    """A callback that is due later."""

    def cancel(self) -> None: ...


class Loop(Protocol):
    """A subset of asyncio's event loop."""

    def add_reader(self, fd: int, callback: Callback, /) -> object: ...
    def add_writer(self, fd: int, callback: Callback, /) -> object: ...
    def remove_reader(self, fd: int, /) -> object: ...
    def remove_writer(self, fd: int, /) -> object: ...
    def call_soon(self, callback: Callback, /) -> object: ...
    def call_later(self, delay: float, callback: Callback, /) -> Timer: ...


class Alarm:
    """One timer, which can be set again or cleared at any time."""

    __slots__ = ("_loop", "_timer")

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._timer: Timer | None = None

    def set(self, delay: float, callback: Callback) -> None:
        self.clear()
        self._timer = self._loop.call_later(delay, callback)

    def clear(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


class _PollTimer:
    """A timer of `PollLoop`."""

    __slots__ = ("_deadlines", "callback")

    def __init__(self, deadlines: dict["_PollTimer", float], callback: Callback) -> None:
        self._deadlines, self.callback = deadlines, callback

    def cancel(self) -> None:
        self._deadlines.pop(self, None)


class PollLoop:
    """A `Loop` on poll(2), which unlike epoll takes regular files, and changes its watch list without a system call."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._hangups: dict[int, Callback] = {}
        self._soon: deque[Callback] = deque()
        self._deadlines: dict[_PollTimer, float] = {}
        self._stopped = False

    def add_reader(self, fd: int, callback: Callback, /) -> None:
        self._readers[fd] = callback
        self._watch(fd)

    def add_writer(self, fd: int, callback: Callback, /) -> None:
        self._writers[fd] = callback
        self._watch(fd)

    def remove_reader(self, fd: int, /) -> None:
        if self._readers.pop(fd, None):
            self._watch(fd)

    def remove_writer(self, fd: int, /) -> None:
        if self._writers.pop(fd, None):
            self._watch(fd)

    def on_hangup(self, fd: int, callback: Callback) -> None:
        """Call back once when the other end of `fd` is closed."""
        self._hangups[fd] = callback
        self._watch(fd)

    def call_soon(self, callback: Callback, /) -> None:
        self._soon.append(callback)

    def call_later(self, delay: float, callback: Callback, /) -> Timer:
        timer = _PollTimer(self._deadlines, callback)
        self._deadlines[timer] = monotonic() + delay
        return timer

    def stop(self) -> None:
        self._stopped = True

    def run(self) -> None:
        soon, deadlines, readers, writers = self._soon, self._deadlines, self._readers, self._writers
        while True:
            while soon:
                soon.popleft()()
            if self._stopped:
                return
            first = min(deadlines.values()) if deadlines else None
            for fd, events in self._poll.poll(None if first is None else max(0, first - monotonic()) * 1000):
                if events & ~select.POLLOUT and fd in readers:
                    readers[fd]()
                if events & ~select.POLLIN and fd in writers:
                    writers[fd]()
                if fd in self._hangups and events & ~(select.POLLIN | select.POLLOUT):
                    soon.append(self._hangups.pop(fd))
                    self._watch(fd)
            if first is not None and first <= (now := monotonic()):
                for timer in [timer for timer, deadline in deadlines.items() if deadline <= now]:
                    if deadlines.pop(timer, None) is not None:
                        timer.callback()

    def _watch(self, fd: int) -> None:
        events = (fd in self._readers and select.POLLIN) | (fd in self._writers and select.POLLOUT)
        if events or fd in self._hangups:
            self._poll.register(fd, events)
        else:
            self._poll.unregister(fd)
