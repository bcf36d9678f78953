"""A package as a table of files, whose bytes are in a folder, the store or memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from hashlib import sha256
from typing import Literal

import msgspec
from msgspec.structs import replace

from plugbox.plugins.packages.package import File, Package
from plugbox.plugins.packages.paths import parents

PIECE_BYTES = 1 << 20
CHECKSUM_BYTES = 32
_PROGRAM_STARTS = (b"#!", b"\xef\xbb\xbf#!", b"\x7fELF")

#: Why something that the source holds is not among the files.
Omission = Literal["outside", "dangling", "loop", "special", "name", "secret", "submodule", "empty"]


class Tree(Package):
    """A package with look-up by path, and a note of each entry that was left out."""

    def __init__(
        self,
        files: Iterable[File],
        contents: Callable[[File], Iterator[bytes]],
        omitted: Mapping[str, Omission] | None = None,
    ) -> None:
        """`contents` is asked only for files that are not links."""
        self.files = sorted(files, key=lambda file: file.path)
        self.by_path = {file.path: file for file in self.files}
        self.omitted = dict(sorted(omitted.items())) if omitted else {}
        self.digest = sha256(msgspec.msgpack.encode((self.files, self.omitted))).hexdigest()
        self._contents = contents

    def read(self, file: File) -> Iterator[bytes]:
        return self._contents(self.by_path[file.link] if file.link else file)

    def head(self, file: File, size: int) -> bytes:
        """At most `size` bytes from the start of a file."""
        pieces = zip(range(0, size, PIECE_BYTES), self.read(file), strict=False)
        return b"".join(piece for _, piece in pieces)[:size]

    def __contains__(self, path: str) -> bool:
        """Whether the source had anything at `path`."""
        return path in self.by_path or path in self.omitted or path in self.folders

    @cached_property
    def folders(self) -> set[str]:
        found = {path for path, why in self.omitted.items() if why == "empty"}
        for path in (*self.by_path, *self.omitted):
            for parent in parents(path):
                if parent in found:
                    break
                found.add(parent)
        return found

    @cached_property
    def subfolders(self) -> dict[str, list[str]]:
        """What is directly in each folder and may be a folder, or was a link to one."""
        found: dict[str, list[str]] = {}
        for path in sorted({*self.folders, *self.omitted}):
            found.setdefault(path.rpartition("/")[0], []).append(path)
        return found

    def leaves_root(self, path: str) -> bool:
        """Whether `path`, or a folder above it, is a link that was denied."""
        return any(self.omitted.get(step) == "outside" for step in (path, *parents(path)))

    def with_file(self, path: str, data: bytes) -> "Tree":
        """The same files and one more, which takes the place of any at its path."""
        added = hashed_file(path, pieces_of(data))
        files = [file for file in self.files if path not in (file.path, file.link, *parents(file.path))]
        files = [file for file in files if not {file.path, file.link}.intersection(parents(path))]
        return Tree(
            [*files, added], lambda it: pieces_of(data) if it.path == path else self._contents(it), self.omitted
        )

    def with_executables(self, paths: Iterable[str]) -> "Tree":
        files = (self.by_path[path] for path in paths if path in self.by_path)
        wanted = {file.link or file.path for file in files if not file.executable}
        if not wanted:
            return self
        marked = (replace(it, executable=True) if (it.link or it.path) in wanted else it for it in self.files)
        return Tree(marked, self._contents, self.omitted)


def hashed_file(path: str, pieces: Iterable[bytes], *, executable: bool = False) -> File:
    """The entry for a file with these bytes. Every piece but the last has `PIECE_BYTES`."""
    size, checksums = 0, []
    for piece in pieces:
        # A UHP file list and a zip file from Windows have no mode bits, so programs are told by their start.
        executable = executable or (size == 0 and piece.startswith(_PROGRAM_STARTS))
        size += len(piece)
        checksums.append(sha256(piece).digest())
    return File(path, size, executable, checksums=b"".join(checksums))


def one_file(path: str, data: bytes) -> Tree:
    """A package in memory."""
    return Tree([hashed_file(path, pieces_of(data))], lambda _: pieces_of(data))


def pieces_of(data: bytes) -> Iterator[bytes]:
    return (data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES))


def is_intact(file: File, offset: int, piece: bytes) -> bool:
    """Whether `piece` is what `file` held at `offset` when it was hashed."""
    return file.checksums.startswith(sha256(piece).digest(), offset // PIECE_BYTES * CHECKSUM_BYTES)
