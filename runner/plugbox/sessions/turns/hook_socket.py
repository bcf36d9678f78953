"""The socket through which a client's own hooks ask the worker."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

import msgspec
from msgspec import Struct

from plugbox.sandbox.channel import Channel
from plugbox.sandbox.identity import AGENT
from plugbox.sandbox.sandbox import Sandbox
from plugbox.servers import stub

_MOST_BYTES = 32 << 20


class HookInput(Struct):
    """What a client gives to its hook command, in Claude Code's format."""

    hook_event_name: str
    session_id: str = ""
    tool_name: str = ""
    tool_input: dict[str, Any] = {}
    tool_use_id: str | None = None
    tool_response: Any = None
    error: Any = None
    prompt: str = ""
    last_assistant_message: str | None = None
    stop_hook_active: bool = False


async def hook_command(
    sandbox: Sandbox, name: str, answer: Callable[[HookInput | None], Awaitable[object]], stack: AsyncExitStack
) -> tuple[str, ...]:
    """A command for the agent that prints `answer` of its input, which is None if it cannot be read."""

    async def serve(channel: Channel) -> None:
        data = bytearray()
        async for piece in channel:
            if len(data) < _MOST_BYTES:
                data += piece
        try:
            given = msgspec.json.decode(data, type=HookInput)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            given = None
        channel.write(msgspec.json.encode(await answer(given)))

    path = stub.socket_path("hook", name)
    stack.callback((await sandbox.listen(path, serve, only=AGENT)).close)
    return tuple(stub.command(sandbox.python, path))
