"""Measures a sandbox's memory from outside, where no cgroup does."""

import os
import re
from contextlib import suppress

from plugbox.sandbox.layout import ALL_PROCESSES, SCRATCH, VIEWS

_IN_MEMORY = ("/tmp", "/dev", SCRATCH, VIEWS)
_PROPORTIONAL = re.compile(rb"(?m)^(?:Pss_Anon|Pss_Shmem|SwapPss): +(\d+)")
_RESIDENT = re.compile(rb"(?m)^(?:RssAnon|RssShmem|VmSwap):\s+(\d+)")


def used(guest: int, limit: int) -> int:
    """Bytes that the kernel cannot reclaim: the processes' own, and files in memory.

    The paths are mount points on the sandbox's read-only root, so nothing in it can redirect them.
    """
    root = f"/proc/{guest}/root"
    files = sum((fs.f_blocks - fs.f_bfree) * fs.f_frsize for fs in (os.statvfs(root + path) for path in _IN_MEMORY))
    pids = [f"{root}{ALL_PROCESSES}/{name}" for name in os.listdir(f"{root}{ALL_PROCESSES}") if name.isdigit()]
    rough = {pid: _sum(f"{pid}/status", _RESIDENT) for pid in pids}
    if files + sum(rough.values()) <= limit:
        return files + sum(rough.values())
    # The cheap figure counts a page once for each fork that shares it.
    return files + sum(_sum(f"{pid}/smaps_rollup", _PROPORTIONAL) or rough[pid] for pid in pids)


def _sum(path: str, fields: re.Pattern[bytes]) -> int:
    with suppress(OSError), open(path, "rb") as file:
        return 1024 * sum(map(int, fields.findall(file.read())))
    return 0
