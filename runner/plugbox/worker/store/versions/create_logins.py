"""Creates the table of OAuth logins, for a database that workers share."""

from pathlib import Path

import sqlalchemy as sa
from alembic import op

revision, down_revision = "5", "4"


def upgrade(home: Path | None) -> None:
    op.create_table(
        "logins",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("stamp", sa.Text, nullable=False),
        sa.Column("value", sa.LargeBinary, nullable=False),
        sa.Column("expires", sa.Double),
    )
