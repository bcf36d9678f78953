import pytest

from plugbox.settings import Settings
from plugbox.worker.session_rows import SessionRows
from plugbox.worker.store.database import open_database
from plugbox.worker.transcript import Transcript, TurnSummary

TURN = "turn" + "a" * 32


@pytest.fixture
async def rows(tmp_path):
    async with open_database(tmp_path) as database:
        yield SessionRows(database, Settings(home=tmp_path))


async def begin(rows, session="s", worker="gone"):
    """The transcript of a turn that the process `worker` has just begun."""
    transcript = Transcript(rows.database, session, TurnSummary(id=TURN, session=session, created=0))
    await rows.write(session, lambda connection: transcript.insert(connection, worker))
    return transcript
