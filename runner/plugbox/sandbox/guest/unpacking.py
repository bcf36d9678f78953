"""The job that unpacks a checkpoint's tar archive beside the session's data. No symlink in it is ever followed."""

from __future__ import annotations

import errno
import os
import stat

from plugbox.sandbox.guest.channels import resize_pipe
from plugbox.sandbox.guest.journal import begin, lock
from plugbox.sandbox.guest.migration import set_aside
from plugbox.sandbox.guest.packing import FORMAT, HARNESS, NOTES, OWN, PLACES, open_ignoring_mode
from plugbox.sandbox.guest.produced import note
from plugbox.sandbox.guest.system import write_all
from plugbox.sandbox.guest.tar import DIRECTORY, HARD_LINK, REGULAR, SYMLINK, SizeBudget, bad, entries, exactly, shown
from plugbox.sandbox.guest.walk import FOLDER
from plugbox.sandbox.layout import ACKNOWLEDGED, JOURNAL, WORKSPACE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BufferedReader, BufferedWriter

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_PIECE = 1 << 18
_NOTE_BYTES = 256 << 20
_MISPLACED = (errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENOENT, errno.ENAMETOOLONG, errno.EPERM)


def unpack(source: BufferedReader, sink: BufferedWriter, limit: int) -> None:
    """Print how many files there were."""
    lock(JOURNAL)
    resize_pipe(0, 1 << 20)  # So that this job and the guest work side by side.
    state, workspace = begin(JOURNAL, WORKSPACE)
    roots = {place: f"{state}/{os.path.basename(folder)}" for place, folder in PLACES.items()}
    for root in roots.values():
        os.mkdir(root)
    os.umask(0)
    tree = _Tree(source, SizeBudget(limit), {"": workspace, **roots})
    for entry in entries(source):
        try:
            tree.add(*entry)
        except OSError as error:
            if error.errno in _MISPLACED:
                raise bad(f"{shown(entry[0])} does not fit the entries before it ({error.strerror})") from None
            raise
    tree.close_folders()
    os.umask(0o022)
    if tree.format != FORMAT and not os.listdir(roots["plugin-homes"]):
        set_aside(state)
    note(workspace, f"{state}/{os.path.basename(ACKNOWLEDGED)}", but=tree.unacknowledged)
    sink.write(b"%d" % tree.files)


def place(member: bytes) -> list[str]:
    """Where an entry goes: one of `PLACES`, `NOTES`, or "" for the workspace, then the names below that."""
    names = [name for name in os.fsdecode(member).split("/") if name not in ("", ".")]
    if member[:1] == b"/" or ".." in names or b"\0" in member:
        raise bad(f"{shown(member)} leads outside the session")
    if len(names) > 1 and names[0] == HARNESS:
        if names[1] in PLACES or names[1] == NOTES:
            return names[1:]
        if names[1] == OWN:
            del names[1]
    return ["", *names]


class _Cursor:
    """Holds the folders of the last path open, since the next entry is mostly beside it."""

    def __init__(self, roots: dict[str, str], budget: SizeBudget) -> None:
        self._roots, self._budget = roots, budget
        self._names: list[str] = []
        self._folders: list[int] = []

    def enter(self, names: list[str]) -> int:
        """Folders that the archive does not list are made."""
        if names != self._names:
            shared, most = 0, min(len(names), len(self._names))
            while shared < most and names[shared] == self._names[shared]:
                shared += 1
            while len(self._names) > shared:
                self._names.pop()
                os.close(self._folders.pop())
            for name in names[shared:]:
                self._folders.append(self._open(name) if self._folders else os.open(self._roots[name], FOLDER))
                self._names.append(name)
        return self._folders[-1]

    def _open(self, name: str) -> int:
        try:
            return os.open(name, FOLDER, dir_fd=self._folders[-1])
        except FileNotFoundError:
            self._budget.spend(b"", 0)
            os.mkdir(name, 0o755, dir_fd=self._folders[-1])
            return os.open(name, FOLDER, dir_fd=self._folders[-1])


class _Tree:
    """Makes the files, folders and links of tar entries."""

    def __init__(self, source: BufferedReader, budget: SizeBudget, roots: dict[str, str]) -> None:
        self._source, self._budget = source, budget
        self._here, self._there = _Cursor(roots, budget), _Cursor(roots, budget)
        self._folders: dict[tuple[str, ...], tuple[int, int]] = {}
        self.files = 0
        self.format = b"1"
        self.unacknowledged: set[str] = set()

    def add(self, member: bytes, kind: bytes, mode: int, mtime: int, size: int, link: bytes) -> None:
        if kind not in (REGULAR, DIRECTORY, SYMLINK, HARD_LINK):
            raise bad(f"{shown(member)} is a device, a FIFO, a sparse file or another special entry")
        self._budget.spend(member, size)
        names = place(member)
        if names[0] == NOTES:
            return self._note(names[-1], size)
        if kind == DIRECTORY and (len(names) == 1 or (names == ["", HARNESS] and OWN.encode() not in member)):
            return None  # These only hold the rest.
        if len(names) == 1:
            raise bad(f"{shown(member)} must be a folder")
        folder, mtime = self._here.enter(names[:-1]), max(-(1 << 40), min(mtime, 1 << 40))
        if kind == DIRECTORY:
            self._folders[tuple(names)] = mode & 0o1777, mtime
        try:
            self._make(folder, names[-1], kind, mode, mtime, size, link)
        except FileExistsError:  # As in `tar`, the later entry wins.
            if kind != DIRECTORY or not stat.S_ISDIR(os.lstat(names[-1], dir_fd=folder).st_mode):
                os.unlink(names[-1], dir_fd=folder)
                self._make(folder, names[-1], kind, mode, mtime, size, link)
        self.files += kind != DIRECTORY
        return None

    def _make(self, folder: int, name: str, kind: bytes, mode: int, mtime: int, size: int, link: bytes) -> None:
        if kind == REGULAR:
            _fill(os.open(name, _NEW_FILE, mode & 0o777, dir_fd=folder), self._source, size, mtime)
        elif kind == DIRECTORY:
            os.mkdir(name, 0o700, dir_fd=folder)
        elif kind == SYMLINK:
            os.symlink(link.partition(b"\0")[0], name, dir_fd=folder)
            os.utime(name, (mtime, mtime), dir_fd=folder, follow_symlinks=False)
        else:
            self._link(folder, name, link, mtime)

    def _link(self, folder: int, name: str, link: bytes, mtime: int) -> None:
        *parents, first = place(link)
        if not parents or parents[0] == NOTES:
            raise bad(f"a hard link leads to {shown(link)}, which is no file")
        there = self._there.enter(parents)
        try:
            os.link(first, name, src_dir_fd=there, dst_dir_fd=folder, follow_symlinks=False)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            status = os.lstat(first, dir_fd=there)  # The two lie on different mounts here.
            self._budget.spend(link, status.st_size)
            with open(open_ignoring_mode(there, first, status.st_mode), "rb") as file:
                _fill(os.open(name, _NEW_FILE, status.st_mode & 0o777, dir_fd=folder), file, status.st_size, mtime)

    def _note(self, name: str, size: int) -> None:
        if size > _NOTE_BYTES:
            raise bad(f"its note {name!r} has over {_NOTE_BYTES} bytes")
        text = exactly(self._source, size)
        if name == "format":
            self.format = text.strip()
            if self.format not in (b"1", FORMAT):
                raise bad(f"it has format {shown(self.format)}, which needs a later Plugbox")
        if name == "unacknowledged":
            self.unacknowledged = set(os.fsdecode(text).split("\0"))

    def close_folders(self) -> None:
        """Give each its mode and time, innermost first, now that nothing more is written into it."""
        for names, (mode, mtime) in sorted(self._folders.items(), reverse=True):
            folder = self._here.enter(list(names))
            os.fchmod(folder, mode)
            os.utime(folder, (mtime, mtime))


def _fill(fd: int, source: BufferedReader, size: int, mtime: int) -> None:
    while size:
        write_all(fd, piece := exactly(source, min(size, _PIECE)))
        size -= len(piece)
    os.utime(fd, (mtime, mtime))
    os.close(fd)
