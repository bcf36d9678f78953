"""Starts, signals and reaps the sandbox's processes."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` imports `enum`.
import _socket
import fcntl
import os
import resource
import struct
import sys
import time

from plugbox.sandbox.guest.boot import install
from plugbox.sandbox.guest.channels import Forwarder, Receiver, small_pipe
from plugbox.sandbox.guest.landlock import restrict
from plugbox.sandbox.guest.loop import EventLoop
from plugbox.sandbox.guest.mediation import Mediator, install_filter
from plugbox.sandbox.guest.programs import enter, locate
from plugbox.sandbox.guest.system import pids, send_signal
from plugbox.sandbox.guest.wire import DONE, EXITED, FAILED, NUMBER, OPERATOR

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Linux ignores RLIMIT_LOCKS, yet every descendant inherits it, through `setsid`, a double fork and a
# cleared environment. So its value marks a process tree. A confined program cannot change it.
_MARK = 10
_FIRST_MARK = 1 << 32
_TIOCSCTTY = 0x540E
_DESCRIPTOR = struct.Struct("i")


def tree_of(pid: int) -> int:
    """The number of the program from which the process descends. 0 for the guest and its jobs."""
    try:
        mark = resource.prlimit(pid, _MARK)[0]
    except OSError:
        return 0
    return mark - _FIRST_MARK if _FIRST_MARK < mark < 1 << 62 else 0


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


def _become_leader(number: int, terminal: bool, private: bool) -> None:
    """Begin a session and a marked tree, with the signals that Python ignores back at their defaults."""
    os.setsid()
    resource.setrlimit(_MARK, (_FIRST_MARK + number, resource.getrlimit(_MARK)[1]))
    for ignored in _signal.SIGPIPE, _signal.SIGXFSZ:
        _signal.signal(ignored, _signal.SIG_DFL)
    if terminal:
        fcntl.ioctl(0, _TIOCSCTTY, 0)
        if private:  # `/dev/pts` is shared. The session itself still has `/dev/tty`.
            os.fchmod(0, 0)


def _hand_over(report: _socket.socket, fd: int | None) -> None:
    if fd is not None:
        report.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _DESCRIPTOR.pack(fd))])


def _run_job(
    modules: list[tuple[str, bytes, bytes, bytes]],
    name: str,
    arguments: tuple[object, ...],
    identity: dict[str, Any] | None,
) -> int:
    try:
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        if identity:
            Confinement(**identity).enter()
        install(modules)
        with open(0, "rb", 1 << 16) as source, open(1, "wb", 1 << 16) as sink:
            getattr(sys.modules[modules[-1][0]], name)(source, sink, *arguments)
    except BaseException as error:
        os.write(2, (str(error) or repr(error)).encode(errors="replace"))
        return min(error.errno or 255, 255) if isinstance(error, OSError) else 255
    return 0


class Confinement:
    """What an identity may use, as the worker's `confinement.describe` says it."""

    def __init__(
        self,
        label: str,
        landlock: int,
        folders: list[str],
        writable: list[str],
        readable: list[str],
        sockets: str,
        filters: dict[str, tuple[int, bytes, dict[int, str]]],
    ) -> None:
        self.label, self.landlock, self.writable, self.readable = label, landlock, writable, readable
        self._folders, self._sockets = folders, sockets
        self.seccomp, self.rules, self.calls = filters[os.uname().machine]

    def enter(self) -> None:
        """Make the identity's folders, and close all other private ones to the calling process."""
        for folder in self._folders:
            if not os.access(folder, os.F_OK, follow_symlinks=False):
                os.makedirs(folder, exist_ok=True)
        if self.landlock:
            restrict(self.landlock, self.writable, self.readable, self._sockets)


class Processes:
    """The guest's children. Each has two channels: its number carries stdin and stdout, and the next one stderr."""

    def __init__(self, loop: EventLoop, endpoints: dict[int, Receiver]) -> None:
        self._loop, self._endpoints = loop, endpoints
        self._numbers: dict[int, int] = {}
        #: Whom each tree of processes runs as, by its number.
        self._labels: dict[int, str] = {}
        wake, alarm = small_pipe()
        for fd in wake, alarm:
            os.set_blocking(fd, False)
        # Process 1 gets only those signals of its own sandbox that it handles, so it handles no other.
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        loop.watch(wake, lambda: self._reap(wake))

    def spawn(
        self,
        number: int,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        within: str | None,
        terminal: bool,
        identity: dict[str, Any] | None,
    ) -> None:
        """Start a program. The request is answered once the child has executed it, or has said why it cannot."""
        confinement = Confinement(**identity) if identity else None
        ours, report = _socket.socketpair()

        def execute() -> int:
            try:
                _become_leader(number, terminal, private=bool(confinement))
                if confinement:
                    confinement.enter()
                enter(cwd, within)
                program, words = locate(argv, env.get("PATH", ""))
                if confinement and confinement.landlock:
                    _hand_over(report, install_filter(confinement.seccomp, confinement.rules))
                os.execve(program, words, env)
            except (OSError, ValueError) as error:
                report.send(str(error).encode(errors="replace")[:4096])
            return 127

        try:
            pid = self._fork(number, terminal, execute)
        finally:
            report.close()
        self._labels[number] = confinement.label if confinement else OPERATOR
        ours.setblocking(False)
        self._loop.watch(ours.fileno(), lambda: self._follow_start(number, pid, ours, confinement))

    def _follow_start(self, number: int, pid: int, report: _socket.socket, confinement: Confinement | None) -> None:
        try:
            said, passed, _, _ = report.recvmsg(4096, _socket.CMSG_SPACE(_DESCRIPTOR.size), _socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return
        if passed and confinement:
            listener, label = _DESCRIPTOR.unpack(passed[0][2])[0], confinement.label
            folders = confinement.writable, confinement.readable
            Mediator(self._loop, listener, confinement.calls, *folders, lambda pid: self.label(pid) == label)
            return
        self._loop.unwatch(report.fileno())
        report.close()
        if said:
            self._loop.send(FAILED, number, said)
        else:
            _offer_to_oom_killer(pid)
            self._loop.send(DONE, number, NUMBER.pack(pid))

    def job(
        self,
        number: int,
        modules: list[tuple[str, bytes, bytes, bytes]],
        name: str,
        arguments: tuple[object, ...],
        identity: dict[str, Any] | None,
    ) -> int:
        """Run a function in a fork, so that slow file work never holds up the channels."""
        return self._fork(number, False, lambda: _run_job(modules, name, arguments, identity))

    def label(self, pid: int) -> str | None:
        """Whom a program runs as. None for a job, and for a process that has ended."""
        return self._labels.get(tree_of(pid))

    def _fork(self, number: int, terminal: bool, child: Callable[[], int]) -> int:
        """Run `child` in a new process that has the channels as stdin, stdout and stderr."""
        theirs = self._connect(number, terminal)
        try:
            if not (pid := os.fork()):
                try:
                    _signal.set_wakeup_fd(-1)
                    for target, fd in enumerate((theirs[0],) * 3 if terminal else theirs):
                        os.dup2(fd, target)
                    os._exit(child())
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
        if signal == _signal.SIGKILL:
            self._labels.pop(number, None)
            killed: set[int] = set()
            while rest := {pid for pid in pids() if tree_of(pid) == number} - killed:
                killed |= rest
                for pid in rest:
                    send_signal(pid, signal)
        return None

    def resize(self, number: int, rows: int, columns: int) -> None:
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
