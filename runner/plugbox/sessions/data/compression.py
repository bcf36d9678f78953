"""The gzip layer of a checkpoint. It is the worker's, since ISA-L is many times as fast as a sandbox's zlib."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Iterator
from typing import IO

from isal import isal_zlib

from plugbox.errors import BadCheckpoint, StorageFull
from plugbox.sessions.data.transfer import PIECE

_GZIP = 31
_LEVEL = 1
#: A checkpoint may take this much of the disk's reserve, and the disk is looked at this often.
_DISK_STEP = 32 << 20
_INPUT = 1 << 17


class Checkpoint:
    """A finished archive, in a file of the worker that has no name. Iterating yields its bytes."""

    def __init__(self, file: IO[bytes], size: int, sha256: str) -> None:
        self._file, self.size, self.sha256 = file, size, sha256

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for start in range(0, self.size, PIECE):
            yield await asyncio.to_thread(os.pread, self._file.fileno(), PIECE, start)


class Deflater:
    """Compresses a checkpoint into a file, and hashes it. Its methods block."""

    def __init__(self, file: IO[bytes], reserve: int) -> None:
        self._file, self._reserve = file, reserve
        self._gzip = isal_zlib.compressobj(_LEVEL, wbits=_GZIP)
        self._hash, self._size = hashlib.sha256(), 0

    def add(self, data: bytes) -> None:
        self._write(self._gzip.compress(data))

    def finish(self) -> Checkpoint:
        self._write(self._gzip.flush())
        return Checkpoint(self._file, self._size, self._hash.hexdigest())

    def _write(self, data: bytes) -> None:
        self._hash.update(data)
        self._size += len(data)
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise StorageFull(f"The worker cannot store the checkpoint: {error.strerror}.") from None
        if self._size % _DISK_STEP < len(data):
            disk = os.fstatvfs(self._file.fileno())
            if disk.f_bavail * disk.f_frsize < self._reserve:
                raise StorageFull(f"The checkpoint would leave the worker under {self._reserve >> 20} MiB of disk.")


async def require_gzip(archive: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The same pieces, once the first is there and starts as gzip does."""
    if not (first := await anext(archive, b"")):
        raise BadCheckpoint("it is empty")
    if not b"\x1f\x8b".startswith(first[:2]):
        raise BadCheckpoint("it is no gzip file")

    async def whole() -> AsyncIterator[bytes]:
        yield first
        async for piece in archive:
            yield piece

    return whole()


class Inflater:
    """Takes one gzip member or several, as `gzip` does, and checks each one's trailer."""

    def __init__(self) -> None:
        self._gzip = isal_zlib.decompressobj(_GZIP)
        self._members = 1
        self.hash = hashlib.sha256()
        self.received = self.inflated = 0

    def feed(self, data: bytes) -> Iterator[tuple[bytes, bool]]:
        """Yield what `data` holds in bounded pieces, each with whether another follows. Each step blocks."""
        self.hash.update(data)
        self.received += len(data)
        batch: list[bytes] = []
        size = 0
        for start in range(0, len(data), _INPUT):
            for piece in self._inflate(data[start : start + _INPUT]):
                batch.append(piece)
                if (size := size + len(piece)) >= PIECE:
                    yield b"".join(batch), True
                    batch, size = [], 0
        yield b"".join(batch), False

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        full = False
        while data or full:
            if self._gzip.eof:
                if not (data := data.lstrip(b"\0")):  # `tar` pads what it writes to a device or a pipe.
                    return
                self._members += 1
                if self._members > 1000 + self.inflated // 4096:
                    raise BadCheckpoint("it is made of too many gzip members")
                self._gzip = isal_zlib.decompressobj(_GZIP)
            try:
                piece = self._gzip.decompress(data, PIECE)
            except isal_zlib.error:  # type: ignore[misc]  # Its stub declares an instance.
                raise BadCheckpoint("it is no gzip file, or a damaged one") from None
            data = self._gzip.unused_data if self._gzip.eof else self._gzip.unconsumed_tail
            full = len(piece) == PIECE
            self.inflated += len(piece)
            yield piece

    def finish(self) -> None:
        if not self._gzip.eof:
            raise BadCheckpoint("it is cut off")
