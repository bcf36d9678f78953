"""Runs the migrations in `versions/`, with Alembic."""

from pathlib import Path

from alembic.config import Config
from alembic.runtime.environment import EnvironmentContext
from alembic.runtime.migration import MigrationContext, RevisionStep
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from plugbox.errors import StateError


def migrate(connection: Connection, home: Path | None) -> bool:
    """Run the next migration in the caller's transaction, so that it happens whole or not at all. False if none is."""
    scripts = ScriptDirectory(Path(__file__).parent)
    current = MigrationContext.configure(connection).get_current_revision()
    if current and current not in {script.revision for script in scripts.walk_revisions()}:
        raise StateError("The worker's database was stored by a later Plugbox; upgrade to read it.")
    following = [script for script in scripts.walk_revisions() if script.down_revision == current]
    steps = [RevisionStep(scripts.revision_map, script, True) for script in following]
    with EnvironmentContext(Config(), scripts, fn=lambda *_: steps) as environment:
        environment.configure(connection)
        environment.run_migrations(home=home)
    return bool(steps)
