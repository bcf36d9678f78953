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
TAIL_CHARACTERS = 2000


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

    def __init__(self, logs: Path, server: str, redact: Callable[[str], str], log: Log) -> None:
        self._path = _path(logs, server)
        self._redact = redact
        self._log = log
        self._unwritable = False
        self._ration = Ration()
        self._unwritten = bytearray()
        self._writer: asyncio.Task[None] | None = None
        #: The end of what the present run has written.
        self.tail = ""

    def clean(self, text: str) -> str:
        """Untrusted text, fit to be shown."""
        return self._redact(printable(text.replace("\r\n", "\n").replace("\r", "\n")))

    async def write(self, lines: bytes) -> None:
        """Append lines. This waits while much is unwritten, which slows down a server that floods."""
        if len(lines) > 4 * LINE_BYTES:
            lines = b"[plugbox] Left out %d bytes.\n" % len(lines)
        self._unwritten += lines
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_all())
        if len(self._unwritten) > LINE_BYTES // 2:
            await self.flush()

    async def flush(self) -> None:
        if self._writer:
            await asyncio.wait([self._writer])

    async def _write_all(self) -> None:
        while True:
            began = thread_time()
            text, self._unwritten = self.clean(self._unwritten.decode(errors="replace")), bytearray()
            self.tail = (self.tail + text)[-TAIL_CHARACTERS:]
            await self._ration.charge(thread_time() - began)
            try:
                await asyncio.to_thread(_append, self._path, text.encode())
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
