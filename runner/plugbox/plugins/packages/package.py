"""A package's files, wherever their bytes are kept."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from msgspec import Struct


class File(Struct, frozen=True, gc=False):
    """One regular file. `path` is relative to the package's root, with `/` between its parts."""

    path: str
    size: int
    executable: bool = False
    #: The path of another file of the package, if this one was a symlink to it. A sandbox gets the link
    #: back, since a program such as `node_modules/.bin/x` finds its neighbours through it.
    link: str | None = None
    #: The SHA-256 of each piece in turn, so that a piece can be checked before it is handed on.
    checksums: bytes = b""


class Package(ABC):
    """An immutable tree of files. Two packages with one digest are the same."""

    #: SHA-256 in hex, over every path, flag and byte.
    digest: str
    files: Sequence[File]

    @abstractmethod
    def read(self, file: File) -> Iterator[bytes]:
        """Yield exactly `file.size` bytes in pieces of bounded size, or raise `PluginInvalid`. This blocks."""
