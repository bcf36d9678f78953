"""The tables, in types that SQLite and PostgreSQL both have. A change here needs a migration in `versions/`.

Times are Unix seconds, and a `document` is JSON. The operator's `principal` is the empty string.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    LargeBinary,
    MetaData,
    Table,
)

from plugbox.worker.store.columns import CleanText as Text
from plugbox.worker.store.columns import Sealed

metadata = MetaData()


def _key(name: str, *arguments: Any, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, *arguments, primary_key=True, autoincrement=False)


def _required(name: str, kind: Any, *arguments: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, *arguments, nullable=False, **options)


def _of_session() -> ForeignKey:
    return ForeignKey("sessions.id", ondelete="CASCADE")


harnesses = Table(
    "harnesses",
    metadata,
    _key("principal"),
    _key("id"),
    _required("created", Double),
    _required("document", Sealed),
)

#: What the worker keeps of a session hangs on its row here.
sessions = Table(
    "sessions",
    metadata,
    _key("id"),
    _required("principal", Text, index=True),
    Column("configuration", Sealed),
    # The session had a configuration that this store does not have.
    _required("lost", Boolean),
)

turns = Table(
    "turns",
    metadata,
    _key("session", _of_session()),
    _key("id"),
    _required("created", Double),
    # The worker process that runs it, until its last event is stored.
    Column("worker", Text),
    _required("document", LargeBinary),
)

#: A row holds a run of a turn's events, one on each line. `until` is the number of the event that follows them.
events = Table(
    "events",
    metadata,
    _key("session"),
    _key("turn"),
    _key("until", kind=BigInteger),
    _required("lines", LargeBinary),
    ForeignKeyConstraint(["session", "turn"], ["turns.session", "turns.id"], ondelete="CASCADE"),
)

principals = Table("principals", metadata, _key("name"), _required("document", Sealed))

tokens = Table(
    "tokens",
    metadata,
    _key("id"),
    _required("principal", Text, ForeignKey("principals.name", ondelete="CASCADE")),
    _required("digest", Text, unique=True),
    _required("created", Double),
)

#: It outlasts the sessions that made it. `month` is as `2027-01`, in UTC.
usage = Table(
    "usage",
    metadata,
    _key("principal"),
    _key("month"),
    _key("model"),
    _required("turns", BigInteger),
    _required("input_tokens", BigInteger),
    _required("output_tokens", BigInteger),
    _required("cache_read_tokens", BigInteger),
    _required("cache_write_tokens", BigInteger),
)

#: The sessions that tasks have made. `turn` is the latest.
task_sessions = Table(
    "task_sessions",
    metadata,
    _key("id", _of_session()),
    _required("principal", Text),
    _required("harness", Text),
    _required("title", Text),
    _required("created", Double),
    _required("turn", Text),
    Column("share", Text, unique=True),
    Index("ix_task_sessions_listing", "principal", "created"),
    Index("ix_task_sessions_of_harness", "principal", "harness", "created"),
)

#: A response that has been deleted keeps its row without its `document`, so that its idempotency key stays used.
responses = Table(
    "responses",
    metadata,
    _key("id"),
    _required("principal", Text),
    _required("session", Text, _of_session(), index=True),
    _required("created", Double),
    _required("request_digest", Text),
    Column("document", LargeBinary),
    Column("cited", LargeBinary),
)

#: The responses whose sessions were deleted for their age.
expired_responses = Table(
    "expired_responses", metadata, _key("id"), _required("principal", Text), _required("expired", Double)
)

#: The files of a session's workspace after its latest task. One that a caller sent is not `made`.
artifacts = Table(
    "artifacts",
    metadata,
    _key("session", _of_session()),
    _key("id"),
    _required("path", Text),
    _required("size", BigInteger),
    _required("modified", Double),
    _required("made", Boolean),
)

uploads = Table(
    "uploads",
    metadata,
    _key("id"),
    _required("principal", Text, index=True),
    _required("filename", Text),
    _required("purpose", Text),
    _required("size", BigInteger),
    _required("created", Double),
)

#: The bytes of uploads and, in a shared database, of packages.
blobs = Table(
    "blobs",
    metadata,
    _key("name"),
    _key("part", kind=BigInteger),
    _required("last", Boolean),
    _required("used", Double),
    _required("data", LargeBinary),
)

#: One known value, sealed with the database's key.
key_check = Table("key_check", metadata, _key("id"), _required("sealed", Sealed))

#: OAuth logins, in a shared database. `stamp` changes with each `value`.
logins = Table(
    "logins", metadata, _key("name"), _required("stamp", Text), _required("value", Sealed), Column("expires", Double)
)
