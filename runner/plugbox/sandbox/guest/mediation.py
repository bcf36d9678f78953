"""Decides the system calls of a confined program that Landlock does not cover. A seccomp filter hands them over.

A program can change a path after it was read, so no call with a path is ever let through on the strength of it.
The guest opens the file, judges what it opened, and does the work itself.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import select
import struct

from plugbox.sandbox.guest.landlock import PRIVATE, checked, host_paths, libc
from plugbox.sandbox.guest.loop import EventLoop
from plugbox.sandbox.guest.system import pids
from plugbox.sandbox.layout import HOST_FOLDERS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# From linux/seccomp.h.
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1, 8, 32
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_CONTINUE, _ADD_AND_SEND, _SYNC_WAKE_UP = 1, 2, 1
_NOTIFICATION, _RESPONSE, _DESCRIPTOR = struct.Struct("QI4xi12x6q"), struct.Struct("QqiI"), struct.Struct("Q4I")
_NOTIFY, _ALLOW = (struct.pack("HBBI", 6, 0, 0, verdict) for verdict in (0x7FC00000, 0x7FFF0000))

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_PATH_MAX = 4096
_OWN_PROCESS = {b"/proc/self/": b"", b"/proc/thread-self/": b"", b"/dev/fd/": b"fd/"}


def install_filter(seccomp: int, rules: bytes) -> int | None:
    """Filter the calling process, and return the descriptor on which its calls arrive.

    Where the guest cannot be asked, those calls are allowed: the host may read them itself, as WSL and LXD do, or
    forbid reading a child's memory. `plugbox doctor` finds that out.
    """

    def install(flags: int, program: bytes) -> int:
        code = ctypes.create_string_buffer(program)
        described = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
        return int(libc.syscall(seccomp, _SET_MODE_FILTER, flags, described))

    if _may_read_memory() and (listener := install(_NEW_LISTENER | _WAIT_KILLABLE_RECV, rules)) >= 0:
        return listener
    checked(install(0, rules.replace(_NOTIFY, _ALLOW)))
    return None


def _may_read_memory() -> bool:
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope", "rb", 0) as file:
            return int(file.read()) < 2
    except OSError:
        return True


def _int(argument: int) -> int:
    """The kernel ignores the upper half of a register that holds a C `int`."""
    return (argument + (1 << 31)) % (1 << 32) - (1 << 31)


class Mediator:
    """Answers the calls of one program and its descendants, until the last of them has ended."""

    def __init__(
        self,
        loop: EventLoop,
        listener: int,
        calls: dict[int, str],
        writable: list[str],
        readable: list[str],
        is_own: Callable[[int], bool],
    ) -> None:
        self._loop, self._listener, self._calls, self._is_own = loop, listener, calls, is_own
        closed = host_paths()
        mounts = [it.path for top in writable if top.startswith(HOST_FOLDERS) and closed for it in _entries(top)]
        mounts = [mount for mount in mounts if not os.statvfs(mount).f_flag & os.ST_RDONLY]
        own = [path for path in closed if any(os.path.samefile(path, mount) for mount in mounts)]
        self._private = (PRIVATE, "/proc/", "/dev/pts/", *(f"{path}/" for path in closed))
        self._writable = tuple(f"{folder}/" for folder in writable + own)
        self._granted = writable + readable + closed
        self._call = self._pid = 0
        self._poller = select.poll()
        self._poller.register(listener, select.POLLIN)
        libc.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)  # Only a hint, which Linux takes since 6.6.
        loop.watch(listener, self._answer)

    def _answer(self) -> None:
        events = sum(event for _, event in self._poller.poll(0))  # Receiving would block, if no call waits.
        if events & select.POLLIN:
            try:
                fcntl.ioctl(self._listener, _RECEIVE, notification := bytearray(_NOTIFICATION.size))
                self._call, self._pid, number, *arguments = _NOTIFICATION.unpack(notification)
                try:
                    error, flags = 0, getattr(self, self._calls[number])(*arguments) or 0
                except OSError as refusal:
                    error, flags = refusal.errno or errno.EPERM, 0
                fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(self._call, 0, -error, flags))
            except OSError:
                return  # The call was interrupted, or `openat` has answered it.
        elif events:
            self._loop.unwatch(self._listener)
            os.close(self._listener)

    # One method for each call, with the kernel's name and arguments.

    def chmod(self, path: int, mode: int, *_: int) -> None:
        self.fchmodat2(_AT_FDCWD, path, mode, 0)

    def fchmod(self, fd: int, mode: int, *_: int) -> None:
        self.fchmodat2(fd, 0, mode, 0)

    def fchmodat(self, folder: int, path: int, mode: int, *_: int) -> None:
        self.fchmodat2(folder, path, mode, 0)

    def fchmodat2(self, folder: int, path: int, mode: int, flags: int, *_: int) -> None:
        self._change(folder, path, flags, lambda file: os.chmod(file, mode & 0o7777))

    def truncate(self, path: int, size: int, *_: int) -> None:
        self._change(_AT_FDCWD, path, 0, lambda file: os.truncate(file, size))

    def utime(self, path: int, times: int, *_: int) -> None:
        accessed, modified = struct.unpack("2q", self._read(times, 16)) if times else (0, 0)
        self._set_times(_AT_FDCWD, path, 0, struct.pack("4q", accessed, 0, modified, 0) if times else None)

    def utimes(self, path: int, times: int, *_: int) -> None:
        self.futimesat(_AT_FDCWD, path, times)

    def futimesat(self, folder: int, path: int, times: int, *_: int) -> None:
        fields = struct.unpack("4q", self._read(times, 32)) if times else ()
        precise = [field if index % 2 == 0 else min(abs(field), 10**6) * 1000 for index, field in enumerate(fields)]
        self._set_times(folder, path, 0, struct.pack("4q", *precise) if times else None)

    def utimensat(self, folder: int, path: int, times: int, flags: int, *_: int) -> None:
        self._set_times(folder, path, flags, self._read(times, 32) if times else None)

    def openat(self, folder: int, path: int, flags: int, *_: int) -> int:
        """Open a folder above the program's own. Landlock could grant it only with all that is below it."""
        try:
            place = self._open(folder, path, follow=not flags & os.O_NOFOLLOW)
        except OSError:
            return _CONTINUE
        try:
            above = os.readlink(link := f"/proc/self/fd/{place}").rstrip("/") + "/"
            if not flags & (os.O_WRONLY | os.O_RDWR) and any(it.startswith(above) for it in self._granted):
                self._give(os.open(link, os.O_RDONLY | os.O_DIRECTORY), flags & os.O_CLOEXEC)
        finally:
            os.close(place)
        return _CONTINUE

    def kill(self, target: int, *_: int) -> int:
        """Also `tkill` and the rest, whose first argument is a process too. A negative one is a process group."""
        targets = [target] if (target := _int(target)) >= 0 else [pid for pid in pids() if _group(pid) == -target]
        if target == -1 or not all(map(self._is_own, targets)):
            os.kill(target, 0)  # For one that has ended, this is the error that programs expect.
            raise OSError(errno.EPERM, "")
        return _CONTINUE

    def _set_times(self, folder: int, path: int, flags: int, times: bytes | None) -> None:
        self._change(folder, path, flags, lambda file: checked(libc.utimensat(_AT_FDCWD, file.encode(), times, 0)))

    def _change(self, folder: int, path: int, flags: int, change: Callable[[str], object]) -> None:
        file = self._open(folder, path, follow=not flags & _AT_SYMLINK_NOFOLLOW)
        try:
            real = os.readlink(link := f"/proc/self/fd/{file}") + "/"
            if real.startswith(self._private) and not real.startswith(self._writable):
                raise OSError(errno.EPERM, "")
            change(link)
        finally:
            os.close(file)

    def _open(self, folder: int, address: int, follow: bool) -> int:
        """The file that the caller means by a descriptor, and by the path at `address` if there is one."""
        path = self._read(address, _PATH_MAX, whole=False).partition(b"\0")[0] if address else b""
        process = b"/proc/%d/" % self._pid
        for own, below in _OWN_PROCESS.items():
            if path.startswith(own):
                path = process + below + path[len(own) :]
        if not path and _int(folder) == _AT_FDCWD:
            raise OSError(errno.ENOENT, "")
        if not path.startswith(b"/"):
            start = process + (b"cwd" if _int(folder) == _AT_FDCWD else b"fd/%d" % _int(folder))
            path, follow = (start + b"/" + path, follow) if path else (start, True)
        return os.open(path, os.O_PATH if follow else os.O_PATH | os.O_NOFOLLOW)

    def _read(self, address: int, size: int, whole: bool = True) -> bytes:
        memory = os.open(f"/proc/{self._pid}/mem", os.O_RDONLY)
        try:
            data = os.pread(memory, size, address & (1 << 56) - 1)  # Arm keeps a tag in an address's top byte.
        except OSError:
            data = b""
        finally:
            os.close(memory)
        if len(data) < (size if whole else 1):
            raise OSError(errno.EFAULT, "")
        return data

    def _give(self, fd: int, flags: int) -> None:
        """Answer the call with this descriptor."""
        try:
            fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, _DESCRIPTOR.pack(self._call, _ADD_AND_SEND, fd, 0, flags))
        finally:
            os.close(fd)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    return list(os.scandir(folder)) if os.path.isdir(folder) else []


def _group(pid: int) -> int:
    try:
        return os.getpgid(pid)
    except OSError:
        return 0
