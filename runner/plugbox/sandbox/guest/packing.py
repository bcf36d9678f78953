"""The job that writes a checkpoint's tar archive. docs/checkpoints.md describes the format."""

from __future__ import annotations

import os
import stat

from plugbox.sandbox.guest.channels import resize_pipe
from plugbox.sandbox.guest.freezing import freeze
from plugbox.sandbox.guest.installs import copied_paths
from plugbox.sandbox.guest.produced import changed
from plugbox.sandbox.guest.tar import BLOCK, DIRECTORY, END, HARD_LINK, REGULAR, SYMLINK, SizeBudget, header, shown
from plugbox.sandbox.guest.walk import FILE, nothing, walk_top_down
from plugbox.sandbox.layout import ACKNOWLEDGED, CONVERSATIONS, DATA, FORMAT_1, HOME, HOMES, INSTALLS, WORKSPACE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from io import BufferedReader, BufferedWriter

FORMAT = b"2"
HARNESS = ".harness"
#: Names under `HARNESS`: Plugbox's notes, and the workspace's own `.harness`.
NOTES, OWN = "plugbox", "own"
#: The other names under `HARNESS`, each with the folder that it holds.
PLACES = {
    "home": HOME,
    "conversations": CONVERSATIONS,
    "plugin-data": DATA,
    "plugin-homes": HOMES,
    "plugin-installs": INSTALLS,
}

_SMALL = 1 << 16


def _is_cache(path: str, name: str) -> bool:
    """Programs that ignore XDG_CACHE_HOME and npm's settings use these, in a home folder."""
    return path in (".cache", ".npm/_cacache")


def _is_plugins_cache(path: str, name: str) -> bool:
    return _is_cache(path.removeprefix(f"{FORMAT_1}/").partition("/")[2], name)


def _left_out(root: str) -> Callable[[str, str], bool]:
    if root == INSTALLS:
        copied = copied_paths(root)
        return lambda path, _: path in copied
    return {HOME: _is_cache, HOMES: _is_plugins_cache}.get(root, nothing)


def pack(source: BufferedReader, sink: BufferedWriter, limit: int) -> None:
    """Begin at the first byte of input: by then the worker is ready to thaw."""
    if not source.read(1):
        return
    resize_pipe(1, 1 << 20)  # So that this job and the guest work side by side.
    freeze()
    archive = _Archive(sink, limit)
    archive.note("format", FORMAT + b"\n")
    archive.note(
        "unacknowledged", b"".join(os.fsencode(path) + b"\0" for path, _, _ in changed(WORKSPACE, ACKNOWLEDGED))
    )
    for folder, name, path, status in walk_top_down(os.open(WORKSPACE, os.O_RDONLY), unlock=True):
        own = path.partition("/")[0] == HARNESS
        archive.add(f"{HARNESS}/{OWN}{path[len(HARNESS) :]}" if own else path, folder, name, status)
    for place, root in PLACES.items():
        if os.path.isdir(root):
            omit = _left_out(root)
            for folder, name, path, status in walk_top_down(os.open(root, os.O_RDONLY), omit, unlock=True):
                archive.add(f"{HARNESS}/{place}/{path}", folder, name, status)
    sink.write(END)


class _Archive:
    """Writes tar entries to a stream, within a size limit."""

    def __init__(self, sink: BufferedWriter, limit: int) -> None:
        self._sink, self._budget = sink, SizeBudget(limit)
        self._linked: dict[tuple[int, int], bytes] = {}

    def note(self, name: str, text: bytes) -> None:
        self._budget.spend(member := f"./{HARNESS}/{NOTES}/{name}".encode(), len(text))
        self._sink.write(header(member, REGULAR, 0o644, 0, len(text)) + text + bytes(-len(text) % BLOCK))

    def add(self, path: str, folder: int, name: str, status: os.stat_result) -> None:
        """Sockets and FIFOs hold no data, and are left out."""
        member, kind = b"./" + os.fsencode(path), stat.S_IFMT(status.st_mode)
        if kind == stat.S_IFDIR:
            self._begin(member + b"/", DIRECTORY, status)
        elif kind == stat.S_IFLNK:
            self._begin(member, SYMLINK, status, link=os.fsencode(os.readlink(name, dir_fd=folder)))
        elif kind == stat.S_IFREG:
            # A gateway serves regular entries only, and may drop one. So hard links are kept where it does not look.
            linked = status.st_nlink > 1 and (path[0] == "." or "node_modules/" in path)
            if linked and (first := self._linked.setdefault((status.st_dev, status.st_ino), member)) != member:
                self._begin(member, HARD_LINK, status, link=first)
            else:
                self._file(member, folder, name, status)

    def _begin(self, member: bytes, kind: bytes, status: os.stat_result, size: int = 0, link: bytes = b"") -> None:
        self._budget.spend(member, size)
        self._sink.write(header(member, kind, status.st_mode & 0o1777, status.st_mtime_ns // 10**9, size, link))

    def _file(self, member: bytes, folder: int, name: str, status: os.stat_result) -> None:
        """Jobs that began after the freeze, such as an upload, may have replaced or deleted the file since `status`."""
        try:
            fd = open_ignoring_mode(folder, name, status.st_mode)
        except FileNotFoundError:
            return
        self._begin(member, REGULAR, status := os.fstat(fd), size := status.st_size)
        left = size - (self._sink.write(os.read(fd, size)) if size <= _SMALL else 0)
        if left:
            self._sink.flush()
        while left:
            if not (sent := os.sendfile(1, fd, None, min(left, 1 << 30))):
                raise OSError(f"{shown(member)} shrank while it was read")
            left -= sent
        os.close(fd)
        self._sink.write(END[: -size % BLOCK])


def open_ignoring_mode(folder: int, name: str, mode: int) -> int:
    """Open a file for reading, even one that its owner has locked itself out of."""
    if mode & stat.S_IRUSR:
        return os.open(name, FILE, dir_fd=folder)
    os.chmod(name, mode & 0o777 | stat.S_IRUSR, dir_fd=folder)
    os.fchmod(fd := os.open(name, FILE, dir_fd=folder), mode & 0o777)
    return fd
