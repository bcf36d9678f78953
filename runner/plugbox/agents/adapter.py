"""The interface of an adapter: it describes how to launch its client, and turns the client's output into events."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from typing import Any, ClassVar, Protocol

from msgspec import Struct

from plugbox.agents.events import Event, ToolCall
from plugbox.agents.model import Api
from plugbox.agents.verdicts import Verdict
from plugbox.sandbox import layout

#: For a client's own timer on an MCP call. The turn's time budget is the real limit.
TOOL_SECONDS = 86400
#: What Linux takes in one argument, less room for an option's name.
ARGUMENT_BYTES = 131_000


class ModelEndpoint(Struct, frozen=True):
    """The model, as the sandbox sees it."""

    name: str
    api: Api
    #: Ends in `/v1`.
    base_url: str
    #: A placeholder, which the gate exchanges for the real key.
    key: str

    @property
    def origin(self) -> str:
        """For a client that adds `/v1` itself."""
        return self.base_url.removesuffix("/v1")


class ExposedServer(Struct, frozen=True):
    """A ready MCP server. Whatever its transport, the client starts `argv` and speaks stdio."""

    #: Lower-case letters, digits and single underscores, so that no client mangles it.
    name: str
    argv: tuple[str, ...]
    tools: tuple[str, ...] = ()


class Chat(Struct, frozen=True):
    """What a client needs to run its own terminal interface."""

    #: For an adapter with `hook_events`: the hook to run at `UserPromptSubmit` and `Stop`. It also runs commands.
    hook_command: tuple[str, ...]
    #: The description of each command that the user may type, by its name.
    commands: dict[str, str]


class Setup(Struct, frozen=True, kw_only=True):
    """A prepared session. Paths are the sandbox's."""

    #: The real file of the adapter's command.
    program: str
    #: For what a conversation needs in order to resume. Checkpoints hold it.
    state: str
    #: For config files and logs. It is emptied before each launch, and ends with the sandbox.
    scratch: str
    #: For what only makes the next start faster.
    cache: str
    #: The entries that were found in the adapter's `autoloaded` folders.
    autoloaded: tuple[str, ...] = ()
    #: The folders of the plugins and skills, which the agent reads.
    packages: tuple[str, ...] = ()
    model: ModelEndpoint
    servers: tuple[ExposedServer, ...] = ()
    #: To add to the client's system prompt: the caller's text, the skills, and the tools that must not be used.
    instructions: str = ""
    #: Those of the adapter's `blockable` tools that the model must not get.
    blocked: frozenset[str] = frozenset()
    #: For an adapter with `hook_events`: the command to run at each of these events, as a hook of Claude Code's kind
    #: for the client's own tools. It asks the worker, which runs the plugins' hooks.
    hook_command: tuple[str, ...] = ()
    hook_events: tuple[str, ...] = ()
    #: Set if `launch` must start the client's terminal interface. See `Adapter.chats`.
    chat: Chat | None = None
    #: The conversation to continue. Without `resume`, a new UUID, for a client that lets its caller pick the id.
    conversation: str
    resume: bool = False
    #: Whether the conversation has images, for a client that must be told that its model takes them.
    vision: bool = False
    #: The gate enforces this budget. A client that also knows it can stop more cleanly.
    max_steps: int

    def mcp_servers(self, **more: object) -> dict[str, dict[str, object]]:
        """The servers as most clients spell them, each with the keys in `more`."""
        return {each.name: {"command": each.argv[0], "args": each.argv[1:], **more} for each in self.servers}

    def hooks(self, tools: Iterable[str], **options: object) -> dict[str, object]:
        """The hooks as Claude Code and Codex spell them. `options` are for the hook on a chat's prompts.

        If the hook on one of `tools` fails, the call is blocked.
        """
        handler = {"type": "command", "command": f"{shlex.join(self.hook_command)} || exit 2", "timeout": TOOL_SECONDS}
        hooks = {event: {"matcher": "|".join(sorted(tools)), "hooks": [handler]} for event in self.hook_events}
        if self.chat:
            handler = handler | {"command": shlex.join(self.chat.hook_command)}
            hooks |= {"UserPromptSubmit": {"hooks": [handler | options]}, "Stop": {"hooks": [handler]}}
        return {event: [group] for event, group in hooks.items()}

    def tool_call(self, call_id: str, name: str, arguments: object, prefix: str = "", joint: str = "__") -> ToolCall:
        """The event for a call of `name`, which for an MCP tool is `prefix`, the server, `joint` and the tool."""
        server, _, tool = name.removeprefix(prefix).partition(joint)
        values = arguments if isinstance(arguments, dict) else {}
        if name.startswith(prefix) and any(each.name == server for each in self.servers):
            return ToolCall(call_id, tool, values, server)
        return ToolCall(call_id, name, values)


class Launch(Struct, frozen=True, kw_only=True):
    """The command that starts a client, and the files to write before that."""

    argv: tuple[str, ...]
    cwd: str = layout.WORKSPACE
    env: dict[str, str] = {}
    #: Text to write first, by absolute path.
    files: dict[str, str] = {}
    #: Symlinks to make first, from an absolute path to a folder, which is made if need be.
    links: dict[str, str] = {}
    #: A script to run first on each SQLite file that exists, by absolute path.
    sql: dict[str, str] = {}


class PromptImage(Struct, frozen=True):
    """An image to attach to the prompt."""

    #: Its file in the sandbox.
    path: str
    media_type: str
    base64: str


class ClientStreams(Protocol):
    """A running client's stdin and stdout."""

    #: Whether it has served an earlier turn of this conversation. See `Adapter.stays`.
    warm: bool
    #: For an adapter that `takes_images`: those of this prompt.
    images: Sequence[PromptImage]
    #: On Gemini's API: this turn's tool calls, as the model made them. It may remove them.
    model_calls: list[dict[str, Any]]

    def send(self, message: object) -> None:
        """Write one line of JSON."""

    def write(self, data: bytes) -> None: ...

    def write_eof(self) -> None: ...

    def __aiter__(self) -> AsyncIterator[dict[str, Any]]:
        """Each line of output that is a JSON object. A second loop goes on where the first one stopped."""

    async def errors(self) -> str:
        """Give the client a moment to exit, then kill it, and return the end of its stderr."""


class ConversationLost(Exception):
    """The client does not have `Setup.conversation`. The turn starts it again, without one."""


class Adapter(ABC):
    """Drives one kind of client, and keeps no state. Register a subclass in the entry point group `plugbox.agents`."""

    #: The names that its program may have on the sandbox's PATH.
    commands: ClassVar[tuple[str, ...]]
    #: Where that program, if it is only a launcher, keeps the real one: relative to its own folder.
    natives: ClassVar[tuple[str, ...]] = ()
    #: The shell command that installs it.
    install: ClassVar[str]
    #: The program that runs it, and the oldest version that will do. A client that dies is checked against this.
    runtime: ClassVar[tuple[str, str] | None] = None
    #: The wire APIs that it speaks, the preferred one first.
    apis: ClassVar[tuple[Api, ...]]
    #: The client's own tools that `launch` can take away. Any other disabled name becomes an instruction.
    blockable: ClassVar[frozenset[str]] = frozenset()
    #: Its own tools that `launch` cannot take away, even though an MCP tool of the same name is hidden.
    unblockable: ClassVar[frozenset[str]] = frozenset()
    #: Those of Claude Code's file tools whose work it does through its shell.
    lacks: ClassVar[frozenset[str]] = frozenset()
    #: The events of its own tools at which `launch` can have `Setup.hook_command` run.
    hook_events: ClassVar[tuple[str, ...]] = ()
    #: The tools whose calls it does not report if a hook blocks them. Maps a hook's name for each to an event's.
    unreported_blocks: ClassVar[dict[str, str]] = {}
    #: Server names that mean something else to the client.
    reserved: ClassVar[frozenset[str]] = frozenset()
    #: Folders from which the client would run plugins that the configuration does not have, unless told not to.
    autoloaded: ClassVar[tuple[str, ...]] = ()
    #: Folders from which it runs code whatever it is told. While one holds anything, a turn is refused.
    unavoidable: ClassVar[tuple[str, ...]] = ()
    #: The most that it takes as `Setup.instructions`. A turn that could have more is refused.
    instruction_bytes: ClassVar[int | None] = None
    #: Whether it joins a server's name to a tool's with one `_`, or lowers the case. Names then survive that too.
    folds_names: ClassVar[bool] = False
    #: Whether the gate counts the tokens in the model's answers. Otherwise `converse` yields `Usage`.
    overheard: ClassVar[bool] = False
    #: Whether `launch` can start the client's own terminal interface.
    chats: ClassVar[bool] = False
    #: Whether `converse` attaches `client.images` to the prompt.
    takes_images: ClassVar[bool] = False
    #: Whether the client can take another prompt after a completed turn. It is then kept until the setup changes.
    stays: ClassVar[bool] = False

    def standard_calls(self, tool: str, arguments: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
        """The calls of Claude Code's tools that a call amounts to, as the client gave it to the hook command."""
        return [(tool, arguments)]

    def hook_reply(self, event: str, verdict: Verdict) -> dict[str, Any]:
        """What the hook command prints for the client."""
        context, specific = verdict.context, dict[str, Any](hookEventName=event)
        if event != "PreToolUse":
            context = f"{verdict.blocked}\n\n{context}".strip()
            specific |= {} if verdict.output is None else {"updatedToolOutput": verdict.output}
        elif verdict.blocked:
            specific |= {"permissionDecision": "deny", "permissionDecisionReason": verdict.blocked}
        elif verdict.arguments is not None:
            specific |= {"permissionDecision": "allow", "updatedInput": verdict.arguments}
        return {"hookSpecificOutput": specific | ({"additionalContext": context} if context else {})}

    @abstractmethod
    def launch(self, setup: Setup) -> Launch:
        """The client's config files and command line. This does no I/O."""

    @abstractmethod
    def converse(self, setup: Setup, prompt: str, client: ClientStreams) -> AsyncGenerator[Event, None]:
        """Give the client its prompt, and yield what it does.

        Yield `Conversation` as early as possible, and `Finished` once the conversation is saved: the client may
        then be killed. Each `Usage` adds to the turn's. An end without `Finished` is the client's failure.
        """
