"""Scratch space for an unpacked archive or commit."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from plugbox.plugins.packages.package import File
from plugbox.plugins.packages.tree import PIECE_BYTES, hashed_file
from plugbox.state import private_folder, using_state


def scratch_folder(home: Path) -> Path:
    """In the state folder, since /tmp is often memory."""
    with using_state():
        return private_folder(home / "unpacking")


class Spool:
    """Holds the bytes of many files in one temporary file, which has no name and so is never left behind."""

    def __init__(self, home: Path) -> None:
        with using_state(), tempfile.TemporaryFile(dir=scratch_folder(home)) as file:
            self._descriptor = os.dup(file.fileno())
        # A package is a plain value with no `close`, so the file lasts as long as something can read from it.
        weakref.finalize(self, os.close, self._descriptor)
        self._starts: dict[bytes, int] = {}
        self._end = 0
        #: Small files share a write.
        self._unwritten = bytearray()

    def add(self, path: str, source: IO[bytes], size: int, *, executable: bool) -> File:
        """Take the next `size` bytes of `source`. Raises `EOFError` if it has fewer."""
        start = self._end
        file = hashed_file(path, self._copied(source, size), executable=executable)
        self._starts[file.checksums] = start
        return file

    def finish(self) -> Callable[[File], Iterator[bytes]]:
        """Return the function that reads a file which has been added."""
        self._write()
        return self._contents

    def _contents(self, file: File) -> Iterator[bytes]:
        start = self._starts[file.checksums]
        for offset in range(0, file.size, PIECE_BYTES):
            yield os.pread(self._descriptor, min(PIECE_BYTES, file.size - offset), start + offset)

    def _copied(self, source: IO[bytes], size: int) -> Iterator[bytes]:
        for offset in range(0, size, PIECE_BYTES):
            wanted = min(PIECE_BYTES, size - offset)
            if len(piece := source.read(wanted)) != wanted:
                raise EOFError("a file in it is cut off")
            self._unwritten += piece
            if len(self._unwritten) >= PIECE_BYTES:
                self._write()
            self._end += wanted
            yield piece

    def _write(self) -> None:
        with using_state():
            while self._unwritten:
                del self._unwritten[: os.write(self._descriptor, self._unwritten)]
