"""Creates the tables of UHP's task API."""

from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import op

revision, down_revision = "3", "2"


def _required(**kinds: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name, kind in kinds.items()]


def _of_session(name: str, **options: Any) -> sa.Column[str]:
    return sa.Column(name, sa.Text, sa.ForeignKey("sessions.id", ondelete="CASCADE"), nullable=False, **options)


def upgrade(home: Path | None) -> None:
    op.create_table(
        "task_sessions",
        _of_session("id", primary_key=True),
        *_required(principal=sa.Text, harness=sa.Text, title=sa.Text, created=sa.Double, turn=sa.Text),
        sa.Column("share", sa.Text, unique=True),
        sa.Index("ix_task_sessions_listing", "principal", "created"),
        sa.Index("ix_task_sessions_of_harness", "principal", "harness", "created"),
    )
    op.create_table(
        "responses",
        sa.Column("id", sa.Text, primary_key=True),
        _of_session("session", index=True),
        *_required(principal=sa.Text, created=sa.Double, request_digest=sa.Text),
        sa.Column("document", sa.LargeBinary),
        sa.Column("cited", sa.LargeBinary),
    )
    op.create_table(
        "expired_responses",
        sa.Column("id", sa.Text, primary_key=True),
        *_required(principal=sa.Text, expired=sa.Double),
    )
    op.create_table(
        "artifacts",
        _of_session("session", primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        *_required(path=sa.Text, size=sa.BigInteger, modified=sa.Double, made=sa.Boolean),
    )
    op.create_table(
        "uploads",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("principal", sa.Text, nullable=False, index=True),
        *_required(filename=sa.Text, purpose=sa.Text, size=sa.BigInteger, created=sa.Double),
    )
