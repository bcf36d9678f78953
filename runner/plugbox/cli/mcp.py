"""`plugbox mcp`"""

import argparse
import asyncio

from plugbox.cli.opening import add_session_flags, open_session, run_async
from plugbox.cli.stdio import Stdio
from plugbox.errors import ServerFailed


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("server", metavar="SERVER")
    add_session_flags(parser)


def run(options: argparse.Namespace) -> int:
    return run_async(_serve(options))


async def _serve(options: argparse.Namespace) -> int:
    async with open_session(options, start=[options.server]) as session, session.using() as live:
        from plugbox.servers.pump import pump

        client = live.servers.connect(options.server)
        failure: str | None = None

        async def end_with_the_server() -> None:
            """A client knows what to do about a server that exits, and not about one that refuses everything."""
            nonlocal failure
            while not (failure := next((it.error for it in live.servers.statuses()), "it has been stopped.")):
                await live.servers.changed()
            client.end_after_answering()

        async with asyncio.TaskGroup() as group:
            watching = group.create_task(end_with_the_server())
            await pump(Stdio(), client)
            watching.cancel()
        live.sandbox.check()
        if failure:
            raise ServerFailed(f"The MCP server {options.server!r} failed: {failure}", server=options.server)
    return 0
