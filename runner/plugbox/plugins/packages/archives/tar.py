"""The members of a tar file, plain or compressed."""

import bz2
import lzma
import os
import stat
import tarfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import IO, Any, cast

from isal import igzip_threaded
from msgspec.structs import replace

from plugbox.plugins.packages.archives.members import LimitedReader, member_path
from plugbox.plugins.packages.listing import LINK_BYTES, Listing
from plugbox.plugins.packages.package import File
from plugbox.plugins.packages.paths import SOURCE_GROWTH, leaving_root, too_large, too_many
from plugbox.plugins.packages.spool import Spool
from plugbox.plugins.packages.tree import PIECE_BYTES
from plugbox.settings import Limits

_GZIP = b"\x1f\x8b"
_COMPRESSIONS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    _GZIP: partial(igzip_threaded.open, block_size=PIECE_BYTES // 4),
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
#: What the headers may take for each file that a package may have, and those of one member.
_INDEX_BYTES, _HEADER_BYTES = 8192, 128 << 10


def is_tar(head: bytes) -> bool:
    return _is_plain(head) or head.startswith(tuple(_COMPRESSIONS))


def read_tar(file: IO[bytes], head: bytes, listing: Listing, spool: Spool, limits: Limits) -> None:
    """Only a member's header tells its size, so an archive that looks too large is counted before any is kept."""
    if _apparent_size(file, head) > limits.package_bytes:
        with _unpacked(file, head) as stream:
            _read_members(stream, Listing(limits), None, limits)
    with _unpacked(file, head) as stream:
        _read_members(stream, listing, spool, limits)


def _is_plain(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def _apparent_size(file: IO[bytes], head: bytes) -> int:
    """A hint: a gzip file ends with what it claims to hold (RFC 1952)."""
    size = os.fstat(file.fileno()).st_size
    claim = os.pread(file.fileno(), 4, max(size - 4, 0)) if head.startswith(_GZIP) else b""
    return max(size, int.from_bytes(claim, "little"))


def _unpacked(file: IO[bytes], head: bytes) -> AbstractContextManager[IO[bytes]]:
    file.seek(0)
    if _is_plain(head):
        return nullcontext(file)
    return cast(IO[bytes], next(opener for magic, opener in _COMPRESSIONS.items() if head.startswith(magic))(file))


class _ForwardReader(LimitedReader):
    """A reader that only seeks forwards. A decompressor's own `seek` and `tell` are slow, or absent."""

    _position = 0

    def read(self, size: int = -1) -> bytes:
        self._position += len(data := super().read(size))
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if offset > SOURCE_GROWTH * self._limits.package_bytes + _INDEX_BYTES * self._limits.package_files:
            raise too_large(self._limits)
        if offset < self._position:
            raise tarfile.ReadError("its members overlap")
        while skipped := len(self._file.read(min(offset - self._position, PIECE_BYTES))):
            self._position += skipped
        return self._position


def _read_members(file: IO[bytes], listing: Listing, spool: Spool | None, limits: Limits) -> None:
    reader = _ForwardReader(file, _HEADER_BYTES, limits)
    index_bytes = PIECE_BYTES + _INDEX_BYTES * limits.package_files
    with tarfile.TarFile(fileobj=reader, encoding="utf-8") as archive:
        while member := archive.next():
            index_bytes -= max(tarfile.BLOCKSIZE, _HEADER_BYTES - reader.allowance)
            if index_bytes < 0:
                raise too_many(limits)
            if member.size < 0:
                raise tarfile.ReadError("a file in it has a negative size")
            if (path := member_path(member.name, listing)) is not None:
                reader.allowance = member.size + PIECE_BYTES
                _read_member(archive, member, path, listing, spool)
            archive.members.clear()  # type: ignore[attr-defined]  # The library would keep every header.
            reader.allowance = _HEADER_BYTES
    # The library takes a damaged header for the end, and a compressed stream is checked only at its own end.
    if reader.last != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it is cut off or damaged")
    file.read(PIECE_BYTES)


def _read_member(
    archive: tarfile.TarFile, member: tarfile.TarInfo, path: str, listing: Listing, spool: Spool | None
) -> None:
    if member.isdir():
        listing.add_folder(path)
    elif member.islnk():
        if (twin := listing.files.get(member.linkname.removeprefix("./"))) is None:
            raise leaving_root(path)
        listing.admit(path, twin.size)
        listing.files[path] = replace(twin, path=path)
    elif member.issym():
        listing.admit(path)
        listing.links[path] = member.linkname[:LINK_BYTES]
    elif member.isfile():
        listing.admit(path, member.size)
        listing.files[path] = _kept(archive, member, path, spool) if spool else File(path, member.size)
    else:
        listing.admit(path)
        listing.omitted[path] = "special"


def _kept(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str, spool: Spool) -> File:
    # The content follows its header, so only a file with holes needs the library's slower reader.
    source = cast(IO[bytes], archive.extractfile(member) if member.issparse() else archive.fileobj)
    return spool.add(path, source, member.size, executable=bool(member.mode & stat.S_IXUSR))
