"""The guest's event loop, and its end of the stream."""

from __future__ import annotations

import select

from plugbox.sandbox.guest.system import write_all
from plugbox.sandbox.guest.wire import frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class EventLoop:
    """Calls a handler when its descriptor is ready. Each has one event, so a socket that needs both is duplicated."""

    def __init__(self) -> None:
        self._poller = select.epoll()
        self._handlers: dict[int, Callable[[], object]] = {}

    def watch(self, fd: int, handler: Callable[[], object], events: int = select.POLLIN) -> None:
        if fd not in self._handlers:
            self._poller.register(fd, events)
            self._handlers[fd] = handler

    def unwatch(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poller.unregister(fd)

    def send(self, kind: int, number: int, payload: bytes = b"") -> None:
        """This may block, briefly: the worker always reads, since credit bounds what it has to hold."""
        write_all(1, frame(kind, number, payload))

    def run(self) -> None:
        while True:
            for fd, _ in self._poller.poll():
                # An earlier handler may have closed this descriptor, or reused it: handlers expect EAGAIN.
                if handler := self._handlers.get(fd):
                    handler()
