"""Watches a turn's model requests at the gate, where no client can misreport them."""

import msgspec

from plugbox.agents.events import Finished
from plugbox.sessions.turn_progress import Progress

#: For a client to report its last tool results and tokens, once the model is refused to it.
_GRACE_SECONDS = 0.8
_MESSAGE_LENGTH = 1000
#: No retry mends a wrong key, an empty account, or a wrong model or URL; yet clients try for a while.
_HOPELESS = (401, 402, 403, 404)


class Steps:
    def __init__(self, budget: int, progress: Progress) -> None:
        self._budget, self._progress = budget, progress
        self._taken = 0
        self._failure: Finished | None = None

    def admit(self) -> str | None:
        if self._taken >= self._budget:
            self._progress.end(Finished("incomplete", "max_steps"), _GRACE_SECONDS)
        if self._progress.outcome:
            return "The turn has ended."
        self._taken += 1
        return None

    def answered(self, status: int | None, error: str) -> None:
        if status and status < 300:
            self._failure = None
            return
        self._taken -= 1
        message = f"The model's provider answered {status}: {_cause(error)}" if status else error
        self._failure = Finished.failed(message[:_MESSAGE_LENGTH], "provider_error")
        if status in _HOPELESS:
            self._progress.end(self._failure, _GRACE_SECONDS)

    def judge(self, claimed: Finished) -> Finished:
        """The turn's outcome, given the client's word for it. If its last request failed, so did the turn."""
        return self._failure or claimed


def _cause(body: str) -> str:
    try:
        match msgspec.json.decode(body):
            case {"error": {"message": str(message)} | str(message)} | {"message": str(message)}:
                return message
    except (msgspec.DecodeError, RecursionError):
        pass
    return body.strip()
