"""What one worker holds of the machine, and how to kill it. Other workers' sandboxes and cgroups are never counted."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

from plugbox.sandbox.bubblewrap.cgroups import Hierarchy
from tests.support.sandboxes import eventually


def children(pid):
    found = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                found += map(int, Path(f"/proc/{pid}/task/{thread}/children").read_text().split())
    return found


def descendants(pid):
    """Zombies included, parents before their children."""
    return [each for child in children(pid) for each in (child, *descendants(child))]


def command_line(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes().decode(errors="replace").split("\0")
    return [""]


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    return False


def sandboxes_on(worker, storages):
    """Process 1 of each of the worker's sandboxes that has one of these storages."""

    def has_one(pid):
        with suppress(OSError):
            return any(storage in Path(f"/proc/{pid}/mountinfo").read_text() for storage in storages)
        return False

    return [pid for bubblewrap in children(worker.process.pid) for pid in children(bubblewrap) if has_one(pid)]


async def kill(pid):
    """Kill a process that the test has caused, and wait until all below it have ended too. False if it was gone."""
    doomed = [pid, *descendants(pid)]
    try:
        os.kill(pid, signal.SIGKILL)
    except ProcessLookupError:
        return False
    await eventually(lambda: not any(map(is_alive, doomed)))
    return True


async def kill_and_restart(worker):
    await kill(pid := worker.process.pid)
    worker.stop(signal.SIGKILL)
    worker.start()
    await eventually(lambda: not cgroups(pid))


def cgroups(pid):
    name = f"plugbox-{os.stat('/proc/self/ns/pid').st_ino}-{pid}-*"
    return [folder for parent in set(Hierarchy().parents.values()) for folder in parent.glob(name)]


def resident_kib(pid):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def mount_namespaces(pid):
    found = set()
    for thread in os.listdir(f"/proc/{pid}/task"):
        with suppress(OSError):
            found.add(os.readlink(f"/proc/{pid}/task/{thread}/ns/mnt"))
    return found


def census(worker):
    """The figures that must come back exactly."""
    pid, entries, size = worker.process.pid, 0, 0
    for parent, folders, files in os.walk(worker.home):
        entries += len(folders) + len(files)
        for name in files:
            with suppress(FileNotFoundError):  # The worker may be removing it.
                size += os.lstat(f"{parent}/{name}").st_size
    return {
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "processes": len(descendants(pid)),
        "mounts": sum(str(worker.home) in line for line in Path(f"/proc/{pid}/mounts").read_text().splitlines()),
        "mount namespaces": len(mount_namespaces(pid)),
        "cgroups": len(cgroups(pid)),
        "files and folders": entries,
        "bytes on disk": size,
    }
