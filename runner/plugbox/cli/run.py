"""`plugbox run`"""

from __future__ import annotations

import argparse
import asyncio
import signal
import sys
from pathlib import Path
from typing import get_args

import msgspec

from plugbox.agents import events
from plugbox.agents.catalogue import BUILT_IN
from plugbox.agents.model import Api, Model
from plugbox.cli.opening import add_session_flags, open_session, run_async
from plugbox.errors import InvalidInput
from plugbox.sessions.turns.options import MAX_STEPS, TIMEOUT_SECONDS, TurnOptions, check
from plugbox.sessions.turns.turn import Turn
from plugbox.text import printable

_WIDTH = 160
_REASONS = {
    "max_steps": "it used up its steps (--max-steps)",
    "timeout": "it ran out of time (--timeout)",
    "max_output_tokens": "the model's answer hit its limit on tokens",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", metavar="PROMPT", help="what to ask; - reads it from stdin")
    add("--agent", required=True, metavar="NAME", help=f"the client: {', '.join(BUILT_IN)}")
    add("--model", metavar="NAME", help="the provider's name for the model")
    add("--base-url", metavar="URL", help="where the model is (default: OPENAI_BASE_URL or ANTHROPIC_BASE_URL)")
    add("--api", choices=get_args(Api), help="the model's wire API (default: by the agent and the model)")
    add("--system-prompt", metavar="TEXT", help="added to the agent's own")
    add("--file", type=Path, action="append", default=[], help="copy this file into the workspace first; repeatable")
    add("--new", action="store_true", help="start a conversation, and do not continue the session's last one")
    add("--max-steps", type=int, metavar="N", help=f"model requests to allow (default: {MAX_STEPS})")
    add("--timeout", type=float, metavar="SECONDS", help=f"time to allow (default: {TIMEOUT_SECONDS:g})")
    add_session_flags(parser)


def run(options: argparse.Namespace) -> int:
    prompt = options.prompt
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    try:
        files = {path.name: path.read_bytes() for path in options.file}
    except OSError as error:
        raise InvalidInput(f"Cannot read {error.filename}: {error.strerror}.", param="files") from None
    if len(files) < len(set(options.file)):
        raise InvalidInput("Two files of --file have the same name, and one would overwrite the other.")
    turn_options = TurnOptions(
        agent=options.agent,
        model=Model(options.model, options.api),
        operator_base_url=options.base_url,
        system_prompt=options.system_prompt,
        files=files,
        resume=not options.new,
        max_steps=options.max_steps,
        timeout_seconds=options.timeout,
    )
    check(prompt, turn_options)
    return run_async(_run(options, prompt, turn_options))


async def _run(options: argparse.Namespace, prompt: str, turn_options: TurnOptions) -> int:
    show = _print_line if options.json else _Transcript().show
    async with open_session(options) as session, Turn(session, prompt, **turn_options) as turn:
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, turn.cancel)
        async for event in turn:
            show(event)
    assert isinstance(event, events.Finished)
    return {"completed": 0, "cancelled": 128 + signal.SIGINT}.get(event.status, 1)


def _print_line(event: events.Event) -> None:
    _write(msgspec.json.encode(event) + b"\n")


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


class _Transcript:
    """The answer goes to stdout as it comes, and all else to stderr."""

    def __init__(self) -> None:
        self._in_line = False

    def show(self, event: events.Event) -> None:
        if isinstance(event, events.Text):
            _write(printable(event.text).encode())
            self._in_line = not event.text.endswith("\n")
            return
        remark = _remark(event)
        if self._in_line and (remark or isinstance(event, events.Finished)):
            _write(b"\n")
            self._in_line = False
        if remark:
            print(printable(remark), file=sys.stderr, flush=True)


def _remark(event: events.Event) -> str | None:
    match event:
        case events.ToolCall(name=name, server=server, arguments=arguments):
            return _brief(f"> {f'{server}/' if server else ''}{name} {msgspec.json.encode(arguments).decode()}")
        case events.ToolResult(output=output, is_error=is_error):
            return f"  {'error: ' if is_error else ''}{_brief(output) or '(no output)'}"
        case events.ServerStatus(state="starting") if sys.stderr.isatty():
            return f"plugbox: waiting for server {event.name}"
        case events.ServerStatus(state="failed"):
            return f"plugbox: server {event.name} failed: {event.error}"
        case events.DisabledTools(instructed=names) if names:
            return f"plugbox: the agent is told not to use {', '.join(names)}, but cannot be kept from it"
        case events.Conversation(lost=str()):
            return "plugbox: the last conversation is gone; this is a new one"
        case events.Notice(message=message):
            return f"plugbox: {message}"
        case events.Finished(error=events.Failure(code, message)):
            return f"plugbox: {message} [{code}]"
        case events.Finished(reason=str(reason)):
            return f"plugbox: the turn is incomplete: {_REASONS[reason]}"
        case events.Finished(status="cancelled"):
            return "plugbox: the turn was cancelled"
    return None


def _brief(text: str) -> str:
    line = " ".join(text[: 8 * _WIDTH].split())
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH - 1]}…"
