"""What a server wrote to stderr: a bounded file for `plugbox logs`, and the tail that a report shows."""

import asyncio
import fcntl
import hashlib
import os
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from time import thread_time

from plugbox.errors import ServerNotFound
from plugbox.log import Log
from plugbox.pacing import Ration
from plugbox.state import private_folder
from plugbox.text import printable

#: A file that has grown to twice this is cut back to it.
KEPT_BYTES = 1 << 20
LINE_BYTES = 64 << 10
#: How much of the start and of the end of a run's output a report shows.
HEAD_CHARACTERS, TAIL_CHARACTERS = 600, 2000
_GAP = "\n[…]\n"


def _path(logs: Path, server: str) -> Path:
    """The log's path. It holds a digest, because a package can give its server any name."""
    digest = hashlib.sha256(server.encode(errors="replace")).hexdigest()[:16]
    return logs / f"{re.sub(r'[^A-Za-z0-9_-]', '_', server[:40])}.{digest}.log"


def read_log(logs: Path, server: str) -> str:
    """The end of what a server has written in a session. This blocks."""
    try:
        with _path(logs, server).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        raise ServerNotFound(f"No server named {server!r} has been started in this session.", server=server) from None


def _append(path: Path, data: bytes) -> None:
    private_folder(path.parent)
    with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size = file.seek(0, os.SEEK_END)
        if size + len(data) > 2 * KEPT_BYTES:
            file.seek(max(0, size - KEPT_BYTES))
            data = (file.read() + data)[-KEPT_BYTES:].partition(b"\n")[2]
            file.truncate(0)
        file.write(data)


class ServerLog:
    """Writes one server's log. It takes whole lines, so that no secret is cut in two before it is redacted."""

    def __init__(self, logs: Path | None, server: str, redact: Callable[[str], str], log: Log) -> None:
        """With no `logs` folder, the end of the output waits in memory for `keep_in`."""
        self._server, self._path = server, _path(logs, server) if logs else None
        self._waiting: bytes | None = None
        self._redact = redact
        self._log = log
        self._unwritable = False
        self._ration = Ration()
        self._unwritten = bytearray()
        self._writer: asyncio.Task[None] | None = None
        #: The start and the end of what the present run has written.
        self.tail = ""

    def clean(self, text: str) -> str:
        """Untrusted text, fit to be shown."""
        return self._redact(printable(text.replace("\r\n", "\n").replace("\r", "\n")))

    async def write(self, lines: bytes) -> None:
        """Append lines. This waits while much is unwritten, which slows down a server that floods."""
        if len(lines) > 4 * LINE_BYTES:
            lines = b"[plugbox] Left out %d bytes.\n" % len(lines)
        self._unwritten += lines
        self._start_writer()
        if len(self._unwritten) > LINE_BYTES // 2:
            await self.flush()

    async def note_kill(self, signal: str) -> None:
        """Record that the server did not end when its stdin closed. SIGKILL may have cut a write short."""
        (self._log.warning if signal == "SIGKILL" else self._log.info)("server_killed", signal=signal)
        await self.flush()
        tail = self.tail
        await self.write(f"[plugbox] It did not exit when its stdin closed, and was ended by {signal}.\n".encode())
        await self.flush()
        self.tail = tail  # A report quotes only the server's own words.

    def keep_in(self, logs: Path) -> None:
        """Write to this folder from now on, starting with what has waited in memory."""
        self._path = _path(logs, self._server)
        if self._waiting is not None:
            self._start_writer()

    def _start_writer(self) -> None:
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_all())

    async def flush(self) -> None:
        if self._writer:
            await asyncio.wait([self._writer])

    async def _write_all(self) -> None:
        while True:
            began = thread_time()
            text, self._unwritten = self.clean(self._unwritten.decode(errors="replace")), bytearray()
            self.tail += text
            if len(self.tail) > HEAD_CHARACTERS + len(_GAP) + TAIL_CHARACTERS:
                self.tail = self.tail[:HEAD_CHARACTERS] + _GAP + self.tail[-TAIL_CHARACTERS:]
            await self._ration.charge(thread_time() - began)
            data, self._waiting = (self._waiting or b"") + text.encode(), None
            try:
                if self._path:
                    await asyncio.to_thread(_append, self._path, data)
                else:
                    self._waiting = data[-LINE_BYTES:]
            except OSError as error:
                if not self._unwritable:
                    self._log.warning("server_log_unwritable", error=str(error))
                self._unwritable = True
            if not self._unwritten:
                return

    async def follow(self, read: Callable[[], Awaitable[bytes]]) -> None:
        """Copy a stream until it ends."""
        partial, skipping = b"", False
        while chunk := await read():
            for data in (chunk[start : start + LINE_BYTES] for start in range(0, len(chunk), LINE_BYTES)):
                if skipping:
                    _, found, data = data.partition(b"\n")
                    skipping = not found
                lines, found, partial = (partial + data).rpartition(b"\n")
                if len(partial) > LINE_BYTES:
                    found += b"[plugbox] Left out a line of more than %d bytes.\n" % LINE_BYTES
                    partial, skipping = b"", True
                if found:
                    await self.write(lines + found)
        if partial:
            await self.write(partial + b"\n")
