"""Closes to the calling process, and to all that it starts, the files and processes that are not its own."""

from __future__ import annotations

import ctypes
import errno
import os
import struct

from plugbox.sandbox.layout import HOST_FOLDERS

libc = ctypes.CDLL(None, use_errno=True)

#: Everything whose path starts so is closed unless it is granted. Other folders are shared, or are read-only mounts.
PRIVATE = "/plugbox"

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_READ = 0b1101  # Execute, read a file, list a folder.
_ALL, _TRUNCATE, _CONNECT = (1 << 14) - 1, 1 << 14, 1 << 16
_SIGNALS_AND_ABSTRACT_SOCKETS = 0b11
_PLACE = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


def checked(result: int) -> int:
    """The result of a call to `libc`, or its error."""
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def version() -> int:
    """The kernel's version of Landlock, or 0. Version 1 counts as none: under it no file can move between folders."""
    found: int = libc.syscall(_CREATE_RULESET, None, 0, 1)
    return found if found > 1 else 0


def host_paths() -> list[str]:
    """Where plugins' folders are mounted at the host's own paths, which are private too. The back end links to each."""
    links = f"{PRIVATE}-folders/.host-paths"
    return [os.readlink(it.path) for it in os.scandir(links)] if os.path.isdir(links) else []


def _shared(folder: str, closed: list[str]) -> list[str]:
    """The largest folders below this one that hold nothing private."""
    found = []
    for it in os.scandir(folder):
        if it.is_dir(follow_symlinks=False) and not it.path.startswith(PRIVATE) and it.path not in closed:
            found += _shared(it.path, closed) if any(path.startswith(it.path + "/") for path in closed) else [it.path]
    return found


def restrict(version: int, writable: list[str], readable: list[str], sockets: str) -> None:
    """Of what is private, grant only the named folders that exist, and connections to the sockets in `sockets`."""
    connect = _CONNECT if version >= 9 else 0
    everything = _ALL | (_TRUNCATE if version >= 3 else 0) | connect
    attributes = struct.pack("3Q", everything, 0, _SIGNALS_AND_ABSTRACT_SOCKETS if version >= 6 else 0)
    ruleset = checked(libc.syscall(_CREATE_RULESET, attributes, len(attributes), 0))
    shared = _shared("/", host_paths())
    rights = dict.fromkeys(shared, everything & ~connect) | dict.fromkeys([*readable, "/proc"], _READ)
    rights |= dict.fromkeys(writable, everything)
    # A rule on the folder itself holds in each of its mounts, and so also at the host's path.
    for parent in (it for it in writable if it.startswith(HOST_FOLDERS) and os.path.isdir(it)):
        for it in os.scandir(parent):
            rights[it.path] = _READ if os.statvfs(it.path).f_flag & os.ST_RDONLY else everything
    for path, allowed in (rights | {sockets: _READ | connect}).items():
        try:
            folder = os.open(path, _PLACE)
        except FileNotFoundError:
            continue
        except NotADirectoryError:
            raise OSError(errno.ENOTDIR, f"{path} is a link or a file; remove it with `plugbox exec`") from None
        checked(libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, folder), 0))
        os.close(folder)
    checked(libc.syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)
