"""Keeps one server running: starts it, restarts it within bounds, and says how it is."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from plugbox.errors import PlugboxError
from plugbox.log import Log
from plugbox.relay.link import Link
from plugbox.relay.peer import Peer
from plugbox.relay.relay import Relay
from plugbox.relay.wire import Malformed
from plugbox.servers.logs import ServerLog
from plugbox.servers.status import State
from plugbox.tasks import Tasks, uninterrupted

Opener = Callable[[], Awaitable[Link]]

#: The pause before each restart in a row. A server that has used them all has failed.
BACKOFF_SECONDS = (0.0, 0.25, 0.5, 1.0, 2.0)
#: A server that has run this long has all its restarts again.
STABLE_SECONDS = 60.0


class Supervisor:
    def __init__(
        self, relay: Relay, output: ServerLog, start_seconds: float, log: Log, on_change: Callable[[], None]
    ) -> None:
        self.relay, self.output = relay, output
        self.state: State = "starting"
        self.error: str | None = None
        self._start_seconds = start_seconds
        self._log = log
        self._on_change = on_change
        self._tasks = Tasks()
        self._ready_at: float | None = None

    def start(self, opener: Opener, sandbox_ended: Callable[[], object]) -> None:
        """Run the server. Once `sandbox_ended` holds it is not restarted."""
        self._set("starting")
        self._tasks.start(self._supervise(opener, sandbox_ended))

    async def stop(self, cause: str) -> None:
        """End the server. Requests that arrive meanwhile are held for the next start."""
        self._set("starting")
        await self._tasks.aclose()
        self.relay.lose(cause)

    def fail(self, cause: str) -> None:
        self._set("failed", cause)

    async def _supervise(self, opener: Opener, sandbox_ended: Callable[[], object]) -> None:
        """A server that never became ready is not restarted: it would fail again, and the report would be late."""
        restarts = 0
        while True:
            cause = await self._run(opener)
            if cause is None:
                self._log.info("server_handshake_renewed")
                continue
            if self._ready_at is not None and time.monotonic() - self._ready_at > STABLE_SECONDS:
                restarts = 0
            if restarts == len(BACKOFF_SECONDS) or (self._ready_at is None and not restarts) or sandbox_ended():
                self._log.info("server_failed", error=cause)
                self.fail(f"after {restarts} restarts, {cause}" if restarts else cause)
                return
            self._log.warning("server_restarting", error=cause)
            await asyncio.sleep(BACKOFF_SECONDS[restarts])
            restarts += 1

    async def _run(self, opener: Opener) -> str | None:
        """One run of the server. This returns why it ended, or None if a client needs a new handshake."""
        self._ready_at, self.output.tail = None, ""
        link: Link | None = None
        cause: str | None
        try:
            async with asyncio.timeout(self._start_seconds) as deadline:
                link = await opener()
                await self.output.write(b"")  # Even a silent server has a log, which shows that it was started.
                if await self._converse(link, deadline):
                    return None
                deadline.reschedule(None)
                cause = await link.explain()
        except TimeoutError:
            cause = f"it was not ready within {self._start_seconds:g} s (server_start_seconds)"
        except PlugboxError as error:
            cause = error.message
        except Malformed as error:
            cause = f"its handshake cannot be read: {error}"
        except Exception as error:
            self._log.error("relay_failed", exc_info=error)
            cause = f"the relay failed with {type(error).__name__}"
        finally:
            if link:
                await uninterrupted(self._close(link))
        cause = self.output.clean(cause[:100_000])[:1000].rstrip(".") + "."
        tail = self.output.tail.strip()
        await self.output.write(f"[plugbox] Stopped: {cause}\n".encode())
        await self.output.flush()
        if tail:
            cause += f" Its last output:\n{tail}"
        self.relay.lose(cause)
        return cause

    async def _close(self, link: Link) -> None:
        await link.aclose()
        await self.output.flush()

    async def _converse(self, link: Link, deadline: asyncio.Timeout) -> bool:
        """Serve until the link ends, or a new handshake is due. This returns whether it is the latter."""
        peer = Peer(link, self.relay.message_bytes, self.output.write)

        async def serve() -> None:
            server = await self.relay.open(peer)
            if deadline.expired():
                return
            deadline.reschedule(None)
            self._ready_at = time.monotonic()
            self._log.info("server_ready", revision=server.greeting.revision)
            self._set("ready")
            await self.relay.serve(server)

        tasks = reading, serving = asyncio.create_task(peer.run(self.relay.room)), asyncio.create_task(serve())
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            reading.cancel()
            serving.cancel()
            await asyncio.wait(tasks)
            self._set("starting")
        for task in done:
            task.result()
        return reading not in done

    def _set(self, state: State, error: str | None = None) -> None:
        if (state, error) != (self.state, self.error):
            self.state, self.error = state, error
            self.relay.refuse(error)
            self._on_change()
