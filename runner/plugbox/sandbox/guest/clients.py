"""Jobs that find an agent client in the sandbox, and write its configuration."""

from __future__ import annotations

import os

from plugbox.sandbox.guest.programs import locate
from plugbox.sandbox.guest.trees import remove

TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BufferedReader, BufferedWriter


def inspect(
    source: BufferedReader,
    sink: BufferedWriter,
    commands: list[str],
    natives: list[str],
    path: str,
    record: str,
    folders: list[str],
) -> None:
    """Print, apart by NULs: the client's real file, the start of the file `record`, and each entry of `folders`."""
    for command in commands:
        try:
            program = os.path.realpath(locate([command], path)[0])
        except OSError:
            continue
        beside = (os.path.normpath(f"{os.path.dirname(program)}/{native}") for native in natives)
        sink.write(os.fsencode(next(filter(os.path.isfile, beside), program)))
        break
    sink.write(b"\0")
    if os.path.isfile(record):
        with open(record, "rb") as file:
            sink.write(file.read(4096).replace(b"\0", b""))
    for folder in filter(os.path.isdir, folders):
        sink.writelines(os.fsencode(f"\0{folder}/{name}") for name in sorted(os.listdir(folder)))


def stage(
    source: BufferedReader,
    sink: BufferedWriter,
    clear: list[str],
    files: dict[str, str],
    links: dict[str, str],
    sql: dict[str, str],
) -> None:
    """Empty the folders in `clear`, then do as an adapter's `Launch` says. Each file appears whole or not at all."""
    for folder in clear:
        remove(folder)
        os.makedirs(folder)
    for path in (*files, *links):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    for path, text in files.items():
        with open(f"{path}.draft", "wb") as file:
            file.write(text.encode())
        os.replace(file.name, path)
    for path, folder in links.items():
        os.makedirs(folder, exist_ok=True)
        remove(path)
        os.symlink(folder, path)
    for path in filter(os.path.isfile, sql):
        import _sqlite3  # `sqlite3` adds only date adapters, and takes ten times as long to import.

        database = _sqlite3.connect(path)
        database.executescript(f"PRAGMA synchronous = NORMAL; {sql[path]}")
        database.close()
