"""Jobs that bring storage of format 1, where all programs had one home and one cache, to a pair for each plugin.

Nothing says which plugin wrote what. So the shared files are set aside, and each plugin that the session had gets a
copy when it first runs, without the downloads that are plainly another's. The agent keeps the old home, and its
conversations move out of it, so that it cannot read them in other projects. Every step can be done again after a
kill.
"""

from __future__ import annotations

import os
import stat

from plugbox.sandbox.guest.journal import lock, settle
from plugbox.sandbox.guest.packing import open_ignoring_mode
from plugbox.sandbox.guest.trees import remove
from plugbox.sandbox.guest.walk import FILE, FOLDER, walk_top_down
from plugbox.sandbox.layout import FORMAT_1, FORMAT_1_CONVERSATIONS, OWN_PROJECT

TYPE_CHECKING = False
if TYPE_CHECKING:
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
        _note_waiting(f"{draft}/{FORMAT_1}", {name: [] for name in plugins})
        _copy(f"{state}/home", f"{draft}/{FORMAT_1}/files", [FORMAT_1_CONVERSATIONS])
        if os.path.isdir(cache := f"{state}/cache") and not os.path.isdir(f"{state}/caches/{FORMAT_1}/files"):
            _note_waiting(f"{state}/caches/{FORMAT_1}", _downloads_of_others(state, plugins))
            os.rename(cache, f"{state}/caches/{FORMAT_1}/files")
            os.makedirs(cache, exist_ok=True)
    os.rename(draft, f"{state}/homes")


def _note_waiting(aside: str, left_out: dict[str, list[str]]) -> None:
    """A file for each plugin, with the paths that its copy goes without."""
    os.makedirs(f"{aside}/waiting", exist_ok=True)
    for name, paths in left_out.items():
        with open(f"{aside}/waiting/{name}", "wb") as note:
            note.write(os.fsencode("\0".join(paths)))


def _downloads_of_others(state: str, plugins: list[str]) -> dict[str, list[str]]:
    """For each plugin, the launchers' folders that its package does not mention and another package does.

    They are most of a cache, so a copy of each for every plugin could pass the session's disk limit.
    """
    words = {"uv": {b"uv"}, "npm/_cacache": {b"npm", b"npx"}, **_npx_packages(f"{state}/cache")}
    wanted = set().union(*words.values())
    roots = {name: root for name in plugins if os.path.isdir(root := f"{state}/plugins/{name}")}
    mentions = {name: _mentioned(root, wanted) for name, root in roots.items()}
    claimed = [path for path in words if any(words[path] & found for found in mentions.values())]
    return {name: [path for path in claimed if not words[path] & mentions.get(name, wanted)] for name in plugins}


def _npx_packages(cache: str) -> dict[str, set[bytes]]:
    """The names of the registry's packages in each of npx's folders."""
    import json

    packages = {}
    for name in os.listdir(f"{cache}/npm/_npx") if os.path.isdir(f"{cache}/npm/_npx") else ():
        try:
            with open(os.open(f"{cache}/npm/_npx/{name}/package.json", FILE), "rb") as file:
                versions = json.load(file)["dependencies"]
            if not any(mark in version for version in versions.values() for mark in ":/"):
                packages[f"npm/_npx/{name}"] = {package.encode() for package in versions}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            continue  # Then every plugin gets it.
    return packages


def _mentioned(root: str, words: set[bytes]) -> set[bytes]:
    """Those of `words` that stand in the package's own files."""
    found = set()
    installed = ("node_modules", ".venv")
    for folder, name, _, status in walk_top_down(os.open(root, os.O_RDONLY), lambda _, name: name in installed):
        if stat.S_ISREG(status.st_mode):
            with open(open_ignoring_mode(folder, name, status.st_mode), "rb") as file:
                text = file.read(16 << 20)
            found |= {word for word in words if word in text}
    return found


def hand_out(source: BufferedReader, sink: BufferedWriter, journal: str, plugins: list[str]) -> None:
    """Give those of `plugins` that wait for it their copy. Print a byte if others still wait."""
    lock(journal)
    state = os.path.dirname(journal)
    _move_conversations(state)
    for shared, parent in _SPLIT.items():
        if os.path.isdir(waiting := f"{state}/{parent}/{FORMAT_1}/waiting"):
            for name in set(os.listdir(waiting)).intersection(plugins):
                with open(os.open(f"{waiting}/{name}", FILE), "rb") as note:
                    left_out = os.fsdecode(note.read()).split("\0")
                _copy(f"{state}/{parent}/{FORMAT_1}/files", f"{state}/{parent}/{name}", left_out)
                moved = {f"{state}/{old}/": f"{state}/{new}/{name}/" for old, new in _SPLIT.items()}
                for folder in (parent, "data", "plugins") if shared == "home" else (parent,):
                    _repoint(f"{state}/{folder}/{name}", moved)
                remove(f"{waiting}/{name}")
            if os.listdir(waiting):
                sink.write(b".")
            else:
                remove(f"{state}/{parent}/{FORMAT_1}")


def _move_conversations(state: str) -> None:
    """Nothing says which project each is of, so all go to the session's own. A link keeps the paths in them true."""
    old, new = f"{state}/home/{FORMAT_1_CONVERSATIONS}", f"{state}/conversations/{OWN_PROJECT}"
    if os.path.isdir(old) and not os.path.islink(old) and not os.path.isdir(new):
        os.makedirs(os.path.dirname(new), exist_ok=True)
        os.rename(old, new)
        os.symlink(f"../conversations/{OWN_PROJECT}", old)


def _copy(origin: str, target: str, left_out: list[str]) -> None:
    """Keep modes, times, symlinks, and the hard links within it. No file is shared with another copy."""
    os.makedirs(target, exist_ok=True)
    if os.path.islink(origin) or not os.path.isdir(origin):
        return
    folders = []
    copies: dict[int, str] = {}
    for folder, name, path, status in walk_top_down(
        os.open(origin, FOLDER), lambda path, _: path in left_out, unlock=True
    ):
        if _is_copied(copy := f"{target}/{path}", status):  # A server's start limit may have cut a long copy off.
            continue
        if os.path.islink(copy) or not os.path.isdir(copy) or not os.access(copy, os.W_OK):
            remove(copy)
        if stat.S_ISDIR(status.st_mode):
            os.makedirs(copy, exist_ok=True)
            folders.append((copy, status))
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(name, dir_fd=folder), copy)
        elif status.st_ino in copies:
            os.link(copies[status.st_ino], copy)
        elif stat.S_ISREG(status.st_mode):
            copies[status.st_ino] = copy
            with open(open_ignoring_mode(folder, name, status.st_mode), "rb", 0) as old, open(copy, "xb", 0) as new:
                while os.sendfile(new.fileno(), old.fileno(), None, 1 << 30):
                    pass
            _keep_status(copy, status)
    for copy, status in reversed(folders):
        _keep_status(copy, status)


def _is_copied(copy: str, original: os.stat_result) -> bool:
    """A file gets its time last."""
    return (
        stat.S_ISREG(original.st_mode) and os.path.isfile(copy) and os.lstat(copy).st_mtime_ns == original.st_mtime_ns
    )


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
