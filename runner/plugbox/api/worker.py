"""What a worker holds between requests."""

from typing import Self

from starlette.requests import Request

from plugbox.api.bodies import Bodies
from plugbox.api.metrics import Metrics
from plugbox.plugins.store import Store
from plugbox.sessions.recorder import Recorder
from plugbox.sessions.runner import Runner


class Worker:
    """Use it with `async with`, inside its runner's block."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.settings = runner, runner.settings
        self.store = Store(self.settings)
        self.bodies = Bodies(self.settings)
        self.metrics = Metrics()
        self.turns = Recorder(runner, self.metrics.turn_ended)
        self.metrics.gauge("sandboxes", "Sessions that have a sandbox now.", lambda: runner.running)
        self.metrics.gauge("sandboxes_limit", "The setting max_sessions.", lambda: self.settings.max_sessions)
        self.metrics.gauge("turns_running", "Turns in progress.", lambda: self.turns.running)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.turns.aclose()

    async def remove(self, session_id: str) -> None:
        """Cancel the session's turn, and delete all its data. Raises `SessionNotFound`."""
        await self.turns.cancel_all(session_id)
        await self.runner.remove(session_id)
        self.turns.forget(session_id)


def worker_of(request: Request) -> Worker:
    worker: Worker = request.app.state.worker
    return worker
