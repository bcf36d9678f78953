"""Runs coroutines for a link, which itself has only callbacks."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

from plugbox_bridge.loop import Callback, Loop


class Tasks:
    """The tasks that run a link's coroutines, on the current asyncio loop."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def spawn(self, work: Callable[[], Awaitable[object]], then: Callable[[object], None]) -> None:
        """Call back later with the result of `work`, or with its exception."""

        async def run() -> None:
            await asyncio.sleep(0)  # An eager task factory would otherwise call back from within the caller.
            try:
                outcome = await work()
            except Exception as error:
                outcome = error
            then(outcome)

        self._running.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._running.discard)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def wait(self) -> None:
        """A token's refresh stores its result before it ends, even when cancelled."""
        if self._running:
            await asyncio.wait(self._running)


class AsyncThread:
    """An asyncio loop on a thread of its own, which calls back on a loop that is not asyncio's."""

    def __init__(self, loop: Loop) -> None:
        self._asyncio, self._tasks, self._stopping = asyncio.new_event_loop(), Tasks(), asyncio.Event()
        self._done: deque[Callback] = deque()
        self._wakeups, self._wake = os.pipe()
        loop.add_reader(self._wakeups, self._call_back)
        self._thread = threading.Thread(target=self._asyncio.run_until_complete, args=(self._run(),))
        self._thread.start()

    def spawn(self, work: Callable[[], Awaitable[object]], then: Callable[[object], None]) -> None:
        self._asyncio.call_soon_threadsafe(self._tasks.spawn, work, partial(self._hand_over, then))

    def close(self) -> None:
        self._asyncio.call_soon_threadsafe(self._stopping.set)
        self._thread.join()
        self._asyncio.close()

    async def _run(self) -> None:
        await self._stopping.wait()
        self._tasks.cancel()
        await self._tasks.wait()

    def _hand_over(self, then: Callable[[object], None], outcome: object) -> None:
        self._done.append(partial(then, outcome))
        os.write(self._wake, b".")

    def _call_back(self) -> None:
        os.read(self._wakeups, 4096)
        while self._done:
            self._done.popleft()()
