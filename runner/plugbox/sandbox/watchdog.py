"""Holds the limits that no cgroup or quota does: disk always, and memory where there is no cgroup.

Measuring a sandbox is slow, so the watchdog reads two figures of the whole machine, and looks closer only when
they fall, and then only at sandboxes whose programs have run. Idle ones cost next to nothing, however many they are.
"""

import asyncio
import os
import re
import time
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

from plugbox.errors import SandboxError
from plugbox.sandbox import layout
from plugbox.sandbox.backend import out_of_memory
from plugbox.sandbox.guest import trees
from plugbox.sandbox.sandbox import Sandbox
from plugbox.settings import Settings
from plugbox.settings.section import MIB
from plugbox.tasks import Tasks, in_spare_thread

_MEMORY_TICK, _DISK_TICK = 0.2, 0.5
#: Storage may be on another disk, where no growth shows here; such a sandbox is measured this often.
_DISK_ROUND = 60
#: Below the reserve, a sandbox may still grow this much, so that its user can tidy up.
_DISK_SLACK = 16 * MIB


class Gauge:
    """Tells when a figure has fallen by `step` in all. Rises do not count, so that they hide nothing."""

    def __init__(self, value: int) -> None:
        self._value, self._fallen = value, 0

    def has_fallen(self, value: int, step: int) -> bool:
        self._fallen += max(0, self._value - value)
        self._value = value
        if fallen := self._fallen >= step:
            self._fallen = 0
        return fallen


def _free_memory() -> int:
    return 1024 * sum(map(int, re.findall(r"(?:MemAvailable|SwapFree): +(\d+)", Path("/proc/meminfo").read_text())))


class _DiskUse:
    """What is known of one sandbox's storage."""

    def __init__(self) -> None:
        self.last: int | None = None
        #: The least that it has held since the disk fell below its reserve.
        self.floor: int | None = None
        self.activity = 0
        #: Its count of starts and its CPU time when last measured, and whether those had changed at the last check.
        self.measured_at: tuple[int, int] | None = None
        self.working = False
        self.failures = 0
        self.measuring: asyncio.Task[None] | None = None


class Watchdog:
    """Measures the sandboxes that it watches, and stops one that passes a limit."""

    def __init__(self, settings: Settings) -> None:
        self._home, self._limits = settings.home, settings.limits
        self._disk: dict[Sandbox, _DiskUse] = {}
        self._memory: deque[Sandbox] = deque()
        self._tasks = Tasks()
        self._loops: dict[str, asyncio.Task[None]] = {}

    def watch(self, sandbox: Sandbox) -> None:
        self._disk[sandbox] = _DiskUse()
        if sandbox.instance.needs_memory_watch:
            self._memory.append(sandbox)
        for loop in (self._watch_disk, self._watch_memory) if self._memory else (self._watch_disk,):
            if loop.__name__ not in self._loops or self._loops[loop.__name__].done():
                self._loops[loop.__name__] = self._tasks.start(loop())

    def forget(self, sandbox: Sandbox) -> None:
        self._disk.pop(sandbox, None)
        with suppress(ValueError):
            self._memory.remove(sandbox)

    async def aclose(self) -> None:
        await self._tasks.aclose()

    async def _watch_memory(self) -> None:
        limit = self._limits.memory_bytes
        free = Gauge(_free_memory())
        while self._memory:
            await asyncio.sleep(_MEMORY_TICK)
            self._memory.rotate(2)  # A few in turn, for growth too slow to show on the gauge.
            # Measuring all takes longer the more they are, so many wait for a larger fall.
            step = min(limit // 8, max(64, len(self._memory)) * MIB)
            suspects = list(islice(self._memory, None if free.has_fallen(_free_memory(), step) else 2))
            for sandbox in await in_spare_thread(_over_memory, suspects, limit):
                sandbox.abort(f"it {out_of_memory(self._limits)}")

    def _free_disk(self) -> int:
        with suppress(OSError):
            status = os.statvfs(self._home)
            return status.f_bavail * status.f_frsize
        return self._limits.disk_reserve_bytes

    async def _watch_disk(self) -> None:
        limits = self._limits
        fine = min(limits.disk_bytes // 8, limits.disk_reserve_bytes // 8, 64 * MIB)
        free = self._free_disk()
        for_active, for_all = Gauge(free), Gauge(free)
        next_round = time.monotonic() + _DISK_ROUND
        while self._disk:
            await asyncio.sleep(_DISK_TICK)
            began, free = time.monotonic(), self._free_disk()
            room = free - limits.disk_reserve_bytes
            if due := began >= next_round:
                next_round = began + _DISK_ROUND
            # A sandbox that says nothing seldom writes, so while there is room it is asked only after a larger fall.
            everyone = for_all.has_fallen(free, max(fine, min(limits.disk_bytes, room) // 8))
            filling = for_active.has_fallen(free, fine)
            if due or everyone or filling:
                suspects = [
                    (sandbox, use)
                    for sandbox, use in self._disk.items()
                    if everyone
                    or (filling and (use.working or sandbox.activity != use.activity))
                    or (due and not sandbox.instance.stores_locally)
                ]
                await self._measure_all(suspects, short=room < 0)
                if room >= 0:
                    await asyncio.sleep(min(4 * (time.monotonic() - began), _DISK_ROUND / 4))

    async def _measure_all(self, suspects: list[tuple[Sandbox, _DiskUse]], short: bool) -> None:
        """Measure each suspect, starting with those that were active."""
        for sandbox, use in sorted(suspects, key=lambda it: not it[1].working and it[0].activity == it[1].activity):
            if use.measuring and not use.measuring.done():
                use.failures += short
                self._stop_if_unmeasurable(sandbox, use)
            else:
                use.measuring = self._tasks.start(self._examine(sandbox, use, short))
                await asyncio.wait([use.measuring], timeout=1)

    async def _examine(self, sandbox: Sandbox, use: _DiskUse, short: bool) -> None:
        try:
            starts, pulse = sandbox.starts, await sandbox.pulse()
            use.working = (starts, pulse) != use.measured_at
            if use.working:
                await self._measure(sandbox, use, short)
                use.measured_at = starts + 1, pulse  # The measuring is itself a start.
        except (SandboxError, ValueError):
            use.failures += 1
            self._stop_if_unmeasurable(sandbox, use)
        else:
            use.activity, use.failures = sandbox.activity, 0

    async def _measure(self, sandbox: Sandbox, use: _DiskUse, short: bool) -> None:
        paths = [layout.STATE] if sandbox.workspace else [layout.STATE, layout.WORKSPACE]
        while True:
            last, used = use.last, int(await sandbox.ask(trees.usage, paths, max_bytes=20))
            use.last, limit = used, self._limits.disk_bytes * (2 if sandbox.restoring or sandbox.unsettled else 1)
            if used <= limit:
                break
            # A session that is over its limit may run for as long as it shrinks.
            if last is not None and used >= last:
                sandbox.abort(f"it passed its disk limit ({limit >> 20} MiB); delete files, or raise limits.disk_bytes")
                return
            await asyncio.sleep(_DISK_TICK)
        use.floor = min(used, used if use.floor is None else use.floor) if short else used
        if used > use.floor + _DISK_SLACK:
            sandbox.abort(f"it kept writing with under {self._limits.disk_reserve_bytes >> 20} MiB of disk left")

    def _stop_if_unmeasurable(self, sandbox: Sandbox, use: _DiskUse) -> None:
        """Stop a sandbox that cannot be measured, since a plugin can kill or stop the job that measures it."""
        if use.failures >= 5:
            sandbox.abort("its use of disk could not be measured, five times in a row")


def _over_memory(sandboxes: list[Sandbox], limit: int) -> list[Sandbox]:
    over = []
    for sandbox in sandboxes:
        with suppress(OSError):  # It has just ended.
            if sandbox.instance.memory_used() > limit:
                over.append(sandbox)
    return over
