"""Jobs on the files of the workspace. A path that leads out of it fails with EXDEV, as in `openat2`."""

from __future__ import annotations

import errno
import os
import stat

from plugbox.sandbox.guest.trees import remove
from plugbox.sandbox.guest.walk import FILE, FOLDER, walk_top_down

TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BufferedReader, BufferedWriter

_PIECE = 1 << 18


def _resolve(root: str, path: str) -> list[str]:
    """The names that lead from `root` to `path`, with no symlink among them."""
    real = os.path.realpath(f"{root}/{path}")
    if not f"{real}/".startswith(f"{root}/"):
        raise OSError(errno.EXDEV, "outside the workspace")
    return real[len(root) :].split("/")[1:]


def _enter(folder: int, names: list[str], make: bool = False) -> int:
    """Go down from `folder`, and close it. A symlink that was planted since `_resolve` is an error."""
    for name in names:
        try:
            if make:
                try:  # noqa: SIM105  # `contextlib` would double the job's start.
                    os.mkdir(name, dir_fd=folder)
                except FileExistsError:
                    pass
            inner = os.open(name, FOLDER, dir_fd=folder)
        finally:
            os.close(folder)
        folder = inner
    return folder


def _parent(root: str, path: str, make: bool = False) -> tuple[int, str]:
    """The folder that holds `path`, and its name there. If that is a symlink, the link itself is meant."""
    parent, name = os.path.split(path)
    return _enter(os.open(root, FOLDER), _resolve(root, parent), make), name


def describe(path: str, status: os.stat_result) -> bytes:
    return b"%d %d %d %b\0" % (status.st_mode, status.st_size, status.st_mtime_ns, os.fsencode(path))


def read(source: BufferedReader, sink: BufferedWriter, root: str, paths: list[str]) -> None:
    """Print each file's description and bytes, or else `!` and an errno. A file that shrinks ends the output."""
    for path in paths:
        try:
            fd, status = _open_file(root, path)
        except OSError as error:
            sink.write(b"!%d\0" % (error.errno or 0))
            continue
        sink.write(describe("", status))
        left = status.st_size
        while left and (piece := os.read(fd, min(left, _PIECE))):
            sink.write(piece)
            left -= len(piece)
        os.close(fd)
        if left:
            return


def _open_file(root: str, path: str) -> tuple[int, os.stat_result]:
    *folders, name = _resolve(root, path) or ["."]
    folder = _enter(os.open(root, FOLDER), folders)
    try:
        fd = os.open(name, FILE, dir_fd=folder)
    finally:
        os.close(folder)
    if not stat.S_ISREG((status := os.fstat(fd)).st_mode):
        os.close(fd)
        raise OSError(errno.ENXIO, "not a regular file")
    return fd, status


def write(source: BufferedReader, sink: BufferedWriter, root: str, paths: list[str]) -> None:
    """Read each file as counted pieces that end with an empty one. An error says which file it is about."""
    for index, path in enumerate(paths):
        try:
            names = _resolve(root, path) or ["."]
            # New folders are made last, so that an upload which is cut off leaves none.
            depth = len(names) - 1
            while not os.path.lexists("/".join([root, *names[:depth]])):
                depth -= 1
            folder = _enter(os.open(root, FOLDER), names[:depth])
            _receive(source, folder, names[depth:])
            os.close(folder)
        except OSError as error:
            raise OSError(error.errno, f"file {index}: {error.strerror}") from None


def _receive(source: BufferedReader, folder: int, names: list[str]) -> None:
    try:
        old = os.stat(names[0], dir_fd=folder, follow_symlinks=False).st_mode
    except FileNotFoundError:
        old = 0
    if stat.S_ISDIR(old) and len(names) == 1:
        raise OSError(errno.EISDIR, "a folder")
    draft = f".plugbox-upload-{os.urandom(6).hex()}"
    try:
        # A file with no name leaves nothing behind, even after a kill. Network file systems lack these.
        fd, named = os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o644, dir_fd=folder), False
    except OSError:
        fd, named = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder), True
    try:
        with open(fd, "wb") as file:
            while size := int(source.readline() or -1):
                if size < 0 or file.write(source.read(size)) < size:
                    raise EOFError("the upload was cut off")
            file.flush()
            if stat.S_ISREG(old):
                os.fchmod(fd, old & 0o777)
            if not named:
                os.link(f"/proc/self/fd/{fd}", draft, dst_dir_fd=folder)
                named = True
        parent = _enter(os.dup(folder), names[:-1], make=True)
        os.rename(draft, names[-1], src_dir_fd=folder, dst_dir_fd=parent)
        os.close(parent)
    except BaseException:
        if named:
            os.unlink(draft, dir_fd=folder)
        raise


def listing(source: BufferedReader, sink: BufferedWriter, root: str, path: str, deep: bool) -> None:
    top = _enter(os.open(root, FOLDER), _resolve(root, path))
    for _, _, below, status in walk_top_down(top, deep=deep):
        sink.write(describe(os.path.join(path, below), status))


def delete(source: BufferedReader, sink: BufferedWriter, root: str, path: str) -> None:
    folder, name = _parent(root, path)
    os.fchdir(folder)
    os.lstat(name)
    remove(name)


def make_folder(source: BufferedReader, sink: BufferedWriter, root: str, path: str) -> None:
    """Print a byte if the folder is new."""
    sink.write(b"" if os.path.isdir(f"{root}/{path}") else b".")
    _enter(os.open(root, FOLDER), _resolve(root, path), make=True)


def move(source: BufferedReader, sink: BufferedWriter, root: str, path: str, to: str) -> None:
    folder, name = _parent(root, path)
    os.lstat(name, dir_fd=folder)
    if os.path.lexists("/".join([root, *_resolve(root, os.path.dirname(to)), os.path.basename(to)])):
        raise OSError(errno.EEXIST, "in the way")
    new_folder, new_name = _parent(root, to, make=True)
    os.rename(name, new_name, src_dir_fd=folder, dst_dir_fd=new_folder)
