"""What a worker holds between requests."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from plugbox.api.http.bodies import Bodies
from plugbox.api.mcp.connections import Connections
from plugbox.api.metrics import Metrics
from plugbox.errors import InvalidInput, SessionNotFound
from plugbox.plugins.packages.store import Store
from plugbox.sessions.runner import Runner
from plugbox.sessions.session import Session
from plugbox.worker.background import Start, background
from plugbox.worker.configurations import Configurations, Effective
from plugbox.worker.harnesses import Harnesses
from plugbox.worker.recorder import Recorder
from plugbox.worker.retention import Retention


class Worker:
    """The stores, running turns and MCP clients that the routes share. `open_worker` makes one."""

    def __init__(self, runner: Runner, start: Start) -> None:
        self.runner, self.settings = runner, runner.settings
        self.store = Store(self.settings)
        self.bodies = Bodies(self.settings)
        self.harnesses = Harnesses(self.settings, self.store)
        self.configurations = Configurations(self.settings.limits, self.store)
        self.mcp = Connections(start)
        self.metrics = metrics = Metrics()
        self.turns = Recorder(runner, start, metrics.turn_ended)
        metrics.gauge("sandboxes", "Sessions that have a sandbox now.", lambda: runner.running)
        metrics.gauge("sandboxes_limit", "The setting max_sessions.", lambda: self.settings.max_sessions)
        metrics.gauge("turns_running", "Turns in progress.", lambda: self.turns.running)
        metrics.gauge("mcp_connections", "Clients of the MCP route.", lambda: len(self.mcp))

    async def session(self, session_id: str, *, create: bool = False) -> Session:
        """A session with the configuration that it was last given here."""
        session = self.runner.session(session_id) if create else await self.runner.get(session_id)
        await self.configurations.recall(session)
        return session

    def effective(self, value: object) -> Effective:
        """A request's configuration, or that of the harness which it names. This blocks."""
        if not isinstance(value, dict) or (harness := value.get("harness")) is None:
            return self.configurations.parse(value)
        if not isinstance(harness, str) or len(value) > 1:
            raise InvalidInput("Give a harness's id alone, or a configuration without one.", param="harness")
        return self.configurations.load(self.harnesses.get(harness).configuration)

    async def remove(self, session_id: str) -> None:
        """Cancel the session's turn, and delete all its data. Raises `SessionNotFound`."""
        await self.turns.cancel_all(session_id)
        self.mcp.close_all(session_id)
        try:
            await self.runner.remove(session_id)
        except SessionNotFound:
            self.turns.forget(session_id)
            raise
        self.turns.forget(session_id)


@asynccontextmanager
async def open_worker(runner: Runner) -> AsyncIterator[Worker]:
    async with background() as start:
        worker = Worker(runner, start)
        start(Retention(runner, worker.store, worker.harnesses, worker.remove).run)
        try:
            yield worker
        finally:
            await worker.turns.aclose()
            worker.mcp.close_every()


def worker_of(request: Request) -> Worker:
    worker: Worker = request.app.state.worker
    return worker
