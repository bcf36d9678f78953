"""`plugbox chat`: an agent client's own terminal interface, in the sandbox."""

import argparse
import asyncio
import io
import os
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import redirect_stderr, suppress

from plugbox.agents.events import Finished, SubagentEvent, ToolCall, ToolResult
from plugbox.cli.exec import attach
from plugbox.cli.opening import add_session_flags, open_session, run_async
from plugbox.cli.run import add_agent_flags, agent_options, describe
from plugbox.cli.stdio import Stdio
from plugbox.errors import InvalidInput
from plugbox.sandbox.process import Process
from plugbox.sessions.turns.chat_work import ChatWork
from plugbox.sessions.turns.options import TurnOptions, check
from plugbox.sessions.turns.progress import TurnProgress
from plugbox.text import printable

#: A chat has no budget.
_STEPS = (1 << 31) - 1
_HELD_WRITES = 200


def configure(parser: argparse.ArgumentParser) -> None:
    add_agent_flags(parser)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--continue", dest="last", action="store_true", help="continue this project's last conversation")
    which.add_argument("--resume", metavar="ID", help="continue this conversation")
    add_session_flags(parser)


def run(options: argparse.Namespace) -> int:
    if options.json or not (os.isatty(0) and os.isatty(1)):
        raise InvalidInput("`plugbox chat` needs a terminal, and prints no JSON. In a script, use `plugbox run`.")
    turn_options = agent_options(options)
    env = {"TERM": "xterm"} | {
        name: os.environ[name] for name in ("TERM", "COLORTERM", "NO_COLOR") if name in os.environ
    }
    turn_options |= {"env": env, "resume": options.resume or options.last, "max_steps": _STEPS}
    check("-", turn_options)
    return run_async(_chat(options, turn_options))


async def _chat(options: argparse.Namespace, turn_options: TurnOptions) -> int:
    progress = TurnProgress()
    async with open_session(options) as session:
        work = ChatWork(session, turn_options, progress, _attach)
        reading = asyncio.create_task(_show(progress))
        try:
            await work.run()
        finally:
            outcome = progress.finish()
            await reading
    return 0 if outcome == Finished("completed") else 1


async def _show(progress: TurnProgress) -> None:
    """Print what Plugbox has to say. The client shows the calls."""
    with suppress(StopAsyncIteration):
        while event := await progress.next_event():
            hidden = isinstance(event, SubagentEvent | ToolCall | ToolResult) or event == Finished("cancelled")
            if not hidden and (line := describe(event)):
                print(printable(line), file=sys.stderr, flush=True)


class _HeldText(io.StringIO):
    """Keeps the last of what is written to it."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: deque[str] = deque(maxlen=_HELD_WRITES)

    def write(self, text: str) -> int:
        self.pieces.append(text)
        return len(text)


async def _attach(process: Process, on_keys: Callable[[bytes], None]) -> int:
    """While the client draws on the terminal, Plugbox's own lines wait."""

    async def keys() -> AsyncIterator[bytes]:
        async for data in Stdio():
            on_keys(data)
            yield data

    held = _HeldText()
    try:
        with redirect_stderr(held if sys.stderr.isatty() else sys.stderr):
            return await attach(process, terminal=True, keys=keys())
    finally:
        sys.stderr.writelines(held.pieces)
