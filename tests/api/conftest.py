import json
import threading
from pathlib import Path

import pytest

from plugbox.settings import Network
from tests.support.agents import client_path
from tests.support.messages import tool_call
from tests.support.postgres import environment_for
from tests.support.sessions import NOTES, text_of
from tests.support.worker import SESSIONS, inline, ok

S = f"{SESSIONS}/s"
WITH_NOTES = {"plugins": [inline(NOTES)]}


def call(worker, server, tool, session=S, **arguments):
    answer = ok(worker.http.post(f"{session}/mcp/{server}", json=tool_call(tool, **arguments)))
    return text_of(answer["result"])


def data_of(response):
    """The JSON of each event in a stream, as it comes."""
    assert response.status_code == 200 and response.headers["content-type"].startswith("text/event-stream")
    return (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))


@pytest.fixture
def pause():
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def talkative(make_plugin):
    """A configuration with the server in `talkative.py`."""
    server = {"command": "python3", "args": ["${PLUGIN_ROOT}/server.py"]}
    source = (Path(__file__).parent / "talkative.py").read_text()
    return {"plugins": [inline(make_plugin("talkative", {"talk": server}, {"server.py": source}))]}


@pytest.fixture
def start_agent_worker(start_worker, model):
    """Starts workers whose sandboxes have the real agents, and reach nothing but the mock model and `hosts`."""

    def start(*hosts, database_url="", **changes):
        env = {"PATH": client_path(), "OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": model.key}
        return start_worker(
            env | environment_for(database_url), network=Network(policy="allowlist", allow_hosts=hosts), **changes
        )

    return start
