import os
import subprocess

import pytest

from plugbox.settings import Settings, Worker
from plugbox.worker.session_rows import SessionRows
from plugbox.worker.store.opening import open_database
from plugbox.worker.transcript import Transcript, TurnSummary
from tests.api.conftest import start_agent_worker  # noqa: F401
from tests.support.needs import ROOT
from tests.support.postgres import KEY

TURN, KEPT = "turn" + "a" * 32, "turn" + "0" * 32


@pytest.fixture
async def rows(tmp_path, any_database_url):
    settings = Settings(home=tmp_path, worker=Worker(database_url=any_database_url, database_key=KEY))
    async with open_database(settings) as database:
        yield SessionRows(database, settings)


@pytest.fixture
def format_1(settings, tmp_path):
    """The folder of the one session in a state folder of format 1. Its turn is `KEPT`."""
    subprocess.run(["tar", "xzf", ROOT / "tests/stored/format-1.tar.gz", "-C", tmp_path], check=True)
    (tmp_path / "home").rename(settings.home)
    if not os.geteuid():
        owner = f"{settings.sandbox_uid}:{settings.sandbox_uid}"
        subprocess.run(["chown", "-R", owner, *settings.home.glob("storage/*/*")], check=True)
    return settings.home / "sessions/s"


async def begin(rows, session="s", worker="gone"):
    """The transcript of a turn that the process `worker` has just begun."""
    transcript = Transcript(rows.database, session, TurnSummary(id=TURN, session=session, created=0))
    await rows.write(session, lambda connection: transcript.insert(connection, worker))
    return transcript
