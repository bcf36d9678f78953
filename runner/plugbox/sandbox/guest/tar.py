"""Tar headers. `tarfile` is several times slower per entry, and takes a damaged header for the archive's end."""

from __future__ import annotations

import errno
import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from io import BufferedReader

REGULAR, HARD_LINK, SYMLINK, DIRECTORY = b"0", b"1", b"2", b"5"
BLOCK = 512
END = bytes(2 * BLOCK)
MAX_PATH = 16384

_MAX_EXTENSION = 1 << 20
# Name, mode, size, time, checksum, kind, link, magic and prefix, as in POSIX's ustar.
_FIELDS = struct.Struct("100s8s16x12s12s8sc100s8s80x155s12x")
_BEFORE_CHECKSUM, _AFTER_CHECKSUM = struct.Struct("100s8s16s12s12s"), struct.Struct("c100s8s247x")
_POSIX, _GNU = b"ustar\x0000", b"ustar  \0"
_LONG_NAMES = {b"L": b"path", b"K": b"linkpath"}
_BLANK_CHECKSUM = 8 * ord(" ")


def bad(reason: str) -> OSError:
    return OSError(errno.EBADMSG, reason)


def shown(name: bytes) -> str:
    return repr(name[:200].decode(errors="replace"))


def header(name: bytes, kind: bytes, mode: int, mtime: int, size: int = 0, link: bytes = b"") -> bytes:
    """In GNU's format, which holds any name byte for byte."""
    long = b""
    if len(name) > 100 or len(link) > 100:
        for flag, text in ((b"L", name), (b"K", link)):
            if len(text) > 100:
                long += header(b"././@LongLink", flag, 0, 0, len(text) + 1) + text + bytes(BLOCK - len(text) % BLOCK)
    before = _BEFORE_CHECKSUM.pack(name, b"%07o" % mode, b"0000000\0" * 2, _field(size), _field(mtime))
    after = _AFTER_CHECKSUM.pack(kind, link, _GNU)
    return b"%b%b%06o\0 %b" % (long, before, _sum(before + after) + _BLANK_CHECKSUM, after)


def _sum(block: bytes) -> int:
    return sum(block.translate(None, b"\0"))


def _field(value: int) -> bytes:
    return b"%011o" % value if 0 <= value < 8**11 else (value % 256**12 | 1 << 95).to_bytes(12, "big")


def _number(field: bytes) -> int:
    if field[0] & 0x80:
        return int.from_bytes(field[1:], "big", signed=field[0] == 0xFF)
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def exactly(source: BufferedReader, size: int) -> bytes:
    if len(data := source.read(size)) < size:
        raise bad("it is cut off")
    return data


def entries(source: BufferedReader) -> Iterator[tuple[bytes, bytes, int, int, int, bytes]]:
    """Yield the arguments of `header` for each entry of a ustar, GNU or pax archive. The caller reads its content."""
    extended: dict[bytes, bytes] = {}
    while (block := exactly(source, BLOCK)) != END[:BLOCK]:
        name, mode, size, mtime, checksum, kind, link, magic, prefix = _FIELDS.unpack(block)
        try:
            if _number(checksum) != _sum(block) - sum(checksum) + _BLANK_CHECKSUM:
                raise ValueError
            size = int(extended[b"size"]) if b"size" in extended else _number(size)
            if size < 0:
                raise ValueError
            if kind in b"LKxg":
                extended.update(_extension(source, kind, size))
                continue
            mtime = int(float(extended[b"mtime"])) if b"mtime" in extended else _number(mtime)
            mode = _number(mode)
        except (ValueError, OverflowError):
            raise bad("it holds no tar archive, or one with a damaged header") from None
        name = name.partition(b"\0")[0]
        if magic == _POSIX and prefix[0]:
            name = prefix.partition(b"\0")[0] + b"/" + name
        link = link.partition(b"\0")[0]
        if extended:
            name, link = extended.get(b"path", name), extended.get(b"linkpath", link)
            if any(key.startswith(b"GNU.sparse.") for key in extended):
                kind = b"S"
            extended = {}
        if kind in b"\x007":
            kind = DIRECTORY if name.endswith(b"/") else REGULAR
        size = size if kind == REGULAR else 0
        yield name, kind, mode, mtime, size, link
        exactly(source, -size % BLOCK)
    while rest := source.read1(1 << 16):
        if rest.count(0) < len(rest):
            raise bad("it goes on after the end of the tar archive")


def _extension(source: BufferedReader, kind: bytes, size: int) -> dict[bytes, bytes]:
    if size > _MAX_EXTENSION:
        raise ValueError
    data = exactly(source, size + -size % BLOCK)[:size]
    if kind in _LONG_NAMES:
        return {_LONG_NAMES[kind]: data.partition(b"\0")[0]}
    records, start = {}, 0
    while kind == b"x" and start < size:  # Each is "LENGTH KEY=VALUE\n".
        space = data.index(b" ", start)
        if not space < (end := start + int(data[start:space])) <= size:
            raise ValueError
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        if key in (b"path", b"linkpath", b"size", b"mtime", b"GNU.sparse.major", b"GNU.sparse.size"):
            records[key] = value
        start = end
    return records


class SizeBudget:
    """Counts what an archive takes on disk. Packing and unpacking count alike, so what was packed can be unpacked."""

    def __init__(self, limit: int) -> None:
        self._left = limit

    def spend(self, name: bytes, size: int) -> None:
        if len(name) > MAX_PATH:
            raise bad(f"the path {shown(name)} has over {MAX_PATH} bytes")
        self._left -= max(4096, size + len(name))
        if self._left < 0:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
