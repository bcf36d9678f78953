"""Removes the files of format 1, once their copies are safely in the tables. They hold credentials."""

import shutil
from pathlib import Path

from alembic import op
from sqlalchemy import text

from plugbox.state import replacing

revision, down_revision = "2", "1"


def upgrade(home: Path | None) -> None:
    if not home:
        return
    for name in op.get_bind().scalars(text("SELECT id FROM sessions")):
        if (folder := home / "sessions" / name).is_dir():
            with replacing(folder / "configuration.json") as marker:
                marker.write(b'{"format": 2, "value": null}')
            shutil.rmtree(folder / "turns", ignore_errors=True)
            (folder / "configuration.lost").unlink(missing_ok=True)
    (home / "harnesses.sqlite").unlink(missing_ok=True)
