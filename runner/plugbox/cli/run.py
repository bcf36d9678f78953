"""`plugbox run`: one agent turn."""

from __future__ import annotations

import argparse
import asyncio
import filecmp
import os
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO, get_args

import msgspec

from plugbox.agents import events
from plugbox.agents.catalogue import BUILT_IN
from plugbox.agents.model import Api, Model
from plugbox.cli.opening import add_session_flags, open_session, run_async, settings_for
from plugbox.errors import FileConflict, FileTooLarge, InvalidInput
from plugbox.sandbox.backend import Workspace
from plugbox.sessions.data.transfer import PIECE, Content
from plugbox.sessions.turns.options import MAX_STEPS, TIMEOUT_SECONDS, TurnOptions, check
from plugbox.sessions.turns.turn import Turn
from plugbox.text import as_json, printable

_PROMPT_BYTES = 32 << 20
_WIDTH = 160
_REASONS = {
    "max_steps": "it used up its steps (--max-steps)",
    "timeout": "it ran out of time (--timeout)",
    "max_output_tokens": "the model's answer hit its limit on tokens",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", metavar="PROMPT", help="what to ask, or /COMMAND ARGUMENTS; - reads it from stdin")
    add_agent_flags(parser)
    add("--file", type=Path, action="append", default=[], help="copy this file into the workspace first; repeatable")
    add("--overwrite", action="store_true", help="let --file replace a file in the folder of --workspace")
    add("--image", type=Path, action="append", default=[], help="as --file, and attach it to the prompt; repeatable")
    add("--resume", metavar="ID", help="continue this conversation")
    add("--new", action="store_true", help="start a conversation, and do not continue this project's last one")
    add("--max-steps", type=int, metavar="N", help=f"model requests to allow (default: {MAX_STEPS})")
    add("--timeout", type=float, metavar="SECONDS", help=f"time to allow (default: {TIMEOUT_SECONDS:g})")
    add_session_flags(parser)


def add_agent_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--agent", required=True, metavar="NAME", help=f"the client: {', '.join(BUILT_IN)}")
    add("--model", metavar="NAME", help="the provider's name for the model")
    add("--base-url", metavar="URL", help="where the model is (default: OPENAI_BASE_URL or ANTHROPIC_BASE_URL)")
    add("--api", choices=get_args(Api), help="the model's wire API (default: by the agent and the model)")
    add("--as", dest="run_as", metavar="NAME", help="run with the prompt and tool limits of this agent of a plugin")
    add("--system-prompt", metavar="TEXT", help="added to the agent's own")


def agent_options(options: argparse.Namespace) -> TurnOptions:
    """What the flags of `add_agent_flags` say."""
    return TurnOptions(
        agent=options.agent,
        model=Model(options.model, options.api),
        operator_base_url=options.base_url,
        run_as=options.run_as,
        system_prompt=options.system_prompt,
    )


def run(options: argparse.Namespace) -> int:
    prompt = options.prompt
    if prompt == "-":
        if len(data := sys.stdin.buffer.read(_PROMPT_BYTES + 1)) > _PROMPT_BYTES:
            raise InvalidInput(f"The prompt has over {_PROMPT_BYTES} bytes. Give the text with --file.", param="prompt")
        prompt = data.decode("utf-8-sig", "surrogateescape")
    if options.new and options.resume:
        raise InvalidInput("Give --new or --resume, not both.")
    turn_options = agent_options(options)
    turn_options |= {
        "files": _files(options),
        "images": [path.name for path in options.image],
        "resume": options.resume or not options.new,
        "max_steps": options.max_steps,
        "timeout_seconds": options.timeout,
    }
    check(prompt, turn_options)
    return run_async(_run(options, prompt, turn_options))


def _files(options: argparse.Namespace) -> dict[str, Content]:
    """The files to copy into the workspace, each to be read as it is sent."""
    given = {*options.file, *options.image}
    if not given:
        return {}
    if len({path.name for path in given}) < len(given):
        raise InvalidInput("Two files of --file have the same name, and one would overwrite the other.")
    try:
        paths = [path for path in sorted(given) if _needs_copy(path, options.workspace, options.overwrite)]
        if sum(path.stat().st_size for path in paths) > (limit := settings_for(options).limits.disk_bytes):
            raise FileTooLarge(f"The files of --file pass the limit of {limit} bytes (disk_bytes).", max_bytes=limit)
        return {path.name: _pieces(path.open("rb")) for path in paths}
    except OSError as error:
        raise InvalidInput(f"Cannot read {error.filename}: {error.strerror}.", param="files") from None


def _needs_copy(path: Path, workspace: Workspace | None, overwrite: bool) -> bool:
    if not workspace or not os.path.lexists(target := workspace.path / path.name):
        return True
    if target.exists() and filecmp.cmp(path, target, shallow=False):
        return False
    if not overwrite:
        raise FileConflict(f"--file {path} would replace {target}. Rename it, or pass --overwrite.", param="files")
    return True


async def _pieces(file: BinaryIO) -> AsyncIterator[bytes]:
    with file:
        while data := await asyncio.to_thread(file.read, PIECE):
            yield data


async def _run(options: argparse.Namespace, prompt: str, turn_options: TurnOptions) -> int:
    show = _print_line if options.json else _Printer().show
    async with open_session(options) as session, Turn(session, prompt, **turn_options) as turn:
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, turn.cancel)
        async for event in turn:
            show(event)
    assert isinstance(event, events.Finished)
    return {"completed": 0, "cancelled": 128 + signal.SIGINT}.get(event.status, 1)


def _print_line(event: events.Event) -> None:
    _write(as_json(event) + b"\n")


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


class _Printer:
    """Prints a turn: the answer on stdout, and all else on stderr.

    An answer that breaks off is taken back. A terminal can erase it, and so gets text as it comes. A pipe or a file
    gets each of the model's answers once it is whole.
    """

    def __init__(self) -> None:
        self._terminal = sys.stdout.isatty()
        #: The text that may still be taken back, and the remarks that wait for its end.
        self._pieces: list[str] = []
        self._remarks: list[str] = []

    def show(self, event: events.Event) -> None:
        match event:
            case events.Text(text):
                self._pieces.append(text)
                if self._terminal:
                    _write(printable(text).encode())
                return
            case events.Retracted(characters):
                text = "".join(self._pieces)
                if self._terminal and text:
                    _write(_erase(printable(text)) + printable(text[:-characters]).encode())
                self._pieces = [text[:-characters]]
        if remark := describe(event):
            self._remarks.append(remark)
        if not self._pieces or isinstance(event, events.Retracted | events.ToolCall | events.Finished):
            self._flush()

    def _flush(self) -> None:
        if text := printable("".join(self._pieces)):
            _write((("" if self._terminal else text) + ("" if text.endswith("\n") else "\n")).encode())
        for remark in self._remarks:
            print(printable(remark), file=sys.stderr, flush=True)
        self._pieces, self._remarks = [], []


def _erase(text: str) -> bytes:
    """What removes `text` from a terminal, if that began a line and the cursor is at its end."""
    from rich.cells import cell_len

    width = os.get_terminal_size(sys.stdout.fileno()).columns or 80
    rows = sum(max(cell_len(line.expandtabs()) - 1, 0) // width + 1 for line in text.split("\n"))
    return b"\x1b[A" * (rows - 1) + b"\r\x1b[J"


def describe(event: events.Event) -> str | None:
    """The line for stderr, if the event deserves one."""
    match event:
        case events.ToolCall(name=name, server=server, arguments=arguments):
            return _brief(f"> {f'{server}/' if server else ''}{name} {msgspec.json.encode(arguments).decode()}")
        case events.SubagentEvent(agent=agent, event=inner) if remark := describe(inner):
            return f"  [{agent}] {remark}"
        case events.ToolResult(output=output, is_error=is_error):
            return f"  {'error: ' if is_error else ''}{_brief(output) or '(no output)'}"
        case events.ServerStatus(state="starting") if sys.stderr.isatty():
            return f"plugbox: waiting for server {event.name}"
        case events.ServerStatus(state="failed"):
            return f"plugbox: server {event.name} failed: {event.error}"
        case events.ServerStatus(state="needs_login"):
            return f"plugbox: server {event.name} is left out: {event.error}"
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
