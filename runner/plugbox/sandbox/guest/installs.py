"""Jobs that seal a shared install, and that copy one into a session where it cannot be mounted.

A copy goes into the folder of the session's changes, and replaces nothing there. A manifest beside that folder lists
what was copied, so that the session's own files can be told from the rest. The plugin can write all of this, so no
link is followed, and the manifest is trusted only with the plugin's own files.
"""

from __future__ import annotations

import fcntl
import os
import stat

from plugbox.sandbox.guest.tar import BLOCK, DIRECTORY, END, REGULAR, SYMLINK, entries, exactly, header
from plugbox.sandbox.guest.trees import remove
from plugbox.sandbox.guest.walk import FILE, FOLDER, walk_top_down

TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BufferedReader, BufferedWriter

# The endings of the names beside an install's folder.
_MANIFEST, _COMPLETE, _DRAFT = ".copy-manifest", ".copy-id", ".copy-draft"
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_MAX_MANIFEST = 1 << 28


def _enter_parent(path: str) -> str:
    """Change to the folder that holds `path`, making it if it is missing, and return the last name."""
    os.chdir("/")
    *parents, name = path.strip("/").split("/")
    for parent in parents:
        os.makedirs(parent, exist_ok=True)
        os.fchdir(os.open(parent, FOLDER))
    return name


def _read(path: str, most: int) -> bytes:
    try:
        with open(os.open(path, FILE), "rb") as file:
            return file.read(most) or b""
    except OSError:
        return b""


def _write(path: str, content: bytes) -> None:
    with open(os.open(path, _NEW_FILE, 0o644), "wb") as file:
        file.write(content)


def make_room(source: BufferedReader, sink: BufferedWriter, changes: str) -> None:
    """Make the folder of changes. Print the id of the install that was copied into it, or `?` for part of a copy."""
    os.makedirs(name := _enter_parent(changes), exist_ok=True)
    if os.path.lexists(name + _MANIFEST):
        sink.write(_read(name + _COMPLETE, 100) or b"?")


def link(source: BufferedReader, sink: BufferedWriter, changes: str, root: str) -> None:
    """Make `root` lead to the folder of changes, unless the sandbox's mounts do that already."""
    if not os.path.lexists(root):
        os.symlink(changes, _enter_parent(root))


def seal(source: BufferedReader, sink: BufferedWriter, install: str, storage: list[str]) -> None:
    """End every program, and delete all of the storage but the install."""
    from contextlib import suppress

    with suppress(ProcessLookupError):
        os.kill(-1, 9)
    os.open(_enter_parent(install), FOLDER)  # The worker and the engine will follow this path, so no part is a link.
    folders = list(storage)
    for folder in folders:
        for path in (f"{folder}/{name}" for name in os.listdir(folder)):
            if install.startswith(path + "/"):
                folders.append(path)
            elif path != install:
                remove(path)


def pack(source: BufferedReader, sink: BufferedWriter, install: str) -> None:
    """Write the install as a tar archive, each folder before its content."""
    for folder, name, path, status in walk_top_down(os.open(_enter_parent(install), FOLDER), unlock=True):
        member, mode, mtime = os.fsencode(path), status.st_mode & 0o777, int(status.st_mtime)
        if stat.S_ISDIR(status.st_mode):
            sink.write(header(member, DIRECTORY, mode, mtime))
        elif stat.S_ISLNK(status.st_mode):
            sink.write(header(member, SYMLINK, mode, mtime, link=os.fsencode(os.readlink(name, dir_fd=folder))))
        elif stat.S_ISREG(status.st_mode):
            sink.write(header(member, REGULAR, mode, mtime, status.st_size))
            with open(os.open(name, FILE, dir_fd=folder), "rb", 0) as file:
                while piece := file.read(1 << 20):
                    sink.write(piece)
            sink.write(END[: -status.st_size % BLOCK])
    sink.write(END)


def copy(source: BufferedReader, sink: BufferedWriter, changes: str, install_id: str) -> None:
    """Put the archive on stdin in the place of any earlier copy."""
    name = _lock(changes)
    if _read(name + _COMPLETE, 100) == install_id.encode():
        return  # Another command was first.
    draft = name + _DRAFT
    remove(draft)
    os.mkdir(draft)
    try:
        manifest = _unpack(source, os.open(draft, FOLDER))
        _drop_copy(name)
        _write(name + _MANIFEST, b"\0".join(manifest))
        _move_missing(os.open(draft, FOLDER), os.open(name, FOLDER))
        _write(name + _COMPLETE, install_id.encode())
    finally:
        remove(draft)


def drop_copy(source: BufferedReader, sink: BufferedWriter, changes: str) -> None:
    """Delete what was copied and has not changed since."""
    _drop_copy(_lock(changes))


def copied_paths(installs: str) -> set[str]:
    """What a checkpoint leaves out below the folder of all plugins' installs, as relative paths."""
    found: set[str] = set()
    for plugin in os.listdir(installs):
        if os.path.islink(folder := f"{installs}/{plugin}") or not os.path.isdir(folder):
            continue
        for name in os.listdir(folder):
            if name.endswith((_MANIFEST, _COMPLETE, _DRAFT)):
                found.add(f"{plugin}/{name}")
            elif os.path.lexists(f"{folder}/{name}{_MANIFEST}") and stat.S_ISDIR(os.lstat(f"{folder}/{name}").st_mode):
                found.update(f"{plugin}/{name}/{path}" for path in _unchanged(f"{folder}/{name}"))
    return found


def _lock(changes: str) -> str:
    """Wait until no other sandbox of the session works on this copy. The lock ends with the job."""
    name = _enter_parent(changes)
    fcntl.flock(os.open(name, FOLDER), fcntl.LOCK_EX)
    return name


def _describe(path: str, status: os.stat_result) -> bytes:
    """An entry of the manifest. Copied files have whole seconds in the past, so any write changes the entry."""
    version = (0, 0) if stat.S_ISDIR(status.st_mode) else (status.st_mtime_ns, status.st_size)
    return b"%o %d %d %b" % (stat.S_IFMT(status.st_mode), *version, os.fsencode(path))


def _unchanged(changes: str) -> set[str]:
    """The paths that are as they were copied. A folder counts if all in it does."""
    manifest = set(_read(changes + _MANIFEST, _MAX_MANIFEST).split(b"\0"))
    paths = set()
    for _, _, path, status in walk_top_down(os.open(changes, FOLDER), unlock=True):
        if _describe(path, status) in manifest:
            paths.add(path)
        else:
            while (path := os.path.dirname(path)) in paths:
                paths.remove(path)
    return paths


def _drop_copy(name: str) -> None:
    remove(name + _COMPLETE)
    unchanged, parent = _unchanged(name), os.open(".", FOLDER)
    for folder, entry, path, _ in walk_top_down(os.open(name, FOLDER), unlock=True):
        if path in unchanged:
            os.fchdir(folder)
            remove(entry)
    os.fchdir(parent)
    remove(name + _MANIFEST)


def _unpack(source: BufferedReader, top: int) -> list[bytes]:
    """Write what `pack` wrote, and return its manifest."""
    manifest, folders = [], [top]
    for member, kind, mode, mtime, size, target in entries(source):
        while len(folders) > member.count(b"/") + 1:
            os.close(folders.pop())
        folder, name = folders[-1], os.path.basename(member)
        if kind == DIRECTORY:
            os.mkdir(name, mode | 0o700, dir_fd=folder)
            folders.append(os.open(name, FOLDER, dir_fd=folder))
        elif kind == SYMLINK:
            os.symlink(target, name, dir_fd=folder)
        else:
            with open(os.open(name, _NEW_FILE, mode, dir_fd=folder), "wb") as file:
                for done in range(0, size, 1 << 20):
                    file.write(exactly(source, min(size - done, 1 << 20)))
        os.utime(name, (mtime, mtime), dir_fd=folder, follow_symlinks=False)  # Python's bytecode depends on it.
        manifest.append(_describe(os.fsdecode(member), os.stat(name, dir_fd=folder, follow_symlinks=False)))
    return manifest


def _move_missing(draft: int, folder: int) -> None:
    """Move into `folder` all that it lacks. An overlay's mark for a deleted file counts as lacking."""
    for name in os.listdir(draft):
        try:
            mode = os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode
        except FileNotFoundError:
            mode = 0
        if stat.S_ISCHR(mode):
            os.unlink(name, dir_fd=folder)
        if not mode or stat.S_ISCHR(mode):
            os.rename(name, name, src_dir_fd=draft, dst_dir_fd=folder)
        elif stat.S_ISDIR(mode) and stat.S_ISDIR(os.stat(name, dir_fd=draft, follow_symlinks=False).st_mode):
            _move_missing(os.open(name, FOLDER, dir_fd=draft), os.open(name, FOLDER, dir_fd=folder))
    os.close(draft)
    os.close(folder)
