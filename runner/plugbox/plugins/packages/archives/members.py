"""What reading a zip and a tar file have in common."""

import io
import os
from typing import IO

from plugbox.plugins.findings import Finding, Violation
from plugbox.plugins.packages.listing import Listing
from plugbox.plugins.packages.paths import checked_path, readable, too_many
from plugbox.plugins.packages.tree import PIECE_BYTES
from plugbox.settings import Limits


def refusal(path: str, reason: str) -> Violation:
    fix = "Pack the package again as a plain zip or tar.gz file, or load its folder."
    return Violation(Finding(readable(path), readable(reason), rule="archive", fix=fix))


def member_path(name: str, listing: Listing) -> str | None:
    """None for the root itself, and for what is left out."""
    if name.rstrip("/") == ".":
        return None
    path = checked_path(name.removesuffix("/"))
    return None if listing.leaves_out(path) else path


class LimitedReader(io.RawIOBase):
    """A file that refuses a read past `allowance`, since zipfile and tarfile trust a header's size."""

    def __init__(self, file: IO[bytes], allowance: int, limits: Limits) -> None:
        self.allowance = allowance
        self.last = b""
        self._file, self._limits = file, limits

    def read(self, size: int = -1) -> bytes:
        if size > self.allowance:
            raise too_many(self._limits)
        self.last = self._file.read(size if size >= 0 else min(self.allowance, PIECE_BYTES))
        self.allowance -= len(self.last)
        return self.last

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def seekable(self) -> bool:
        return True
