"""Finds the files that tasks make. An artifact is a file of the workspace, and is read from there."""

from collections.abc import Collection, Sequence
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, select

from plugbox.sessions.data.files import Entry
from plugbox.worker.store.database import Database
from plugbox.worker.store.tables import artifacts

#: A session lists this many, the newest first.
MOST_ARTIFACTS = 1000


class Artifact(Struct, frozen=True):
    """A file of a session's workspace. Its `id` follows from its path."""

    id: str
    path: str
    size: int
    modified: float


def update_artifacts(
    connection: Connection, session_id: str, found: Sequence[Entry], inputs: Collection[str], began: float
) -> list[Artifact]:
    """Store the workspace's files after a task, and return those that it made or changed.

    `found` has the newest first. The task's `inputs` were written before it `began`.
    """
    before = {row.path: row for row in connection.execute(select(artifacts).filter_by(session=session_id))}
    oldest = min(row.modified for row in before.values()) if len(before) >= MOST_ARTIFACTS else float("-inf")
    rows, changed = [], []
    # Names that are not UTF-8 may read alike.
    for entry in {it.path: it for it in found[:MOST_ARTIFACTS]}.values():
        name = sha256(f"{session_id}/{entry.path}".encode()).hexdigest()[:32]
        file, old = Artifact(f"file_{name}", entry.path, entry.size, entry.modified), before.get(entry.path)
        if old and (old.size, old.modified) == (file.size, file.modified):
            made = old.made
        elif (made := not (file.path in inputs and file.modified <= began)) and (old or file.modified > oldest):
            changed.append(file)
        rows.append(asdict(file) | {"session": session_id, "made": made})
    connection.execute(artifacts.delete().filter_by(session=session_id))
    if rows:
        connection.execute(artifacts.insert(), rows)
    return sorted(changed, key=lambda it: it.path)


async def read_artifacts(database: Database, session_id: str, **where: str) -> list[Artifact]:
    """What the session's tasks have made and not deleted, by path."""
    query = select(artifacts).filter_by(session=session_id, made=True, **where).order_by(artifacts.c.path)
    return [Artifact(row.id, row.path, row.size, row.modified) for row in await database.rows(query)]
