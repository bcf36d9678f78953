"""A package in a zip or tar file. No path of an archive ever reaches a file system."""

import bz2
import io
import lzma
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from isal import igzip_threaded, isal_zlib
from msgspec.structs import replace

from plugbox.plugins.findings import Violation
from plugbox.plugins.formats import MANIFESTS
from plugbox.plugins.listing import LINK_BYTES, Listing
from plugbox.plugins.model import Finding
from plugbox.plugins.paths import CONTAINMENT, SOURCE_GROWTH, checked_path, readable, too_large, too_many
from plugbox.plugins.spool import Spool
from plugbox.plugins.tree import PIECE_BYTES, Tree
from plugbox.settings import Limits, Settings

_COMPRESSIONS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": partial(igzip_threaded.open, block_size=PIECE_BYTES // 4),
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    RecursionError,
    NotImplementedError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    cast(type[Exception], isal_zlib.error),  # Its stub calls the class an instance.
    lzma.LZMAError,
)
#: What the headers of an archive may take for each file that a package may have, and those of one tar member.
_ZIP_INDEX_BYTES, _TAR_INDEX_BYTES, _TAR_HEADER_BYTES = 512, 8192, 128 << 10


def read_archive(path: Path, settings: Settings) -> Tree | None:
    """None if the file starts like JSON. An archive is told by its first bytes, not by its name."""
    listing = Listing(settings.limits)
    try:
        # Without waiting, should the file have been swapped for a FIFO.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            head = file.peek(tarfile.BLOCKSIZE)
            decompress = next((opener for magic, opener in _COMPRESSIONS.items() if head.startswith(magic)), None)
            if head[257:262] == b"ustar":
                _read_tar(file, listing, spool := Spool(settings.home), settings.limits)
            elif head.startswith((b"PK\3\4", b"PK\5\6")):
                _read_zip(file, listing, spool := Spool(settings.home), settings.limits)
            elif decompress:
                with decompress(file) as unpacked:
                    _read_tar(unpacked, listing, spool := Spool(settings.home), settings.limits)
            elif path.suffix == ".json" or head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
                return None
            else:
                raise _refusal(path.name, "It is not a zip file, a tar file or JSON.")
    except UnicodeDecodeError:
        raise _refusal(path.name, "The names in it are not UTF-8.") from None
    except _DAMAGE as error:
        raise _refusal(path.name, f"It cannot be unpacked: {getattr(error, 'strerror', None) or error}.") from None
    tree = _without_top_folder(listing).tree(spool.contents)
    if escape := next((link for link, why in tree.omitted.items() if why == "outside"), None):
        raise _escape(escape)
    return tree


def _refusal(path: str, reason: str) -> Violation:
    fix = "Pack the package again as a plain zip or tar.gz file, or load its folder."
    return Violation(Finding(readable(path), readable(reason), rule="archive", fix=fix))


def _escape(path: str) -> Violation:
    fix = "Pack the link's target in its place."
    return Violation(Finding(path, "It is a link that leads outside the package.", rule=CONTAINMENT, fix=fix))


def _without_top_folder(listing: Listing) -> Listing:
    paths = {*listing.files, *listing.links}
    tops = {path.partition("/")[0] for path in paths | listing.folders}
    if len(tops) == 1 and tops <= listing.folders - paths and paths.isdisjoint(MANIFESTS):
        return listing.within(tops.pop())
    return listing


def _member_path(name: str, listing: Listing) -> str | None:
    """None for the root itself, and for what is left out."""
    if name.rstrip("/") == ".":
        return None
    path = checked_path(name.removesuffix("/"))
    return None if listing.leaves_out(path) else path


class _Metered(io.RawIOBase):
    """Refuses a read past `allowance`, since both libraries read a header whole, whatever size it claims."""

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
        if offset > SOURCE_GROWTH * self._limits.package_bytes + _TAR_INDEX_BYTES * self._limits.package_files:
            raise too_large(self._limits)
        return self._move(offset, whence)

    def _move(self, offset: int, whence: int) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def seekable(self) -> bool:
        return True


class _Forward(_Metered):
    """For a tar file, which is read from start to end. An unpacker's own `seek` and `tell` are slow, or absent."""

    _position = 0

    def read(self, size: int = -1) -> bytes:
        self._position += len(data := super().read(size))
        return data

    def tell(self) -> int:
        return self._position

    def _move(self, offset: int, whence: int) -> int:
        if offset < self._position:
            raise tarfile.ReadError("its members overlap")
        while skipped := len(self._file.read(min(offset - self._position, PIECE_BYTES))):
            self._position += skipped
        return self._position


def _read_zip(file: IO[bytes], listing: Listing, spool: Spool, limits: Limits) -> None:
    metered = _Metered(file, PIECE_BYTES + _ZIP_INDEX_BYTES * limits.package_files, limits)
    # macOS and Info-ZIP write UTF-8 names without the flag that says so.
    with zipfile.ZipFile(metered, metadata_encoding="utf-8") as archive:
        members = {}
        for member in archive.infolist():
            name = member.filename.replace("\\", "/")  # As Windows PowerShell writes them.
            if (path := _member_path(name, listing)) is None:
                continue
            if name.endswith("/"):
                listing.add_folder(path)
            elif member.flag_bits & 1:
                raise _refusal(path, "It is encrypted.")
            elif member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                # The library unpacks the other methods with no bound on memory.
                raise _refusal(path, "It is compressed by another method than Deflate.")
            else:
                listing.admit(path, member.file_size)
                members[path] = member
        metered.allowance += SOURCE_GROWTH * limits.package_bytes
        for path, member in members.items():
            mode = member.external_attr >> 16
            with archive.open(member) as source:
                if stat.S_ISLNK(mode):
                    listing.links[path] = os.fsdecode(source.read(LINK_BYTES))
                else:
                    listing.files[path] = spool.add(
                        path, source, member.file_size, executable=bool(mode & stat.S_IXUSR)
                    )


def _read_tar(file: IO[bytes], listing: Listing, spool: Spool, limits: Limits) -> None:
    metered = _Forward(file, _TAR_HEADER_BYTES, limits)
    index_bytes = PIECE_BYTES + _TAR_INDEX_BYTES * limits.package_files
    with tarfile.TarFile(fileobj=metered, encoding="utf-8") as archive:
        while member := archive.next():
            index_bytes -= max(tarfile.BLOCKSIZE, _TAR_HEADER_BYTES - metered.allowance)
            if index_bytes < 0:
                raise too_many(limits)
            if member.size < 0:
                raise tarfile.ReadError("a file in it has a negative size")
            if (path := _member_path(member.name, listing)) is not None:
                metered.allowance = member.size + PIECE_BYTES
                _read_tar_member(archive, member, path, listing, spool)
            archive.members.clear()  # type: ignore[attr-defined]  # The library would keep every header.
            metered.allowance = _TAR_HEADER_BYTES
    # The library takes a damaged header for the end, and a compressed stream is checked only at its own end.
    if metered.last != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it is cut off or damaged")
    file.read(PIECE_BYTES)


def _read_tar_member(
    archive: tarfile.TarFile, member: tarfile.TarInfo, path: str, listing: Listing, spool: Spool
) -> None:
    if member.isdir():
        listing.add_folder(path)
    elif member.islnk():
        if (twin := listing.files.get(member.linkname.removeprefix("./"))) is None:
            raise _escape(path)
        listing.admit(path, twin.size)
        listing.files[path] = replace(twin, path=path)
    elif member.issym():
        listing.admit(path)
        listing.links[path] = member.linkname[:LINK_BYTES]
    elif member.isfile():
        listing.admit(path, member.size)
        # The content follows its header, so only a file with holes needs the library's slower reader.
        source = cast(IO[bytes], archive.extractfile(member) if member.issparse() else archive.fileobj)
        listing.files[path] = spool.add(path, source, member.size, executable=bool(member.mode & stat.S_IXUSR))
    else:
        listing.admit(path)
        listing.omitted[path] = "special"
