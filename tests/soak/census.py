"""What one worker holds of the machine. Other workers' sandboxes and cgroups are never counted."""

import os
import re
from contextlib import suppress
from pathlib import Path

from plugbox.sandbox.bubblewrap.cgroups import Hierarchy


def children(pid):
    found = []
    for file in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += map(int, file.read_text().split())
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


def cgroups(pid):
    name = f"plugbox-{os.stat('/proc/self/ns/pid').st_ino}-{pid}-*"
    return [folder for parent in set(Hierarchy().parents.values()) for folder in parent.glob(name)]


def resident_kib(pid):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def census(worker):
    """The figures that must come back exactly."""
    pid, files = worker.process.pid, [path for path in worker.home.rglob("*") if path.is_file()]
    return {
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "processes": len(descendants(pid)),
        "mounts": sum(str(worker.home) in line for line in Path(f"/proc/{pid}/mounts").read_text().splitlines()),
        "mount namespaces": len({os.readlink(link) for link in Path(f"/proc/{pid}/task").glob("*/ns/mnt")}),
        "cgroups": len(cgroups(pid)),
        "files and folders": len(list(worker.home.rglob("*"))),
        "bytes on disk": sum(file.stat().st_size for file in files),
    }
