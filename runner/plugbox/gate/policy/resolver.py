"""Looks names up for one session, on threads of its own."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from ipaddress import ip_address

from plugbox.gate.policy.hosts import LOOPBACK, Address, is_localhost, literal, unmapped

#: Returns a name's addresses, or raises `OSError`. It may block.
Lookup = Callable[[str], Sequence[str]]

_THREADS = 8
_KEPT_SECONDS = 30
_KEPT_NAMES = 256


def system_lookup(name: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)]


class Resolver:
    """Looks up and caches names. A lookup cannot be cancelled, so slow ones would starve a shared pool."""

    def __init__(self, lookup: Lookup | None = None) -> None:
        self._lookup = system_lookup if lookup is None else lookup
        self._threads = asyncio.Semaphore(_THREADS)
        self._answers: dict[str, tuple[float, asyncio.Future[list[Address]]]] = {}

    async def resolve(self, host: str) -> list[Address]:
        """The addresses of a canonical host; none if it does not resolve."""
        if (address := literal(host)) is not None:
            return [address]
        if is_localhost(host):
            return list(LOOPBACK)
        answer = self._known(host)
        if answer is None:
            await self._threads.acquire()
            if answer := self._known(host):  # Another caller asked meanwhile.
                self._threads.release()
            else:
                answer = self._start(host)
        return await asyncio.shield(answer)

    def _known(self, name: str) -> asyncio.Future[list[Address]] | None:
        until, answer = self._answers.get(name, (0, None))
        if answer and (not answer.done() or (answer.result() and time.monotonic() < until)):
            return answer
        return None

    def _start(self, name: str) -> asyncio.Future[list[Address]]:
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[list[Address]] = loop.create_future()
        answer.add_done_callback(lambda _: self._threads.release())
        self._answers[name] = (time.monotonic() + _KEPT_SECONDS, answer)
        if len(self._answers) > _KEPT_NAMES:
            del self._answers[next(iter(self._answers))]

        def look_up() -> None:
            found: list[Address] = []
            with suppress(OSError):
                found = [unmapped(ip_address(text)) for text in self._lookup(name)]
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(answer.set_result, list(dict.fromkeys(found)))

        threading.Thread(target=look_up, name="plugbox-lookup", daemon=True).start()
        return answer
