"""Live progress on a terminal while servers are installed and started."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from plugbox.sessions.session import Session
from plugbox.text import printable

T = TypeVar("T")
#: Each server's name, and one word for how it stands.
Rows = Callable[[], Iterable[tuple[str, str]]]

#: Work that is done sooner than this is not worth a display, nor the import of one.
_PATIENCE = 0.3


async def wait_for_servers(session: Session) -> None:
    """Return once each server is ready or has failed."""

    def rows() -> list[tuple[str, str]]:
        return [(server.name, server.activity or server.state) for server in session.report().servers]

    await with_progress(session.settled(), rows)


async def with_progress(work: Awaitable[T], rows: Rows) -> T:
    """Return the result of `work`, and meanwhile show the rows if stderr is a terminal."""
    began, task = time.monotonic(), asyncio.ensure_future(work)
    try:
        if sys.stderr.isatty() and not (await asyncio.wait([task], timeout=_PATIENCE))[0]:
            await _display(rows, task, began)
        return await task
    finally:
        task.cancel()
        await asyncio.wait([task])


async def _display(rows: Rows, task: asyncio.Future[Any], began: float) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.table import Table
    from rich.text import Text

    spinner = Spinner("dots", style="cyan")
    marks = {"ready": Text("✓", "green"), "prepared": Text("✓", "green"), "failed": Text("✗", "red")}
    marks["needs_login"] = Text("!", "yellow")
    with Live(console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False) as live:
        while not task.done():
            table = Table.grid(padding=(0, 1))
            for name, state in rows():
                waited = "" if state in marks else f" {time.monotonic() - began:.0f} s"
                table.add_row(marks.get(state, spinner), Text(printable(name)), Text(state + waited, "dim"))
            live.update(table, refresh=True)
            await asyncio.wait([task], timeout=0.1)
