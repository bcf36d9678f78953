"""Runs once, as root, in the build that fits an image for sandboxes. Its arguments are those of `main`."""

import json
import os
import shutil
import sys

OLDEST = (3, 9)


def main(additions: str, uid: str, gid: str, python: str, home: str, *folders: str) -> None:
    if sys.version_info < OLDEST:
        sys.exit("its python3 is older than 3.9")
    import ctypes  # noqa: F401  # The guest needs it, and some builds of Python lack it.

    os.makedirs(os.path.dirname(python), exist_ok=True)
    if sys.executable != python:
        if os.path.lexists(python):
            os.unlink(python)
        os.symlink(os.path.realpath(sys.executable), python)
    wrappers, links = json.loads(additions)
    for path, target in links.items():
        if not os.path.lexists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.symlink(target, path)
    for program, path, text in wrappers:
        if shutil.which(program) and not os.path.lexists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "w") as file:
                file.write(text)
            os.chmod(path, 0o755)
    # The engine copies what an image has here into each new volume.
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    # Node, git and ssh fail for a uid that has no name.
    entries = {"/etc/passwd": ["plugbox", "x", uid, gid, "", home, "/bin/sh"], "/etc/group": ["plugbox", "x", gid, ""]}
    for path, entry in entries.items():
        with open(path, "a+") as file:
            file.seek(0)
            rows = [line.split(":") for line in file.read().splitlines()]
            rows = [row for row in rows if row[0] != entry[0] and row[2:3] != entry[2:3]]
            file.truncate(0)
            file.writelines(":".join(row) + "\n" for row in [*rows, entry])


if __name__ == "__main__":
    main(*sys.argv[1:])
