"""Calls to the kernel that several of the guest's modules make."""

from __future__ import annotations

import os

from plugbox.sandbox.layout import ALL_PROCESSES

PROC = ALL_PROCESSES if os.path.isdir(ALL_PROCESSES) else "/proc"


def pids() -> list[int]:
    """Every process of the sandbox but the guest."""
    return [int(name) for name in os.listdir(PROC) if name.isdigit() and name != "1"]


def send_signal(pid: int, signal: int) -> None:
    try:
        os.kill(pid, signal)
    except OSError:
        return  # It has ended already.


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]
