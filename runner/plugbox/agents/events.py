"""What a turn tells its caller, the same for every client. As JSON, each event has its tag in `type`."""

from typing import Any, Literal

from msgspec import Struct

Status = Literal["completed", "incomplete", "cancelled", "failed"]
#: Why a turn is `incomplete`: the step budget, the time budget, or the model's own limit on its answer.
Reason = Literal["max_steps", "timeout", "max_output_tokens"]


class Started(Struct, frozen=True, tag="started"):
    """The first event, unless the turn was stopped before it began."""

    agent: str
    model: str


class ServerStatus(Struct, frozen=True, tag="server"):
    """A server's state. There is one for each as the turn begins, and one more at each change."""

    name: str
    state: Literal["starting", "ready", "failed", "needs_login"]
    error: str | None = None


class DisabledTools(Struct, frozen=True, tag="disabled_tools"):
    """How each entry of `disabledTools` is kept from the agent."""

    #: Neither offered nor callable.
    blocked: tuple[str, ...] = ()
    #: The agent is only told not to use these, which is no guarantee.
    instructed: tuple[str, ...] = ()


class Conversation(Struct, frozen=True, tag="conversation"):
    """The client's conversation. Pass `id` as `resume` to come back to it."""

    id: str
    resumed: bool = False
    #: The conversation that was asked for, if its history is gone and this is a new one.
    lost: str | None = None


class Text(Struct, frozen=True, tag="text"):
    """A piece of the answer. Pieces join with no separator."""

    text: str


class Retracted(Struct, frozen=True, tag="retracted"):
    """The model's answer broke off, and starts again. Drop this many code points from the end of the `Text` so far."""

    characters: int


class Reasoning(Struct, frozen=True, tag="reasoning"):
    """A piece of the model's reasoning."""

    text: str


class ToolCall(Struct, frozen=True, tag="tool_call"):
    """The agent calls a tool."""

    id: str
    name: str
    arguments: dict[str, Any] = {}
    #: The MCP server, by its configured name. None for a tool of the client's own.
    server: str | None = None

    @property
    def dotted_name(self) -> str:
        """`SERVER.TOOL`, for a protocol that has no field for the server."""
        return f"{self.server}.{self.name}" if self.server else self.name


class ToolResult(Struct, frozen=True, tag="tool_result"):
    """The result of the `ToolCall` with the same id."""

    id: str
    output: str
    is_error: bool = False


class Usage(Struct, frozen=True, tag="usage"):
    """This turn's tokens. It comes once, just before `Finished`, and not at all if they are unknown."""

    #: Without those that were read from, or written to, the provider's cache.
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0


class Notice(Struct, frozen=True, tag="notice"):
    """Something went wrong, and the turn goes on."""

    message: str


class SubagentEvent(Struct, frozen=True, tag="subagent"):
    """What one of a plugin's agents does with a task. Its text is no part of the turn's answer."""

    #: As `PLUGIN:NAME`.
    agent: str
    #: Counts the turn's tasks from 1. Several can run at once.
    task: int
    event: Text | Retracted | Reasoning | ToolCall | ToolResult | Notice


class Failure(Struct, frozen=True):
    """Why a turn failed."""

    #: `provider_error` if the model's provider failed, `harness_error` if the client did, `blocked_by_hook`, or a
    #: `PlugboxError`'s code.
    code: str
    message: str


class Finished(Struct, frozen=True, tag="finished"):
    """The last event. By then the session takes another turn."""

    status: Status
    reason: Reason | None = None
    error: Failure | None = None

    @classmethod
    def failed(cls, message: str, code: str = "harness_error") -> "Finished":
        return cls("failed", error=Failure(code, message))


Event = (
    Started
    | ServerStatus
    | DisabledTools
    | Conversation
    | Text
    | Retracted
    | Reasoning
    | ToolCall
    | ToolResult
    | Usage
    | Notice
    | SubagentEvent
    | Finished
)
