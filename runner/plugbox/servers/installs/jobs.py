"""Jobs that finish an install in its clean sandbox, and that judge whether a session can use one.

They run in the guest, and so on Python 3.9 with the standard library alone.
"""

from __future__ import annotations

import marshal
import os

from plugbox.sandbox.guest.trees import remove

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from io import BufferedReader, BufferedWriter

#: Names in an install's root. The first two are gone from a finished one.
DOWNLOADS, _LISTING, COMPILE_CACHE, VENV, PROJECT = ".downloads", ".listing", ".compile-cache", "venv", "project"
#: What `survey` answers.
OWN_SETUP, HAS_CHANGES, UNTOUCHED = b"o", b"c", b"u"
#: What an installer leaves in a project, and no server needs.
_BY_PRODUCTS = ("__pycache__", ".egg-info", "build", "uv.lock", "bun.lock", "bun.lockb", "package-lock.json")


def survey(
    source: BufferedReader, sink: BufferedWriter, signs: list[tuple[str, str]], configs: list[str], changes: str
) -> None:
    """Whether the session has a download or a registry of its own; else whether it has written in the install.

    A sign is a path, with a pattern that must match below it or with none. A config counts if it names an index.
    """
    if any(_matches(*sign) for sign in signs) or any(names_index(_start_of(path)) for path in configs):
        sink.write(OWN_SETUP)
    else:
        has_changes = any(files and not _is_compiled(folder) for folder, _, files in os.walk(changes))
        sink.write(HAS_CHANGES if has_changes else UNTOUCHED)


def _matches(path: str, pattern: str) -> bool:
    if not pattern:
        return os.path.lexists(path) and not (os.path.islink(path) and path.endswith("/node_modules"))
    if not os.path.isdir(path):
        return False
    import glob

    return any(glob.iglob(f"{glob.escape(path)}/{pattern}"))


def names_index(config: bytes) -> bool:
    return b"registry" in config or b"index" in config


def _start_of(path: str) -> bytes:
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read(1 << 20)


def _is_compiled(path: str) -> bool:
    return bool({"__pycache__", COMPILE_CACHE} & set(path.split("/")))


def link(source: BufferedReader, sink: BufferedWriter, path: str, target: str) -> None:
    if not os.path.islink(path):
        try:
            os.symlink(target, path)
        except FileExistsError:
            return  # Another server of the plugin was quicker.


def find_commands(source: BufferedReader, sink: BufferedWriter, names: list[str], path: str) -> None:
    """Those of `names` that the sandbox has, with spaces between them."""
    found = [name for name in names if any(os.access(f"{folder}/{name}", os.X_OK) for folder in path.split(":"))]
    sink.write(" ".join(found).encode())


def read(source: BufferedReader, sink: BufferedWriter, path: str) -> None:
    with open(path, "rb") as file:
        sink.write(file.read())


def write(source: BufferedReader, sink: BufferedWriter, files: dict[str, str]) -> None:
    for path, text in files.items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(text.encode())


def begin(source: BufferedReader, sink: BufferedWriter, root: str, watched: list[str], copied: str | None) -> None:
    """Give the installer a project to work in, and note what the folders in `watched` hold before it runs."""
    if copied:
        import shutil

        shutil.copytree(copied, f"{root}/{PROJECT}", symlinks=True)
    _note(root, watched)


def finish(
    source: BufferedReader, sink: BufferedWriter, root: str, watched: list[str], made: str | None, modules: str | None
) -> None:
    """Describe the install as JSON, and note its files for `tidy`.

    `made` is a virtual environment to move into place, and `modules` the folder in which Node's installer worked.
    """
    import json

    if made:
        os.rename(made, f"{root}/{VENV}")
    strays = [path for path in _new(root, watched) if not any(part.endswith(_BY_PRODUCTS) for part in path.split("/"))]
    found: dict[str, object] = {"stray": strays[0] if strays else None}
    if modules:
        locks = [f"{modules}/{name}" for name in ("node_modules/.package-lock.json", "bun.lock", "bun.lockb")]
        found |= {"fingerprint": _digest(locks), "commands": _names(f"{modules}/node_modules/.bin")}
        if modules == root:
            with open(f"{root}/package.json", "rb") as file:
                found["package"] = name = next(iter(json.load(file)["dependencies"]))
            with open(f"{root}/node_modules/{name}/package.json", "rb") as file:
                own = json.load(file).get("bin", {})
            own = {name.rpartition("/")[2]: own} if isinstance(own, str) else own
            found["own_commands"] = {key.rpartition("/")[2]: value for key, value in own.items()}
    else:
        import glob

        versions = sorted(glob.glob(f"{glob.escape(root)}/{VENV}/lib/*/site-packages/*.dist-info"))
        records = [f"{folder}/{name}" for folder in versions for name in ("METADATA", "direct_url.json")]
        found |= {"fingerprint": _digest(records), "commands": _names(f"{root}/{VENV}/bin")}
    remove(f"{root}/{DOWNLOADS}")
    _note(root, [root])
    sink.write(json.dumps(found).encode())


def tidy(source: BufferedReader, sink: BufferedWriter, root: str) -> None:
    """Remove what a trial run has added, but compiled code. A key that it made must not reach every session."""
    for path in sorted(_new(root, [root]), reverse=True):
        if not _is_compiled(path):
            remove(path)
    remove(f"{root}/{_LISTING}")


def _paths(folders: list[str], root: str) -> Iterator[str]:
    """Only below `root` itself are folders listed, and `node_modules`."""
    for top in folders:
        for folder, inner, files in os.walk(top):
            if top != root and "node_modules" in inner:
                inner.remove("node_modules")
            yield from (f"{folder}/{name}" for name in (files + inner if top == root else files))


def _note(root: str, folders: list[str]) -> None:
    with open(f"{root}/{_LISTING}", "wb") as file:
        file.write(marshal.dumps(set(_paths(folders, root))))


def _new(root: str, folders: list[str]) -> list[str]:
    with open(f"{root}/{_LISTING}", "rb") as file:
        before = marshal.loads(file.read())
    return [path for path in _paths(folders, root) if path not in before]


def _names(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []


def _digest(paths: list[str]) -> str:
    import hashlib

    digest = hashlib.sha256()
    for path in filter(os.path.isfile, paths):
        with open(path, "rb") as file:
            digest.update(file.read())
    return digest.hexdigest()
