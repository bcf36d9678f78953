"""Ways to own and to wait for tasks, where asyncio's own are not enough."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from plugbox.log import log

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")


class Tasks:
    """Owns background tasks. Unlike a task group, it logs one task's failure, and leaves the others running."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def aclose(self) -> None:
        """Cancel every task but the caller's, and wait until each has ended."""
        while others := self._running - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("task_failed", exc_info=error)


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A task group that raises its first failure as it is. Callers catch an error, and not a group that holds one."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


async def within(seconds: float | None, work: Awaitable[object]) -> bool:
    """Whether `work` ends in time; else it is cancelled. Python 3.11's `wait_for` can swallow a cancellation."""
    try:
        async with asyncio.timeout(seconds):
            await work
    except TimeoutError:
        return False
    return True


async def in_spare_thread(work: Callable[..., T], *arguments: object) -> T:
    """For blocking work that may take long, or must not wait for such work. It never queues.

    `asyncio.to_thread` has only a few threads, which every session needs.
    """
    return await asyncio.get_running_loop().run_in_executor(_spare_threads(), work, *arguments)


@cache
def _spare_threads() -> "Executor":
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(1 << 16, "plugbox-spare")  # A thread is made only when none is idle.


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Finish bounded clean-up even if the caller is cancelled meanwhile; the cancellation follows it."""
    task = asyncio.create_task(work)
    cancelled: asyncio.CancelledError | None = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    result = task.result()
    if cancelled:
        raise cancelled
    return result
