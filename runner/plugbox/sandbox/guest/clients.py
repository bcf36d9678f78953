"""Jobs that find an agent client in the sandbox, write its configuration, and match its hooks."""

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
    """Print, apart by NULs: the client's real file, the start of the file `record`, and each entry of `folders`.

    A space precedes a record that exists, so that an empty one differs from none.
    """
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
        sink.write(b" ")
        with open(record, "rb") as file:
            sink.write(file.read(4096).replace(b"\0", b""))
    for folder in filter(os.path.isdir, folders):
        sink.writelines(os.fsencode(f"\0{folder}/{name}") for name in sorted(os.listdir(folder)))


def search(source: BufferedReader, sink: BufferedWriter, pattern: str, names: list[str]) -> None:
    """Print 1 or 0 for each name: whether `pattern` is found in it. A stranger's pattern could stall the worker."""
    import re

    sink.write(b"".join(b"1" if re.search(pattern, name) else b"0" for name in names))


def stage(
    source: BufferedReader,
    sink: BufferedWriter,
    clear: list[str],
    files: dict[str, str],
    links: dict[str, str],
    sql: dict[str, str],
    state: str = "",
    conversation: str = "",
) -> None:
    """Empty the folders in `clear`, then do as an adapter's `Launch` says. Each file appears whole or not at all.

    Print something if a file of `conversation` in the folder `state` was damaged.
    """
    for folder in clear:
        remove(folder)
        os.makedirs(folder)
    for folder, _, names in os.walk(state):
        for name in names:
            if _mend(f"{folder}/{name}", conversation):
                sink.write(b"!")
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
        _execute(path, f"PRAGMA synchronous = NORMAL; {sql[path]}")


def bring_over(source: BufferedReader, sink: BufferedWriter, origin: str, state: str, conversation: str) -> None:
    """Copy a conversation's files from the folder `origin`, unless `state` has them. A database goes as a whole."""
    import shutil

    paths = [f"{folder}/{name}" for folder, _, names in os.walk(origin) for name in names]
    wanted = [path for path in paths if _is_of(path[len(origin) :], conversation)]
    for database in (
        path for path in paths if path.endswith(".db") and not os.path.exists(state + path[len(origin) :])
    ):
        files = [path for path in paths if path.startswith(database)]
        wanted += files if any(_mentions(path, conversation) for path in files) else []
    for path in wanted:
        if not os.path.lexists(copy := state + path[len(origin) :]):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            shutil.copy2(path, copy, follow_symlinks=False)


def _mentions(path: str, text: str) -> bool:
    with open(path, "rb") as file:
        return text.encode() in file.read()


def _is_of(path: str, conversation: str) -> bool:
    """Gemini CLI names a file for the start of the id."""
    return conversation in path or f"-{conversation[:8]}." in path


def _mend(path: str, conversation: str) -> bool:
    """Whether the file is empty or cut. A log then loses its last, partial line, and any other file is set aside."""
    ours = _is_of(path, conversation)  # A database holds all conversations.
    if ours and path.endswith(".jsonl.zstd") and os.path.isfile(path):
        return _frames_are_cut(path)  # DeepSeek Harness mends its log by itself, but in silence.
    if os.path.islink(path) or not (path.endswith(".db") or (ours and path.endswith((".json", ".jsonl")))):
        return False
    if path.endswith(".jsonl") and os.path.getsize(path):
        with open(path, "r+b") as file:
            file.seek(-1, os.SEEK_END)
            if file.read(1) == b"\n":
                return False
            file.seek(0)
            if file.truncate(sum(len(line) for line in file if line.endswith(b"\n"))):
                return True
    elif os.path.getsize(path):
        cut = _journal_is_cut(f"{path}-wal")  # Opening the database drops the part that is cut.
        if _readable(path):
            return cut
    for each in filter(os.path.exists, (path, f"{path}-wal", f"{path}-shm")):
        os.replace(each, f"{each}.damaged")
    return True


def _frames_are_cut(path: str) -> bool:
    """Follow the headers of Zstandard's frames and blocks (RFC 8878), which must lead to the file's very end."""
    with open(path, "rb") as file:
        while len(head := file.read(5)) == 5:
            flags = head[4]
            has_window = not flags & 0x20
            file.seek(has_window + (0, 1, 2, 4)[flags & 3] + (not has_window, 2, 4, 8)[flags >> 6], os.SEEK_CUR)
            block = 0
            while not block & 1:
                if len(head := file.read(3)) < 3:
                    return True
                block = int.from_bytes(head, "little")
                file.seek(1 if block & 6 == 2 else block >> 3, os.SEEK_CUR)
            file.seek(flags & 4, os.SEEK_CUR)  # The checksum.
        return bool(head) or file.tell() != os.path.getsize(path)


def _journal_is_cut(path: str) -> bool:
    """SQLite's write-ahead log has a header of 32 bytes, and then pages with a header of 24 each."""
    if not os.path.isfile(path) or not (size := os.path.getsize(path)):
        return False
    with open(path, "rb") as file:
        return bool((size - 32) % (int.from_bytes(file.read(12)[8:], "big") + 24))


def _readable(path: str) -> bool:
    if path.endswith(".json"):
        import json

        try:
            with open(path, "rb") as file:
                json.load(file)
        except ValueError:
            return False
        return True
    import _sqlite3

    try:
        _execute(path, "SELECT count(*) FROM sqlite_master")
    except _sqlite3.OperationalError:  # It is locked, or the disk is full.
        return True
    except _sqlite3.DatabaseError:
        return False
    return os.path.getsize(path) % 512 == 0  # SQLite writes whole pages, and reads a cut one as zeros.


def _execute(path: str, script: str) -> None:
    import _sqlite3  # `sqlite3` adds only date adapters, and takes ten times as long to import.

    database = _sqlite3.connect(path)
    try:
        database.executescript(script)
    finally:
        database.close()
