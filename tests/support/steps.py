"""Counts how much work is done without giving the event loop back. A slow machine only lowers the count."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import patch


@asynccontextmanager
async def calls_per_step(owner, name):
    """Yields a list, which gets the number of calls of that function in each step of the loop that has any."""
    counts, real, now = [], getattr(owner, name), 0

    def counting(*arguments):
        nonlocal now
        now += 1
        return real(*arguments)

    async def step():
        nonlocal now
        while True:
            await asyncio.sleep(0)
            if now:
                counts.append(now)
                now = 0

    stepping = asyncio.create_task(step())
    try:
        with patch.object(owner, name, counting):
            yield counts
            await asyncio.sleep(0)
    finally:
        stepping.cancel()
