"""Runs `plugbox` with its state folder on a small file system, in a mount namespace that ends with it."""

import ctypes
import os
import sys
from pathlib import Path

NEW_MOUNTS, NEW_USERS, RECURSIVE, PRIVATE = 0x20000, 0x10000000, 0x4000, 0x40000

libc, uid, gid = ctypes.CDLL(None), os.geteuid(), os.getegid()
home = Path(os.environ["PLUGBOX_HOME"])
settings = (home / "settings.toml").read_bytes()
if libc.unshare(NEW_MOUNTS | (NEW_USERS if uid else 0)):
    sys.exit("no mount namespace")
if uid:
    for name, text in ("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1"):
        Path("/proc/self", name).write_text(text)
if libc.mount(None, b"/", None, RECURSIVE | PRIVATE, None) or libc.mount(
    b"tmpfs", bytes(home), b"tmpfs", 0, b"size=32m,nr_inodes=1000,mode=700"
):
    sys.exit("no small file system")
(home / "settings.toml").write_bytes(settings)
os.dup2(os.open(home / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)  # The log's disk is full too.
os.execv(sys.argv[1], sys.argv[1:])
