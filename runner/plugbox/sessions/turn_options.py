"""What a caller may say about a turn."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Required, TypedDict

from plugbox.agents.model import Model

if TYPE_CHECKING:
    from plugbox.plugins.configuration import Configuration

MAX_STEPS = 400
TIMEOUT_SECONDS = 7200.0


class TurnOptions(TypedDict, total=False):
    """None means the default, everywhere."""

    agent: Required[str]
    #: A model's name, or a `Model`.
    model: str | Model | None
    #: The operator's own model URL, in place of `OPENAI_BASE_URL` or `ANTHROPIC_BASE_URL`. It gets the operator's
    #: key and bypasses the network policy, so it must never come from a request.
    operator_base_url: str | None
    #: Replaces the session's configuration, once the turn is claimed.
    configuration: "Configuration | None"
    #: Added to the client's own, for this turn.
    system_prompt: str | None
    #: Written into the workspace first, by relative path.
    files: Mapping[str, bytes] | None
    #: More variables for the client and its shell.
    env: Mapping[str, str] | None
    #: The names in `env` whose values must not appear in events.
    secret_env: Collection[str] | None
    #: True, the default, continues this agent's last conversation in the session. False starts a new one.
    #: A string names one.
    resume: bool | str | None
    #: Model requests that the agent may make.
    max_steps: int | None
    timeout_seconds: float | None
