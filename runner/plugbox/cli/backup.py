"""`plugbox backup`: saves a whole deployment as one file, or restores it."""

import argparse
import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import IO

import httpx2
from msgspec.structs import replace

from plugbox.api.http.access import find_token
from plugbox.api.http.tls import load_tls
from plugbox.api.routes.backup import BACKUP
from plugbox.cli.opening import add_sandbox_flags, run_async, settings_for
from plugbox.cli.output import add_json_flag, print_json
from plugbox.errors import InvalidInput, PlugboxError, SessionNotFound
from plugbox.sessions.runner import Runner
from plugbox.settings import Settings
from plugbox.state import nameless_file, private_folder, replacing
from plugbox.text import printable
from plugbox.worker.backup.restoring import restore
from plugbox.worker.backup.saving import save
from plugbox_bridge.urls import authority

#: A checkpoint may take 30 minutes to make.
_TIMEOUT = httpx2.Timeout(2000, connect=10)
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    saving = actions.add_parser("save", help="save the store, the state folder and every session; workers may run")
    saving.add_argument("--port", type=int, metavar="N", help="the worker's port, if the settings do not have it")
    restoring = actions.add_parser("restore", help="fill an empty deployment; then restart its workers")
    for action, act, stream in (saving, _save, "stdout"), (restoring, _restore, "stdin"):
        action.add_argument("file", metavar="FILE", help=f"a zip file, or - for {stream}")
        action.set_defaults(action=act)
        add_json_flag(action)
        add_sandbox_flags(action)


def run(options: argparse.Namespace) -> int:
    settings = settings_for(options)
    # The worker's image, so that no other is built.
    settings = replace(settings, docker=replace(settings.docker, agents=True))

    async def act() -> int:
        async with Runner(settings, exclusive=True, keep_plans=False) as runner, AsyncExitStack() as stack:
            status: int = await options.action(runner, options, stack)
            return status

    return run_async(act())


async def _save(runner: Runner, options: argparse.Namespace, stack: AsyncExitStack) -> int:
    output: IO[bytes] = sys.stdout.buffer
    if options.file != "-":
        if (path := Path(options.file).resolve()).is_relative_to(runner.settings.home.resolve()):
            raise InvalidInput("Save the backup outside the state folder, which it holds a copy of.")
        if not path.parent.is_dir() or (path.exists() and not path.is_file()):
            raise InvalidInput(f"{options.file} must be a regular file, in a folder that exists.")
        output = stack.enter_context(replacing(path))
    elif options.json or output.isatty():
        raise InvalidInput("With `-` the backup goes to stdout, so that can be no terminal, and takes no --json.")
    saved = await save(runner, output, partial(_ask_worker, runner.settings, options.port))
    if options.json:
        print_json(saved._asdict())
    else:
        for session_id, reason in saved.left_out.items():
            print(f"plugbox: the backup lacks session `{session_id}`: {printable(reason)}", file=sys.stderr)
        print(f"Sessions saved: {saved.sessions}", file=sys.stderr)
    return 1 if saved.left_out else 0


async def _ask_worker(settings: Settings, port: int | None, session_id: str) -> AsyncIterator[bytes]:
    """The worker on this machine passes the request on, if another runs the session."""
    tls, host = load_tls(settings.worker), settings.worker.host
    origin = f"{'https' if tls else 'http'}://{authority(_LOOPBACK_OF.get(host, host), port or settings.worker.port)}"
    headers = {"Authorization": f"Bearer {find_token(settings)}", "Host": "localhost"}
    extensions = {"sni_hostname": tls.peer_name} if tls and tls.peer_name else {}
    try:
        async with (
            httpx2.AsyncClient(verify=tls.client if tls else True, timeout=_TIMEOUT, trust_env=False) as client,
            client.stream("GET", f"{origin}{BACKUP}/{session_id}", headers=headers, extensions=extensions) as answer,
        ):
            if not answer.is_success:
                said = (await answer.aread()).decode(errors="replace")[:500]
                failure = SessionNotFound if f'"{SessionNotFound.code}"' in said else PlugboxError
                raise failure(f"The worker answered {answer.status_code}: {said}")
            async for piece in answer.aiter_raw():
                yield piece
    except httpx2.TransportError as error:
        raise PlugboxError(f"It is in use, and no worker at {origin} gave its checkpoint: {error}.") from None


async def _restore(runner: Runner, options: argparse.Namespace, stack: AsyncExitStack) -> int:
    try:
        file: IO[bytes] = sys.stdin.buffer if options.file == "-" else stack.enter_context(open(options.file, "rb"))  # noqa: SIM115
    except OSError as error:
        raise InvalidInput(f"{options.file} cannot be read: {error.strerror}.") from None
    if not file.seekable():  # A zip file's index is at its end.
        spool = await stack.enter_async_context(nameless_file(private_folder(runner.settings.home)))
        shutil.copyfileobj(file, spool)
        file = spool
    count = await restore(runner, file)
    if options.json:
        print_json({"sessions": count})
    else:
        print(f"Sessions restored: {count}", file=sys.stderr)
    return 0
