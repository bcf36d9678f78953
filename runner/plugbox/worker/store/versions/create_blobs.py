"""Creates the table of uploads' and packages' bytes, and the one that tells a wrong encryption key."""

from pathlib import Path

import sqlalchemy as sa
from alembic import op

revision, down_revision = "4", "3"


def upgrade(home: Path | None) -> None:
    op.create_table(
        "blobs",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("part", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("last", sa.Boolean, nullable=False),
        sa.Column("used", sa.Double, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "key_check", sa.Column("id", sa.Text, primary_key=True), sa.Column("sealed", sa.LargeBinary, nullable=False)
    )
