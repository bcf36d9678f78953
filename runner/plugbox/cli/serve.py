"""`plugbox serve`: runs the HTTP worker."""

import argparse
import asyncio
import gc
import os
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from typing import get_args

import uvloop
from msgspec.structs import replace

from plugbox import log
from plugbox.api.app import build_app
from plugbox.api.http.access import find_token, token_file
from plugbox.api.monitoring import counting_sessions
from plugbox.api.server import listen, serve
from plugbox.api.service import Service
from plugbox.api.tracing import traced
from plugbox.cli import network
from plugbox.cli.output import print_json
from plugbox.errors import InvalidInput
from plugbox.sessions.runner import Runner
from plugbox.settings import BackendName, Settings
from plugbox.worker.retention import keep_sweeping
from plugbox.worker.worker import open_worker
from plugbox_bridge.urls import authority

_POOL_SIZE = 4
_OPEN_FILES = 1 << 16
_THREADS = 64
#: Each collection stops every session. At the threshold that suits a command's start, that is for 20 ms and more.
_YOUNG_OBJECTS = 1000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", metavar="H", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=_port, metavar="N", help="the port; 0 picks a free one (default: 8080)")
    parser.add_argument("--sandbox", choices=get_args(BackendName), help="the back end")
    network.add_flags(parser)


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 65536):
        raise argparse.ArgumentTypeError("give a number from 0 to 65535")
    return int(text)


def _settings(options: argparse.Namespace) -> Settings:
    if options.grant_env:
        raise InvalidInput("A worker grants a variable to a package's digest, in the settings' [[grants.env]].")
    settings = network.apply_flags(options, Settings.load(), [])
    worker = settings.worker
    return replace(
        settings,
        sandbox=options.sandbox or settings.sandbox,
        pool_size=_POOL_SIZE if settings.pool_size is None else settings.pool_size,
        log_level=settings.log_level or "info",
        docker=replace(settings.docker, agents=True),
        worker=replace(
            worker, host=options.host or worker.host, port=worker.port if options.port is None else options.port
        ),
    )


def run(options: argparse.Namespace) -> int:
    # Until the server drains on it. Process 1 of a container ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    settings = _settings(options)
    log.configure(settings.log_level or "info", json=True)
    # Each sandbox and each connection takes descriptors, and the usual soft limit is 1024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        most = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
    with listen(settings) as listener:
        uvloop.run(_serve(settings, find_token(settings), listener, options.json))
    return 0


async def _serve(settings: Settings, token: str, listener: socket.socket, as_json: bool) -> None:
    def announce() -> None:
        host, port = listener.getsockname()[:2]
        url = f"{service.scheme}://{authority(host, port)}"
        kept = None if os.environ.get("PLUGBOX_TOKEN", "").strip() else str(token_file(settings))
        log.log.info("listening", url=url, sandbox=settings.sandbox)
        if as_json:
            print_json({"url": url, "token_file": kept})
        else:
            print(f"Listening on {url}; the token is in {kept or 'PLUGBOX_TOKEN'}", flush=True)
        gc.freeze()  # What has been imported stays, and each full collection would walk it again.
        gc.set_threshold(_YOUNG_OBJECTS)

    # The default is a handful of threads, which a few large packages would keep from every other session.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    async with (
        Runner(settings, exclusive=True, keep_plans=False) as runner,
        open_worker(runner) as worker,
        AsyncExitStack() as stack,
    ):
        service, routing = Service(worker), None
        worker.start(lambda: keep_sweeping(worker))
        if settings.sandbox == "kubernetes":
            from plugbox.api.cluster.routing import open_routing

            routing = await stack.enter_async_context(open_routing(service, listener.getsockname()[1]))
        stack.enter_context(counting_sessions(service))
        app = stack.enter_context(traced(build_app(service, token, routing)))
        await serve(app, service, listener, announce)
