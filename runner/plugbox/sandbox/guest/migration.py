"""Jobs that bring storage of format 1, where all programs had one home and one cache, to a pair for each plugin.

Nothing says which plugin wrote what. So the shared files are set aside, and each plugin that the session had gets a
copy when it first runs. The agent keeps the old home, and its conversations are copied to nobody. Every step can be
done again after a kill.
"""

from __future__ import annotations

import os
import stat

from plugbox.sandbox.guest.journal import lock, settle
from plugbox.sandbox.guest.packing import open_ignoring_mode
from plugbox.sandbox.guest.trees import remove
from plugbox.sandbox.guest.walk import FILE, FOLDER, nothing, walk_top_down
from plugbox.sandbox.layout import FORMAT_1

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from io import BufferedReader, BufferedWriter

#: Each shared folder, and the folder that now holds one for each plugin. Names in the state folder.
_SPLIT = {"home": "homes", "cache": "caches"}


def recover(source: BufferedReader, sink: BufferedWriter, journal: str, workspace: str | None) -> None:
    """Finish or undo an interrupted restore, and then set aside what format 1 shared."""
    settle(source, sink, journal, workspace)
    if not os.path.isdir(f"{os.path.dirname(journal)}/homes"):
        set_aside(os.path.dirname(journal))


def set_aside(state: str) -> None:
    """The last step makes `homes`, which marks the storage as format 2."""
    remove(draft := f"{state}/homes.draft")
    os.mkdir(draft)
    if plugins := os.listdir(f"{state}/data"):
        _note_waiting(f"{draft}/{FORMAT_1}", plugins)
        _copy(f"{state}/home", f"{draft}/{FORMAT_1}/files", lambda path, _: path == ".plugbox")
        if os.path.isdir(cache := f"{state}/cache") and not os.path.isdir(f"{state}/caches/{FORMAT_1}/files"):
            _note_waiting(f"{state}/caches/{FORMAT_1}", plugins)
            os.rename(cache, f"{state}/caches/{FORMAT_1}/files")
            os.makedirs(cache, exist_ok=True)
    os.rename(draft, f"{state}/homes")


def _note_waiting(aside: str, plugins: list[str]) -> None:
    for name in plugins:
        os.makedirs(f"{aside}/waiting/{name}", exist_ok=True)


def hand_out(source: BufferedReader, sink: BufferedWriter, journal: str, plugins: list[str]) -> None:
    """Give those of `plugins` that wait for it their copy. Print a byte if others still wait."""
    lock(journal)
    state = os.path.dirname(journal)
    for shared, parent in _SPLIT.items():
        if os.path.isdir(waiting := f"{state}/{parent}/{FORMAT_1}/waiting"):
            for name in set(os.listdir(waiting)).intersection(plugins):
                _copy(f"{state}/{parent}/{FORMAT_1}/files", f"{state}/{parent}/{name}")
                moved = {f"{state}/{old}/": f"{state}/{new}/{name}/" for old, new in _SPLIT.items()}
                for folder in (parent, "data", "plugins") if shared == "home" else (parent,):
                    _repoint(f"{state}/{folder}/{name}", moved)
                remove(f"{waiting}/{name}")
            if os.listdir(waiting):
                sink.write(b".")
            else:
                remove(f"{state}/{parent}/{FORMAT_1}")


def _copy(origin: str, target: str, omit: Callable[[str, str], bool] = nothing) -> None:
    """Keep modes, times and symlinks. No file is shared with another copy, as a hard link would be."""
    os.makedirs(target, exist_ok=True)
    if os.path.islink(origin) or not os.path.isdir(origin):
        return
    folders = []
    for folder, name, path, status in walk_top_down(os.open(origin, FOLDER), omit, unlock=True):
        remove(copy := f"{target}/{path}")
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(copy)
            folders.append((copy, status))
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(name, dir_fd=folder), copy)
        elif stat.S_ISREG(status.st_mode):
            with open(open_ignoring_mode(folder, name, status.st_mode), "rb", 0) as old, open(copy, "xb", 0) as new:
                while os.sendfile(new.fileno(), old.fileno(), None, 1 << 30):
                    pass
            _keep_status(copy, status)
    for copy, status in reversed(folders):
        _keep_status(copy, status)


def _keep_status(path: str, status: os.stat_result) -> None:
    os.chmod(path, status.st_mode & 0o1777)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _repoint(root: str, moved: dict[str, str]) -> None:
    """Symlinks and virtual environments that name the shared folders must now name the plugin's own."""
    if os.path.islink(root) or not os.path.isdir(root):
        return
    for folder, name, _, status in walk_top_down(os.open(root, FOLDER)):
        try:
            if stat.S_ISLNK(status.st_mode):
                if (target := _replaced(old := os.readlink(name, dir_fd=folder), moved)) != old:
                    os.unlink(name, dir_fd=folder)
                    os.symlink(target, name, dir_fd=folder)
            elif name == "pyvenv.cfg" and stat.S_ISREG(status.st_mode) and status.st_size < 1 << 16:
                with open(os.open(name, FILE | os.O_RDWR, dir_fd=folder), "r+b") as file:
                    text = _replaced(os.fsdecode(file.read()), moved)
                    file.seek(0)
                    file.write(os.fsencode(text))  # It is never shorter.
        except PermissionError:
            continue


def _replaced(text: str, moved: dict[str, str]) -> str:
    for old, new in moved.items():
        text = text.replace(old, new)
    return text
