"""Creates the tables, and copies into them what format 1 kept in files. A damaged file costs only itself."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sa
from alembic import op

from plugbox.errors import StateError
from plugbox.log import log

revision, down_revision = "1", None
_EVENT = re.compile(rb'\d{10}\.\d{3} \{"type":"[^\0]*\}\n')
_ROW_BYTES = 64 << 10


def _column(name: str, kind: Any = sa.Text, *arguments: Any, nullable: bool = False, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, *arguments, nullable=nullable, autoincrement=False, **options)


def upgrade(home: Path | None) -> None:
    harnesses = op.create_table(
        "harnesses",
        _column("principal", primary_key=True),
        _column("id", primary_key=True),
        _column("created", sa.Double),
        _column("document", sa.LargeBinary),
    )
    sessions = op.create_table(
        "sessions",
        _column("id", primary_key=True),
        _column("principal", index=True),
        _column("configuration", sa.LargeBinary, nullable=True),
        _column("lost", sa.Boolean),
    )
    turns = op.create_table(
        "turns",
        _column("session", sa.Text, sa.ForeignKey("sessions.id", ondelete="CASCADE"), primary_key=True),
        _column("id", primary_key=True),
        _column("created", sa.Double),
        _column("worker", nullable=True),
        _column("document", sa.LargeBinary),
    )
    events = op.create_table(
        "events",
        _column("session", primary_key=True),
        _column("turn", primary_key=True),
        _column("until", sa.BigInteger, primary_key=True),
        _column("lines", sa.LargeBinary),
        sa.ForeignKeyConstraint(["session", "turn"], ["turns.session", "turns.id"], ondelete="CASCADE"),
    )
    op.create_table("principals", _column("name", primary_key=True), _column("document", sa.LargeBinary))
    op.create_table(
        "tokens",
        _column("id", primary_key=True),
        _column("principal", sa.Text, sa.ForeignKey("principals.name", ondelete="CASCADE")),
        _column("digest", unique=True),
        _column("created", sa.Double),
    )
    counts = "turns", "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"
    op.create_table(
        "usage",
        *(_column(name, primary_key=True) for name in ("principal", "month", "model")),
        *(_column(name, sa.BigInteger) for name in counts),
    )

    if not home:
        return

    def insert(table: sa.Table, **row: object) -> None:
        op.get_bind().execute(table.insert(), row)

    for number, (name, document) in enumerate(_harnesses(home / "harnesses.sqlite")):
        insert(harnesses, principal="", id=name, created=number, document=document)
    for folder in home.glob("sessions/*/"):
        configuration, lost = _value(folder / "configuration.json"), (folder / "configuration.lost").exists()
        names = sorted({path.stem for path in folder.glob("turns/turn*")})
        if configuration is not None or lost or names:
            insert(sessions, id=folder.name, principal="", configuration=configuration, lost=lost)
        for name in names:
            summary, lines = folder / "turns" / f"{name}.json", folder / "turns" / f"{name}.events"
            created, document = (summary if summary.exists() else lines).stat().st_mtime, _value(summary) or b""
            with suppress(msgspec.DecodeError, UnicodeError, KeyError, TypeError):
                created = float(msgspec.json.decode(document)["created"])
            # No worker has this name, so the turn's first reader gives it an end if it lacks one.
            insert(turns, session=folder.name, id=name, created=created, worker="format-1", document=document)
            for until, run in _runs(lines):
                insert(events, session=folder.name, turn=name, until=until, lines=run)


def _harnesses(path: Path) -> list[tuple[str, bytes]]:
    if not path.exists():
        return []
    try:
        with closing(sqlite3.connect(path)) as database:
            if database.execute("PRAGMA user_version").fetchone() == (0,):
                return []
            return database.execute("SELECT id, document FROM harnesses ORDER BY rowid").fetchall()
    except sqlite3.Error as error:
        raise StateError(f"{path} cannot be read: {error}. Restore it, or move it away to go on without it.") from None


def _value(path: Path) -> bytes | None:
    """What a versioned file holds. A damaged one gives no bytes, and so reads as damaged from the table too."""
    try:
        return bytes(msgspec.json.decode(path.read_bytes(), type=dict[str, msgspec.Raw])["value"])
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeError, KeyError):
        log.warning("record_damaged", path=str(path))
        return b""


def _runs(path: Path) -> Iterator[tuple[int, bytes]]:
    count, run = 0, bytearray()
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in filter(_EVENT.fullmatch, lines):
            count, run = count + 1, run + line
            if len(run) > _ROW_BYTES:
                yield count, bytes(run)
                run = bytearray()
    if run:
        yield count, bytes(run)
