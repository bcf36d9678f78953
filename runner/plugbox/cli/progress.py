"""Live progress on a terminal while servers start."""

import asyncio
import sys
import time
from typing import Any

from plugbox.sessions.session import Session
from plugbox.text import printable

#: Servers that are ready sooner than this are not worth a display, nor the import of one.
_PATIENCE = 0.3


async def wait_for_servers(session: Session) -> None:
    """Return once each server is ready or has failed."""
    began = time.monotonic()
    settled = asyncio.ensure_future(session.settled())
    try:
        if sys.stderr.isatty() and not (await asyncio.wait([settled], timeout=_PATIENCE))[0]:
            await _display(session, settled, began)
        await settled
    finally:
        settled.cancel()


async def _display(session: Session, settled: asyncio.Future[Any], began: float) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.table import Table
    from rich.text import Text

    spinner = Spinner("dots", style="cyan")
    marks = {"ready": Text("✓", "green"), "failed": Text("✗", "red")}
    with Live(console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False) as live:
        while not settled.done():
            table = Table.grid(padding=(0, 1))
            for server in session.report().servers:
                waited = f" {time.monotonic() - began:.0f} s" if server.state == "starting" else ""
                name = Text(printable(server.name))
                table.add_row(marks.get(server.state, spinner), name, Text(server.state + waited, "dim"))
            live.update(table, refresh=True)
            await asyncio.wait([settled], timeout=0.1)
