"""Jobs that tell which files of the workspace are new or changed since they were last acknowledged."""

from __future__ import annotations

import os
import stat

from plugbox.sandbox.guest.files import describe
from plugbox.sandbox.guest.walk import FILE, FOLDER, walk_top_down

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterator
    from io import BufferedReader, BufferedWriter

_HEAD = b"plugbox-acknowledged 1\0"
_BY_PRODUCTS = frozenset({"node_modules", "__pycache__", "venv"})


def _is_by_product(path: str, name: str) -> bool:
    return name[0] == "." or name in _BY_PRODUCTS or path == "tmp" or name.endswith((".pyc", ".o"))


def _results(root: str) -> Iterator[tuple[str, os.stat_result]]:
    for _, _, path, status in walk_top_down(os.open(root, FOLDER), _is_by_product):
        if stat.S_ISREG(status.st_mode):
            yield path, status


def _mark(path: str, status: os.stat_result) -> bytes:
    return b"%d %d %b" % (status.st_size, status.st_mtime_ns, os.fsencode(path))


def changed(root: str, record: str) -> Iterator[tuple[str, os.stat_result, bool]]:
    """Each such file, and whether it is new."""
    try:
        with open(os.open(record, FILE), "rb") as file:
            marks = set(file.read().split(b"\0")) if file.read(len(_HEAD)) == _HEAD else set()
    except OSError:
        marks = set()
    known = {mark.split(b" ", 2)[-1] for mark in marks}
    for path, status in _results(root):
        if _mark(path, status) not in marks:
            yield path, status, os.fsencode(path) not in known


def note(root: str, record: str, but: Collection[str] = ()) -> None:
    with open(f"{record}.{os.urandom(6).hex()}", "xb") as file:
        file.write(_HEAD)
        file.writelines(_mark(path, status) + b"\0" for path, status in _results(root) if path not in but)
    os.rename(file.name, record)


def produced(source: BufferedReader, sink: BufferedWriter, root: str, record: str) -> None:
    """Print each file's description, after a `+` if it is new and else a `~`."""
    for path, status, new in changed(root, record):
        sink.write((b"+" if new else b"~") + describe(path, status))


def acknowledge(source: BufferedReader, sink: BufferedWriter, root: str, record: str) -> None:
    note(root, record)
