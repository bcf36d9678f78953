"""Owns the worker's tasks that outlast the request which starts them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio

from plugbox.log import log

Start = Callable[[Callable[[], Awaitable[object]]], None]


@asynccontextmanager
async def background() -> AsyncIterator[Start]:
    """Gives a function that starts a task. A task's failure is logged, and leaving the block cancels them all."""

    async def run(work: Callable[[], Awaitable[object]]) -> None:
        try:
            await work()
        except Exception as error:
            log.error("task_failed", exc_info=error)

    try:
        async with anyio.create_task_group() as group:

            def start(work: Callable[[], Awaitable[object]]) -> None:
                group.start_soon(run, work)

            yield start
            group.cancel_scope.cancel()
    except ExceptionGroup as failure:  # It can only be the block's own.
        raise failure.exceptions[0] from None
