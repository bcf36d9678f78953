"""The guest's entry point: it serves the worker's requests until the stream closes."""

from __future__ import annotations

import marshal
import os
import resource

from plugbox.sandbox.guest.channels import Receiver
from plugbox.sandbox.guest.landlock import libc, version
from plugbox.sandbox.guest.loop import EventLoop
from plugbox.sandbox.guest.processes import Processes, cpu_time, tree_of
from plugbox.sandbox.guest.sockets import Sockets
from plugbox.sandbox.guest.wire import (
    CLOSE,
    DONE,
    FAILED,
    FIRST_ACCEPTED,
    NEEDS_HANDING_OUT,
    NEEDS_RECOVERY,
    NUMBER,
    REQUEST,
    WINDOW,
    FrameDecoder,
)
from plugbox.sandbox.layout import (
    CACHE,
    CACHES,
    CONVERSATIONS,
    DATA,
    FORMAT_1,
    FORMAT_1_CONVERSATIONS,
    HOME,
    HOMES,
    JOURNAL,
    OWN_PROJECT,
    RUN,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_PR_SET_DUMPABLE = 4
_SIGKILL = 9


def _forbid_inspection() -> None:
    """Programs share the guest's uid. This keeps them out of its memory and descriptors, the stream above all."""
    if libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("the guest cannot protect itself")


def _prepare(_: int, limits: dict[str, int]) -> int:
    for folder in HOME, CACHE, DATA, RUN:
        os.makedirs(folder, exist_ok=True)
    for name, limit in limits.items():
        kind = getattr(resource, name)
        ceiling = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if ceiling < 0 else min(limit, ceiling),) * 2)
    if os.path.lexists(JOURNAL) or (os.listdir(DATA) and not os.path.isdir(HOMES)):
        return NEEDS_RECOVERY | NEEDS_HANDING_OUT
    os.makedirs(HOMES, exist_ok=True)
    if os.path.isdir(f"{HOME}/{FORMAT_1_CONVERSATIONS}") and not os.path.isdir(f"{CONVERSATIONS}/{OWN_PROJECT}"):
        return NEEDS_HANDING_OUT
    return NEEDS_HANDING_OUT * any(os.path.isdir(f"{parent}/{FORMAT_1}") for parent in (HOMES, CACHES))


def _put(_: int, files: dict[str, bytes]) -> int:
    for path, content in files.items():
        with open(path, "xb") as file:  # A new file, so the guest never waits on a planted pipe.
            file.write(content)
    return 0


class Guest:
    """Reads frames from stdin, and hands each to an operation or a channel."""

    def __init__(self) -> None:
        self.loop = EventLoop()
        self._frames = FrameDecoder(max_payload=1 << 30)
        self._endpoints: dict[int, Receiver] = {}
        self.processes = processes = Processes(self.loop, self._endpoints)
        self._sockets = Sockets(self.loop, self._endpoints, processes.label)
        self._operations: dict[str, Callable[..., int | None]] = {
            "prepare": _prepare,
            "put": _put,
            "cpu_time": cpu_time,
            "spawn": processes.spawn,
            "job": processes.job,
            "signal": processes.signal,
            "resize": processes.resize,
            "listen": self._sockets.listen,
            "peer": lambda _, *source: tree_of(self._sockets.peer(*source)),
        }
        self.loop.watch(0, self._read)

    def _read(self) -> None:
        if not (data := os.read(0, WINDOW)):
            raise ConnectionResetError
        for kind, number, payload in self._frames.feed(data):
            if kind == REQUEST:
                self._serve(number, *marshal.loads(payload))
            elif endpoint := self._endpoints.get(number):
                endpoint.receive(kind, payload)
                if kind == CLOSE:
                    del self._endpoints[number]
                    if number > FIRST_ACCEPTED:
                        self._sockets.count(-1)

    def _serve(self, number: int, operation: str, arguments: tuple[object, ...]) -> None:
        try:
            result = self._operations[operation](number, *arguments)
        except (OSError, ValueError, OverflowError) as error:
            self.loop.send(FAILED, number, str(error).encode(errors="replace")[:4096])
        else:
            if result is not None:
                self.loop.send(DONE, number, NUMBER.pack(result))


def main() -> None:
    if os.getpid() != 1:
        raise SystemExit("the guest must be process 1 of its own PID namespace")
    _forbid_inspection()
    os.umask(0o022)
    guest = Guest()
    # The worker waits for this, so that no frame lands in the buffer from which the program was read.
    guest.loop.send(DONE, 0, NUMBER.pack(version()))
    try:
        guest.loop.run()
    except ConnectionError:
        # Kill first: as this process's pipes close, a job could take the end of its input for a whole one.
        guest.processes.signal(0, _SIGKILL)
        os._exit(0)
