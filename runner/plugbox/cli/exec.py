"""`plugbox exec`: run one command in a session, with this process's input, output and terminal."""

import argparse
import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from plugbox.cli.opening import add_session_flags, open_session, run_async
from plugbox.cli.output import print_json
from plugbox.cli.stdio import Stdio
from plugbox.errors import PlugboxError
from plugbox.plugins.configuration.composition import Composition
from plugbox.sandbox.channel import Channel
from plugbox.sandbox.identity import AgentIdentity, Identity, PluginIdentity
from plugbox.sandbox.layout import WORKSPACE
from plugbox.sandbox.process import Process
from plugbox.sandbox.sandbox import Sandbox
from plugbox.sessions.commands import feed, run_command
from plugbox.tasks import task_group
from plugbox.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add_session_flags(parser)
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="a program and its arguments; there is no shell")
    parser.usage = "plugbox exec [OPTION...] -- COMMAND..."


def run(options: argparse.Namespace) -> int:
    return run_async(_exec(options))


async def _exec(options: argparse.Namespace) -> int:
    # The packages are written, but no server starts: nothing could call one.
    async with open_session(options, start=[]) as session, session.using() as live:
        identity = _identity(session.composition, len(options.plugin))
        if options.json:
            done = await run_command(live.sandbox, options.command, Stdio(), None, WORKSPACE, None, identity)
            stdout, stderr = (output.decode(errors="replace") for output in (done.stdout, done.stderr))
            print_json({"status": done.status, "stdout": stdout, "stderr": stderr, "truncated": done.truncated})
            status = done.status
        else:
            status = await _run_attached(live.sandbox, options.command, identity)
    return status if status >= 0 else 128 - status


def _identity(composition: Composition, named: int) -> Identity | None:
    """With one `-p` the command runs as that plugin, with several as their agent, and with none as the operator."""
    if named > 1:
        return AgentIdentity.of(composition)
    return PluginIdentity.of(composition.plugins[-1]) if named else None


async def _run_attached(sandbox: Sandbox, command: list[str], identity: Identity | None) -> int:
    # A job in the background that touched the terminal would be stopped.
    background = _in_background()
    terminal = all(map(os.isatty, range(3))) and not background
    env = {"TERM": os.environ.get("TERM", "xterm")} if terminal else {}
    with await sandbox.spawn(command, env=env, terminal=terminal, identity=identity) as process:
        status = await attach(process, terminal=terminal, background=background)
    sandbox.check()
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL) and "memory" in (how := await sandbox.explain_exit(status)):
        print(f"plugbox: {printable(command[0])} {how}.", file=sys.stderr)
    return status


async def attach(
    process: Process, *, terminal: bool, background: bool = False, keys: AsyncIterable[bytes] | None = None
) -> int:
    """Connect a process to this one's input and output until it ends, and return its status."""
    with _raw_terminal(process) if terminal else nullcontext():
        try:
            async with task_group() as group:
                feeding = group.create_task(feed(process.stdio, b"" if background else keys or Stdio()))
                group.create_task(_show(process.stdio, Stdio(sink=1), process))
                group.create_task(_show(process.stderr, Stdio(sink=2), process))
                await process.wait()
                feeding.cancel()
                return await process.finish()
        except OSError as cause:
            raise PlugboxError(f"The command's input or output was lost: {cause}.") from None


def _in_background() -> bool:
    with suppress(OSError):  # Unless stdin is this process's own terminal.
        return os.tcgetpgrp(0) not in (0, os.getpgrp())
    return False


async def _show(channel: Channel, stdio: Stdio, process: Process) -> None:
    try:
        async for data in channel:
            stdio.write(data)
            await stdio.drain()
    except BrokenPipeError:  # As in a shell's pipeline.
        process.signal(signal.SIGPIPE)
        channel.close()


@contextmanager
def _raw_terminal(process: Process) -> Iterator[None]:
    """Pass keys and the window's size on. The program gets a terminal of the sandbox's, never this one."""
    import termios
    import tty

    def resize() -> None:
        columns, rows = os.get_terminal_size(1)
        process.resize(rows, columns)

    loop, saved = asyncio.get_running_loop(), termios.tcgetattr(0)
    resize()
    loop.add_signal_handler(signal.SIGWINCH, resize)
    tty.setraw(0)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSAFLUSH, saved)
        loop.remove_signal_handler(signal.SIGWINCH)
