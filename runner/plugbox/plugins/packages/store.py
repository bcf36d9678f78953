"""Packages by digest, in the state folder. Any number of threads and processes may share it.

A package is one file: the bytes of its files in order, then its index as MessagePack, then the index's length.
The file appears by a rename, so it is whole or absent. Its modification time is that of its last use.
"""

import fcntl
import os
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import accumulate
from typing import Any, TypeVar, cast

import msgspec

from plugbox.errors import PackageNotStored
from plugbox.plugins.packages.package import File, Package
from plugbox.plugins.packages.tree import PIECE_BYTES, Omission, Tree, is_intact
from plugbox.settings import Settings
from plugbox.state import opened_folder, private_folder, replacing, using_state

_VERSION = 1
_LENGTH_BYTES = 8
_GRACE_SECONDS = 24 * 3600
#: The memo is bounded by the files that its packages list, since their bytes stay on the disk.
_MEMO_FILES = 50_000
_MEMO_OVERHEAD = 50

Loaded = TypeVar("Loaded")


class Store:
    """Keeps packages by digest. Every method blocks. Keep one for a process, since it caches what it has loaded."""

    def __init__(self, settings: Settings, name: str = "packages") -> None:
        """`name` picks the folder. The worker collects the default one, and `installation` its own."""
        self._folder = settings.home / f"{name}-v{_VERSION}"
        self._memo: OrderedDict[bytes, tuple[Package, Any]] = OrderedDict()
        self._memo_lock = threading.Lock()

    def put(self, package: Package) -> Tree:
        """Store a package unless it is there already. The result reads from the store."""
        omitted = package.omitted if isinstance(package, Tree) else {}
        if not self.touch(package.digest):
            with using_state(), replacing(private_folder(self._folder) / package.digest) as stored:
                for file in package.files:
                    stored.writelines(() if file.link else package.read(file))
                index = msgspec.msgpack.encode((package.files, omitted))
                stored.write(index + len(index).to_bytes(_LENGTH_BYTES))
        return self._tree(package.digest, list(package.files), omitted)

    def get(self, digest: str) -> Tree:
        """Raises `PackageNotStored`."""
        if not self.touch(digest):
            raise PackageNotStored
        try:
            with (self._folder / digest).open("rb") as stored:
                end = stored.seek(-_LENGTH_BYTES, os.SEEK_END)
                start = stored.seek(end - int.from_bytes(stored.read()))
                index = stored.read(end - start)
            files, omitted = msgspec.msgpack.decode(index, type=tuple[list[File], dict[str, Omission]])
        except (OSError, ValueError, msgspec.DecodeError):
            raise self._damaged(digest) from None
        tree = self._tree(digest, files, omitted)
        if tree.digest != digest:
            raise self._damaged(digest)
        return tree

    def touch(self, digest: str) -> bool:
        """Note a use, which keeps the package from `collect` for a while. False if it is not stored."""
        if not _is_digest(digest):
            return False
        with using_state(), suppress(FileNotFoundError), self._locked(fcntl.LOCK_SH):
            os.utime(self._folder / digest)
            return True
        return False

    def collect(self, keep: Iterable[str], *, grace_seconds: float = _GRACE_SECONDS) -> int:
        """Remove each package that is neither in `keep` nor was put or used lately. Returns how many went.

        What a killed writer left behind goes too.
        """
        kept = set(keep)
        removed = 0
        with using_state(), suppress(FileNotFoundError):
            for path in self._folder.iterdir():
                if path.name not in kept:
                    with suppress(FileNotFoundError), self._locked(fcntl.LOCK_EX):
                        if path.stat().st_mtime <= time.time() - grace_seconds:
                            path.unlink()
                            removed += 1
        return removed

    def remove(self, digest: str) -> None:
        if _is_digest(digest):
            with using_state():
                (self._folder / digest).unlink(missing_ok=True)

    def remembered(self, request: object, load: Callable[[], tuple[Package, Loaded]]) -> Loaded:
        """What `load` made of a stored package the last time that the same JSON `request` came."""
        key = sha256(msgspec.msgpack.encode(request)).digest()
        with self._memo_lock:
            if entry := self._memo.get(key):
                self._memo.move_to_end(key)
        if entry is None or not self.touch(entry[0].digest):
            entry = load()
            with self._memo_lock:
                self._memo[key] = entry
                while sum(len(it.files) + _MEMO_OVERHEAD for it, _ in self._memo.values()) > _MEMO_FILES:
                    self._memo.popitem(last=False)
        return cast(Loaded, entry[1])

    def _tree(self, digest: str, files: list[File], omitted: dict[str, Omission]) -> Tree:
        regular = [file for file in files if not file.link]
        ends = accumulate(file.size for file in regular)
        starts = {file.path: end - file.size for file, end in zip(regular, ends, strict=True)}
        path = str(self._folder / digest)

        def contents(file: File) -> Iterator[bytes]:
            with using_state():
                try:
                    descriptor = os.open(path, os.O_RDONLY)
                except FileNotFoundError:
                    raise PackageNotStored from None
                try:
                    for offset in range(0, file.size, PIECE_BYTES):
                        piece = os.pread(descriptor, min(PIECE_BYTES, file.size - offset), starts[file.path] + offset)
                        if not is_intact(file, offset, piece):
                            raise self._damaged(digest)
                        yield piece
                finally:
                    os.close(descriptor)

        return Tree(files, contents, omitted)

    def _damaged(self, digest: str) -> PackageNotStored:
        """Drops the file, so that the package is written anew when it next arrives."""
        self.remove(digest)
        return PackageNotStored()

    @contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        """Keeps a use from falling between `collect`'s look at a package and its removal."""
        with opened_folder(self._folder) as descriptor:
            fcntl.flock(descriptor, mode)
            yield


def _is_digest(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{64}", text) is not None
