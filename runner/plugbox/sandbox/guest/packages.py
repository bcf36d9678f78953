"""Jobs that write packages into the sandbox, each whole or not at all."""

from __future__ import annotations

import marshal
import os

from plugbox.sandbox.guest.system import write_all
from plugbox.sandbox.guest.trees import remove

TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BufferedReader, BufferedWriter

ALONE, MISSING, AMONG_OTHERS = range(3)


def write(source: BufferedReader, sink: BufferedWriter, roots: list[str], folders: list[str]) -> None:
    """Answer with one byte per root, which says how it stands; then read each missing package's list and bytes."""
    for folder in folders:
        os.makedirs(folder, exist_ok=True)
    sink.write(states := bytes(map(_state, roots)))
    sink.flush()
    for index, root in enumerate(roots):
        if states[index] == MISSING:
            draft = f"{root}.{os.urandom(6).hex()}.draft"
            try:
                _fill(source, draft)
                _publish(draft, root)
            finally:
                remove(draft)


def _state(root: str) -> int:
    if not os.path.isdir(root):
        return MISSING
    return AMONG_OTHERS if len(os.listdir(os.path.dirname(root))) > 1 else ALONE


def _publish(draft: str, root: str) -> None:
    try:
        os.rename(draft, root)
    except OSError:
        if not os.path.isdir(root):  # Else another command wrote the same package meanwhile.
            raise


def _fill(source: BufferedReader, root: str) -> None:
    files = marshal.loads(source.read(int(source.readline())))
    for folder in {"", *(os.path.dirname(file[0]) for file in files)}:
        os.makedirs(f"{root}/{folder}", exist_ok=True)
    for path, size, executable, link in files:
        target = f"{root}/{path}"
        if link is not None:
            os.symlink(os.path.relpath(f"{root}/{link}", os.path.dirname(target)), target)
            continue
        fd = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755 if executable else 0o644)
        try:
            while size:
                if not (piece := source.read1(min(size, 1 << 20))):
                    raise EOFError("the package was cut off")
                size -= len(piece)
                write_all(fd, piece)
        finally:
            os.close(fd)


def prune(source: BufferedReader, sink: BufferedWriter, parents: list[str], keep: list[str]) -> None:
    """Remove old versions and abandoned drafts: all in `parents` but `keep`."""
    for parent in filter(os.path.isdir, parents):
        for path in {f"{parent}/{name}" for name in os.listdir(parent)} - set(keep):
            # Out of the way first, so that a crash never leaves half a package under a root's name.
            os.rename(path, doomed := f"{parent}/{os.urandom(6).hex()}.draft")
            remove(doomed)
