"""One agent turn, as its caller holds it."""

import asyncio
from typing import Self, Unpack

from plugbox.agents.events import Event, Finished
from plugbox.errors import PlugboxError
from plugbox.sessions.turns.context import TurnSession
from plugbox.sessions.turns.options import TIMEOUT_SECONDS, TurnOptions, check
from plugbox.sessions.turns.progress import TurnProgress
from plugbox.sessions.turns.prompt_work import PromptWork
from plugbox.tasks import uninterrupted
from plugbox.tracing import span


class Turn:
    """One turn of an agent. Enter it with `async with`, then iterate over its events.

    Entering raises a `PlugboxError` if the turn cannot begin. After that nothing is raised, and the last event is
    `Finished`. Leaving before that cancels the turn.
    """

    def __init__(self, session: TurnSession, prompt: str, **options: Unpack[TurnOptions]) -> None:
        self._session, self._prompt, self._options = session, prompt, options
        self._progress = TurnProgress()
        self._begun = asyncio.Event()
        #: Clear this before entering, to keep the hooks and the agent waiting until it is set again.
        self.may_run = asyncio.Event()
        self.may_run.set()
        self._refusal: Exception | None = None
        self._task: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        if self._task:
            raise RuntimeError("A turn runs once.")
        check(self._prompt, self._options)
        self._task = asyncio.create_task(self._traced())
        try:
            await self._begun.wait()
            if self._refusal:
                raise self._refusal
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._task
        self.cancel()
        await uninterrupted(asyncio.wait([self._task]))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if not self._task:
            raise RuntimeError("Enter the turn with `async with` first.")
        return await self._progress.next_event()

    def cancel(self) -> None:
        """End the agent and all that it started. This does nothing to a turn that has ended."""
        self._progress.end(Finished("cancelled"))

    async def _begin(self) -> None:
        self._begun.set()
        await self.may_run.wait()

    async def _traced(self) -> None:
        with span("turn", {"plugbox.session": self._session.id, "plugbox.agent": self._options["agent"]}) as current:
            outcome = await self._run()
            if current:
                current.set_attribute("plugbox.status", outcome.status)

    async def _run(self) -> Finished:
        progress, log = self._progress, self._session.log
        seconds = self._options.get("timeout_seconds") or TIMEOUT_SECONDS
        budget = asyncio.get_running_loop().call_later(seconds, progress.end, Finished("incomplete", "timeout"))
        try:
            await PromptWork(self._session, self._prompt, self._options, progress).run(self._begin)
        except Exception as error:
            if not self._begun.is_set():
                self._refusal = error
            elif isinstance(error, PlugboxError):
                progress.end(Finished.failed(error.message, error.code))
            else:
                log.error("turn_crashed", exc_info=error)
                progress.end(Finished.failed("The turn broke down; the worker's log has the cause."))
        finally:
            budget.cancel()
            outcome = progress.finish()
            self._begun.set()
            if not self._refusal:
                log.info("turn", agent=self._options["agent"], status=outcome.status, reason=outcome.reason)
        return outcome
