"""`plugbox mcp`"""

import argparse
import asyncio
import select

from plugbox.cli.opening import add_session_flags, open_session, run_async
from plugbox.cli.stdio import Stdio
from plugbox.errors import ServerFailed


class _Caller(Stdio):
    """The client's two pipes."""

    def __init__(self) -> None:
        super().__init__()
        self._input_ended = asyncio.Event()

    async def read(self) -> bytes:
        if not (data := await super().read()):
            self._input_ended.set()
        return data

    async def gone(self) -> None:
        """Wait until nobody is left to take the last answers. asyncio cannot wait for a hang-up alone."""
        await self._input_ended.wait()
        hangup = select.poll()
        hangup.register(1, select.POLLHUP)
        while not hangup.poll(0):
            await asyncio.sleep(0.5)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("server", metavar="SERVER")
    add_session_flags(parser)


def run(options: argparse.Namespace) -> int:
    return run_async(_serve(options))


async def _serve(options: argparse.Namespace) -> int:
    async with open_session(options, start=[options.server]) as session, session.using() as live:
        from plugbox.relay.pump import pump

        caller, client = _Caller(), live.servers.connect(options.server)

        def failure() -> str | None:
            return next(
                (it.error if it.state == "failed" else None for it in live.servers.statuses()), "it was stopped."
            )

        async def end_with_the_server() -> None:
            """A client knows what to do about a server that exits, and not about one that refuses everything."""
            while not (failure() or live.sandbox.cause):
                await live.servers.changed()
            client.end_after_answering()

        async def end_with_the_caller() -> None:
            await caller.gone()
            client.close()

        async with asyncio.TaskGroup() as group:
            watching = group.create_task(end_with_the_server()), group.create_task(end_with_the_caller())
            await pump(caller, client)
            for task in watching:
                task.cancel()
        live.sandbox.check()
        if cause := failure():
            raise ServerFailed(f"The MCP server {options.server!r} failed: {cause}", server=options.server)
    return 0
