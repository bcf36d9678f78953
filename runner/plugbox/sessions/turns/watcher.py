"""Watches a turn's model requests at the gate, where no client can misreport them."""

from collections.abc import Callable
from typing import Any

import msgspec

from plugbox.agents.answers import ModelAnswer
from plugbox.agents.events import Finished
from plugbox.agents.process import ClientProcess
from plugbox.sessions.turns.progress import TurnProgress

#: For a client to report its last tool results and tokens, once the model is refused to it.
_GRACE_SECONDS = 0.8
_MESSAGE_LENGTH = 1000
#: No retry mends a wrong key, an empty account, or a wrong model or URL; yet clients try for a while.
_PERMANENT = (401, 402, 403, 404)


class ModelWatcher:
    """Enforces the step budget, and records how each request ended."""

    def __init__(self, budget: int, progress: TurnProgress, parent: "ModelWatcher | None" = None) -> None:
        """Each request also counts against the budget of `parent`."""
        self.budget, self._progress, self._parent = budget, progress, parent
        #: The client that makes the requests.
        self.client: ClientProcess | None = None
        #: The good answers so far, and the tool calls in them.
        self.answers: list[ModelAnswer] = []
        self.calls: list[dict[str, Any]] = []
        self._taken = 0
        self._failure: Finished | None = None

    @property
    def asked(self) -> bool:
        """Whether the client has made any request."""
        return bool(self._taken or self._failure)

    async def admit(self) -> str | None:
        if self.answers and self.client:
            await self.client.caught_up()
            if (last := self.answers[-1]).filtered:  # Some clients would ask again, and others take it for whole.
                self._progress.end(last.outcome, _GRACE_SECONDS)
            else:
                self._progress.next_answer(retry=last.outcome.status == "failed")
        return None if self._take_step() else "The turn has ended."

    def _take_step(self) -> bool:
        if self._taken >= self.budget:
            self._progress.end(Finished("incomplete", "max_steps"), _GRACE_SECONDS)
        if self._progress.outcome or (self._parent and not self._parent._take_step()):
            return False
        self._taken += 1
        return True

    def count_tokens(self) -> None:
        """Add the tokens of all answers to the turn's."""
        for answer in self.answers:
            self._progress.count(answer.usage)

    def answered(self, status: int | None, error: str) -> Callable[[bytes], None] | None:
        if status and status < 300 and not error:
            self._failure = None
            self.answers.append(ModelAnswer(self.calls.append))
            return self.answers[-1].feed
        for watcher in filter(None, (self, self._parent)):
            watcher._taken -= 1
        message = f"The model's provider answered {status}: {_cause(error)}" if status else error
        self._failure = Finished.failed(message[:_MESSAGE_LENGTH], "provider_error")
        if status and (status < 400 or status in _PERMANENT):
            self._progress.end(self._failure, _GRACE_SECONDS)
        return None

    def outcome(self, reported: Finished) -> Finished:
        """The turn's outcome, given the one that the client reported. If its last request failed, so did the turn."""
        if not self._failure and self.answers and self.answers[-1].outcome.status != "completed":
            return self.answers[-1].outcome
        return self._failure or reported


def _cause(body: str) -> str:
    try:
        match msgspec.json.decode(body):
            case {"error": {"message": str(message)} | str(message)} | {"message": str(message)}:
                return message
    except (msgspec.DecodeError, RecursionError):
        pass
    return body.strip()
