"""Keeps one server running: starts it, restarts it within bounds, and says how it is."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from plugbox.errors import LoginRequired, PlugboxError
from plugbox.log import Log
from plugbox.relay.link import Link
from plugbox.relay.peer import Peer
from plugbox.relay.relay import Relay
from plugbox.servers.logs import ServerLog
from plugbox.servers.status import State
from plugbox.tasks import Tasks, uninterrupted
from plugbox_bridge.jsonrpc import Malformed

Opener = Callable[[], Awaitable[Link]]

#: The pause before each restart in a row. A server that has used them all has failed.
BACKOFF_SECONDS = (0.0, 0.25, 0.5, 1.0, 2.0)
#: A server that has run this long has all its restarts again.
STABLE_SECONDS = 60.0
#: A request starts a failed server again after this long, or after as long as its last start took if that is more.
RETRY_SECONDS = 2.0
LOGIN_POLL_SECONDS = 0.5


class _Job(NamedTuple):
    """How to start the supervised server, kept for its restarts."""

    opener: Opener
    sandbox_ended: Callable[[], object]
    prepare: Callable[[], Awaitable[None]] | None


class Supervisor:
    """Gives a relay one run of its server after another, and holds the server's state."""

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
        self._job: _Job | None = None
        #: When a failed server may be started again, and the login that one waits for.
        self._retry_at: float | None = None
        self._login: LoginRequired | None = None
        relay.on_refusing = self._retry

    def start(
        self, opener: Opener, sandbox_ended: Callable[[], object], prepare: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Run the server. Once `sandbox_ended` holds it is not restarted. `prepare` precedes each start, untimed."""
        self._job, self._retry_at, self._login = _Job(opener, sandbox_ended, prepare), None, None
        self._set("starting")
        self._tasks.start(self._supervise(self._job))

    async def stop(self, cause: str) -> None:
        """End the server. Requests that arrive meanwhile are held for the next start."""
        self._job = self._retry_at = self._login = None
        self._set("starting")
        await self._tasks.aclose()
        self.relay.lose(cause)

    def fail(self, cause: str) -> None:
        self._set("failed", cause)

    def check_login(self) -> None:
        """Start the server again if it waits for a login, and one has been stored."""
        if self._job and self._login and self._login.login_changed():
            self.start(*self._job)

    def _retry(self) -> None:
        if self._job and self._retry_at and time.monotonic() >= self._retry_at and not self._job.sandbox_ended():
            self.start(*self._job)
        self.check_login()

    async def _wait_for_login(self, needed: LoginRequired) -> None:
        cause = self.output.clean(needed.message)
        self._log.info("server_needs_login")
        self.relay.lose(cause)
        self._set("needs_login", cause)
        self._login = needed
        while self._login is needed:
            await asyncio.sleep(LOGIN_POLL_SECONDS)
            self.check_login()

    async def _supervise(self, job: _Job) -> None:
        """A server that never became ready is not restarted: it would fail again, and the report would be late."""
        restarts = 0
        while True:
            began = time.monotonic()
            try:
                cause = await self._run(job)
            except LoginRequired as needed:
                await self._wait_for_login(needed)
                return
            if cause is None:
                self._log.info("server_handshake_renewed")
                continue
            if self._ready_at is not None and time.monotonic() - self._ready_at > STABLE_SECONDS:
                restarts = 0
            if restarts == len(BACKOFF_SECONDS) or (self._ready_at is None and not restarts) or job.sandbox_ended():
                self._log.info("server_failed", error=cause)
                self.fail(f"after {restarts} restarts, {cause}" if restarts else cause)
                now = time.monotonic()
                self._retry_at = now + max(RETRY_SECONDS, (self._ready_at or now) - began)
                return
            self._log.warning("server_restarting", error=cause)
            await asyncio.sleep(BACKOFF_SECONDS[restarts])
            restarts += 1

    async def _run(self, job: _Job) -> str | None:
        """One run of the server. This returns why it ended, or None if a client needs a new handshake."""
        self._ready_at, self.output.tail = None, ""
        link: Link | None = None
        cause: str | None
        try:
            if job.prepare:
                await job.prepare()
            async with asyncio.timeout(self._start_seconds) as deadline:
                link = await job.opener()
                await self.output.write(b"")  # Even a silent server has a log, which shows that it was started.
                if await self._converse(link, deadline):
                    return None
                deadline.reschedule(None)
                cause = await link.explain()
        except TimeoutError:
            cause = f"it was not ready within {self._start_seconds:g} s (server_start_seconds)"
        except LoginRequired:
            raise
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
            cause += f" Its output:\n{tail}"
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
            self.relay.refuse(error, stay_open=state == "needs_login")
            self._on_change()
