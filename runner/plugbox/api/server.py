"""Serves an application until a signal comes, and then drains it."""

import asyncio
import logging
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from plugbox.api.http.protocol import Protocol
from plugbox.api.service import Service
from plugbox.errors import PlugboxError
from plugbox.log import log
from plugbox.settings import Settings

#: After the last turn, a gateway that polls every second or two needs this long to see it end and ask for its files.
_LINGER_SECONDS = 3
_LAST_ANSWERS_SECONDS = 5


def listen(settings: Settings) -> socket.socket:
    host, port = settings.worker.host, settings.worker.port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        raise PlugboxError(f"Cannot listen on {host}, port {port}: {error}.") from None


async def serve(app: ASGIApp, service: Service, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """SIGTERM or SIGINT refuses new turns and waits for the running ones. A second signal ends the wait."""
    # The event loop waits this long for a busy thread after each of its system calls. The default is 5 ms.
    sys.setswitchinterval(0.0001)
    logging.getLogger().addHandler(_ToLog(logging.WARNING))
    config = uvicorn.Config(
        app,
        http=Protocol,
        ssl_context_factory=(lambda *_: tls.server) if (tls := service.tls) else None,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        # Longer than proxies and clients keep a connection, so that none sends a request into a closing one.
        timeout_keep_alive=120,
        timeout_graceful_shutdown=_LAST_ANSWERS_SECONDS,
    )
    await _DrainingServer(config, service, on_ready).serve([listener])


class _DrainingServer(uvicorn.Server):
    """Drains the worker before it stops listening."""

    def __init__(self, config: uvicorn.Config, service: Service, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._service, self._on_ready = service, on_ready
        self._stopping = asyncio.Event()
        self._deadline: asyncio.Timeout | None = None

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, self._signalled)
        yield

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, and stops listening before a turn's last events can be read."""
        self._on_ready()
        await self._stopping.wait()
        turns = self._service.worker.turns
        log.info("draining", turns=(running := turns.running))
        with suppress(TimeoutError):
            async with asyncio.timeout(self._service.drain_seconds) as self._deadline:
                await turns.drain()
        self._deadline = None
        await turns.aclose()
        self._service.mcp.stop_listening()
        if running:
            await asyncio.sleep(_LINGER_SECONDS)

    def _signalled(self) -> None:
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)
        self._stopping.set()


class _ToLog(logging.Handler):
    """Puts what libraries log among the worker's own lines."""

    def emit(self, record: logging.LogRecord) -> None:
        # This follows each answer that `Middleware` breaks off, and it has logged the cause.
        if "without completing response" not in (message := record.getMessage()):
            error = record.exc_info[1] if record.exc_info else None
            log.warning("library_message", logger=record.name, message=message, exc_info=error)
