"""Runs in a container or a pod before the guest: it does what the engine cannot be asked to."""

import os
import sys

_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2


def check_mounts(expected: "list[tuple[str, int | None]]") -> None:
    """Each path must be a mount point, of the file with that inode. The engine mounts by name, and follows links."""
    with open("/proc/self/mountinfo", "rb") as table:
        points = {line.split(b" ")[4] for line in table}
    for path, inode in expected:
        point = os.fsencode(path)
        for special in b"\\ \t\n":
            point = point.replace(bytes([special]), b"\\%03o" % special)
        if point not in points or inode not in (None, os.lstat(path).st_ino):
            sys.exit(f"the engine mounted other files at {path} than Plugbox sees; --workspace needs a local engine")


def filter_calls(rules: bytes) -> None:
    """Add a seccomp filter to the engine's own."""
    import ctypes

    code = ctypes.create_string_buffer(rules)
    program = (ctypes.c_size_t * 2)(len(rules) // 8, ctypes.addressof(code))
    if ctypes.CDLL(None).prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, 0, 0):
        sys.exit("the runtime takes no seccomp filter, as when the image is for another processor")
