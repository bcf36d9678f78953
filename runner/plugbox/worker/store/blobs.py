"""Keeps files in the store, in parts, so that none is in memory whole or holds up other writes."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO

from sqlalchemy import Connection, func, select

from plugbox.state import using_state
from plugbox.worker.store.database import Database
from plugbox.worker.store.tables import blobs

_PART_BYTES = 1 << 20


async def put(database: Database, name: str, file: IO[bytes]) -> None:
    """A name always stands for the same content. The last part is empty, and says that the blob is whole."""

    def insert(part: int, data: bytes, connection: Connection) -> None:
        if not connection.execute(blobs.update().filter_by(name=name, part=part).values(used=time.time())).rowcount:
            row = {"name": name, "part": part, "data": data, "last": not data, "used": time.time()}
            connection.execute(blobs.insert(), row)

    for part in count():
        with using_state():
            data = await asyncio.to_thread(file.read, _PART_BYTES)
        await database.write(partial(insert, part, data), synced=not data)
        if not data:
            return


async def put_file(database: Database, name: str, path: Path) -> None:
    """As `put`, but a blob that is whole is only marked as used."""
    if not await database.change(blobs.update().filter_by(name=name, last=True).values(used=time.time())):
        with using_state(), path.open("rb") as file:
            await put(database, name, file)


def parts(database: Database, name: str, missing: Callable[[], Exception]) -> Iterator[bytes]:
    """Each step blocks. `missing` is raised if the blob is not whole, or is deleted meanwhile."""

    def read(part: int, connection: Connection) -> bytes | None:
        data: bytes | None = connection.scalar(select(blobs.c.data).filter_by(name=name, part=part))
        return data

    for part in count():
        if (data := database.read_now(partial(read, part))) is None:
            raise missing()
        if not data:
            return
        yield data


async def delete(database: Database, name: str, *, unused_since: float = float("inf")) -> None:
    later = blobs.alias()
    is_used = select(later.c.name).where(later.c.name == name, later.c.used >= unused_since).exists()
    await database.change(blobs.delete().where(blobs.c.name == name, ~is_used))


async def delete_unused(database: Database, kept: Collection[str], before: float) -> None:
    """Delete each blob that is not in `kept`, and was last put before that time."""
    for row in await database.rows(select(blobs.c.name).group_by(blobs.c.name).having(func.max(blobs.c.used) < before)):
        if row.name not in kept:
            await delete(database, row.name, unused_since=before)
