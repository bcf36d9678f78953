"""Stops every other process of the sandbox, so that its files hold still."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import time

from plugbox.sandbox.guest.system import PROC, pids, send_signal

_PATIENCE_SECONDS = (0.25, 1, 4, 25)


def freeze() -> None:
    """Return once every thread has stopped. The worker thaws, since this job may be killed."""
    for patience in _PATIENCE_SECONDS:
        deadline, pause = time.monotonic() + patience, 0.0002
        while time.monotonic() < deadline:
            send_signal(-1, _signal.SIGSTOP)
            if not any(map(_is_running, set(pids()) - {os.getpid()})):
                return
            time.sleep(pause := min(2 * pause, 0.02))  # Only a parent is told when a process stops.
        # A process in `vfork` cannot stop while its child is stopped.
        send_signal(-1, _signal.SIGCONT)
        time.sleep(0.02)
    raise OSError("a process of the sandbox would not hold still")


def _is_running(pid: int) -> bool:
    try:
        for thread in os.listdir(f"{PROC}/{pid}/task"):
            with open(f"{PROC}/{pid}/task/{thread}/stat", "rb", 0) as file:
                if file.read(4096).rpartition(b") ")[2][:1] not in b"TtZX":
                    return True
    except (FileNotFoundError, ProcessLookupError):
        return os.path.exists(f"{PROC}/{pid}")
    return False
