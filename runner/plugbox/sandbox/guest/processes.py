"""Starts, signals and reaps the sandbox's processes."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` imports `enum`.
import fcntl
import os
import resource
import sys
import time

from plugbox.sandbox.guest.boot import install
from plugbox.sandbox.guest.channels import Forwarder, Receiver, small_pipe
from plugbox.sandbox.guest.loop import EventLoop
from plugbox.sandbox.guest.programs import enter, locate
from plugbox.sandbox.guest.system import pids, send_signal
from plugbox.sandbox.guest.wire import EXITED, NUMBER

# Linux ignores RLIMIT_LOCKS, yet every descendant inherits it, through `setsid`, a double fork and a
# cleared environment. So its value marks a process tree.
_MARK = 10
_FIRST_MARK = 1 << 32


def _marked(mark: int) -> set[int]:
    found = set()
    for pid in pids():
        try:
            if resource.prlimit(pid, _MARK)[0] == mark:
                found.add(pid)
        except OSError:
            continue
    return found


def cpu_time(_: int) -> int:
    """The nanoseconds for which the living programs have run. While that stands still, they change nothing."""
    total = 0
    for pid in pids():
        try:
            total += time.clock_gettime_ns(~pid << 3 | 2)  # As `clock_getcpuclockid` numbers it.
        except OSError:
            total += time.monotonic_ns()  # It has just ended, or its clock is hidden.
    return total % (1 << 63)


def _offer_to_oom_killer(pid: int) -> None:
    """When memory runs out, the kernel should end a program rather than the guest."""
    try:
        with open(f"/proc/{pid}/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"500")
    except OSError:
        return


def _run_job(modules: list[tuple[str, bytes, bytes, bytes]], name: str, arguments: tuple[object, ...]) -> int:
    try:
        install(modules)
        with open(0, "rb", 1 << 16) as source, open(1, "wb", 1 << 16) as sink:
            getattr(sys.modules[modules[-1][0]], name)(source, sink, *arguments)
    except BaseException as error:
        os.write(2, (str(error) or repr(error)).encode(errors="replace"))
        return min(error.errno or 255, 255) if isinstance(error, OSError) else 255
    return 0


class Processes:
    """The guest's children. Each has two channels: its number carries stdin and stdout, and the next one stderr."""

    def __init__(self, loop: EventLoop, endpoints: dict[int, Receiver]) -> None:
        self._loop, self._endpoints = loop, endpoints
        self._numbers: dict[int, int] = {}
        wake, alarm = small_pipe()
        for fd in wake, alarm:
            os.set_blocking(fd, False)
        # Process 1 gets only those signals of its own sandbox that it handles, so it handles no other.
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        loop.watch(wake, lambda: self._reap(wake))

    def spawn(
        self, number: int, argv: list[str], env: dict[str, str], cwd: str, within: str | None, terminal: bool
    ) -> int:
        enter(cwd, within)
        program, argv = locate(argv, env.get("PATH", ""))
        theirs = self._connect(number, terminal)
        actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(theirs)]
        if terminal:  # Opening it, as the leader of a new session, makes it the controlling terminal.
            actions = [(os.POSIX_SPAWN_OPEN, fd, os.ttyname(theirs[0]), os.O_RDWR, 0) for fd in range(3)]
        unmarked = resource.getrlimit(_MARK)
        try:
            resource.setrlimit(_MARK, (_FIRST_MARK + number, unmarked[1]))
            defaults = (_signal.SIGPIPE, _signal.SIGXFSZ)
            pid = os.posix_spawn(program, argv, env, file_actions=actions, setsid=True, setsigdef=defaults)
        finally:
            resource.setrlimit(_MARK, unmarked)
            for fd in theirs:
                os.close(fd)
        _offer_to_oom_killer(pid)
        self._numbers[pid] = number
        return pid

    def job(
        self, number: int, modules: list[tuple[str, bytes, bytes, bytes]], name: str, arguments: tuple[object, ...]
    ) -> int:
        """Run a function in a fork, so that slow file work never holds up the channels."""
        theirs = self._connect(number, terminal=False)
        try:
            if not (pid := os.fork()):
                try:
                    _signal.set_wakeup_fd(-1)
                    for target, fd in enumerate(theirs):
                        os.dup2(fd, target)
                    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
                    os._exit(_run_job(modules, name, arguments))
                finally:
                    os._exit(255)
        finally:
            for fd in theirs:
                os.close(fd)
        self._numbers[pid] = number
        return pid

    def signal(self, number: int, signal: int) -> None:
        """Signal the process and its group; SIGKILL reaches its whole tree. Number 0 means every process."""
        if not number:
            return send_signal(-1, signal)
        for pid in [pid for pid, its in self._numbers.items() if its == number]:
            send_signal(-pid if os.getpgid(pid) == pid else pid, signal)
        killed: set[int] = set()
        while signal == _signal.SIGKILL and (rest := _marked(_FIRST_MARK + number) - killed):
            killed |= rest
            for pid in rest:
                send_signal(pid, signal)
        return None

    def resize(self, number: int, rows: int, columns: int) -> None:
        import struct
        import termios

        if isinstance(channel := self._endpoints.get(number), Forwarder) and channel.source >= 0:
            fcntl.ioctl(channel.source, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def _connect(self, number: int, terminal: bool) -> tuple[int, int, int]:
        """Open the process's channels, and return its ends of them."""
        errors, stderr = small_pipe()
        if terminal:
            output, stdin = os.openpty()
            feed, stdout = os.dup(output), os.dup(stdin)
        else:
            (stdin, feed), (output, stdout) = small_pipe(), small_pipe()
        self._endpoints[number] = Forwarder(self._loop, number, output, feed)
        self._endpoints[number + 1] = Forwarder(self._loop, number + 1, errors, -1)
        return stdin, stdout, stderr

    def _reap(self, wake: int) -> None:
        os.read(wake, 4096)
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if number := self._numbers.pop(pid, 0):
                self._loop.send(EXITED, number, NUMBER.pack(os.waitstatus_to_exitcode(status)))
