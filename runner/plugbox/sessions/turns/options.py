"""What a caller may say about a turn."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Required, TypedDict

from plugbox.agents.model import Model
from plugbox.errors import InvalidInput
from plugbox.sessions.data.transfer import Content

if TYPE_CHECKING:
    from plugbox.sessions.plan import Configurable

MAX_STEPS = 400
TIMEOUT_SECONDS = 7200.0
_UNSENDABLE = re.compile(r"[\0\ud800-\udfff]")


class TurnOptions(TypedDict, total=False):
    """The keyword arguments of `Session.turn`. None means the default, everywhere."""

    agent: Required[str]
    #: A model's name, or a `Model`.
    model: str | Model | None
    #: The operator's own model URL, in place of `OPENAI_BASE_URL` or `ANTHROPIC_BASE_URL`. It gets the operator's
    #: key and bypasses the network policy, so it must never come from a request.
    operator_base_url: str | None
    #: Replaces the session's configuration, once the turn is reported.
    configuration: "Configurable | None"
    #: One of a plugin's agents, as `NAME` or `PLUGIN:NAME`, with whose prompt and tool limits the turn runs.
    run_as: str | None
    #: Added to the client's own, for this turn.
    system_prompt: str | None
    #: Written into the workspace first, by relative path.
    files: Mapping[str, Content] | None
    #: Images in the workspace to attach to the prompt, by relative path.
    images: Sequence[str] | None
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


def check(prompt: str, options: TurnOptions) -> None:
    """Raise `InvalidInput` for what no client could be given."""
    if unknown := options.keys() - TurnOptions.__annotations__.keys():
        raise InvalidInput(f"A turn has no option `{min(unknown)}`.", param=min(unknown))
    if "agent" not in options:
        raise InvalidInput("Name the agent that should take the turn.", param="agent")
    if not prompt.strip():
        raise InvalidInput("The prompt is empty.", param="prompt")
    for name, budget in ("max_steps", options.get("max_steps")), ("timeout_seconds", options.get("timeout_seconds")):
        if budget is not None and not 0 < budget < 1 << 31:
            raise InvalidInput(f"`{name}` must be above 0, and below {1 << 31}.", param=name)
    model, env = options.get("model"), options.get("env") or {}
    if bad := [name for name in env if not name or "=" in name]:
        raise InvalidInput(f"{bad[0]!r} cannot be the name of a variable.", param="env")
    texts = {
        "prompt": prompt.replace("\0", ""),  # It never stands in a command line.
        "system_prompt": options.get("system_prompt"),
        "model": model.name if isinstance(model, Model) else model,
        "env": "".join([*env, *env.values()]),
    }
    for name, text in texts.items():
        if text and _UNSENDABLE.search(text):
            raise InvalidInput(f"`{name}` holds a NUL, or bytes that are not UTF-8.", param=name)
