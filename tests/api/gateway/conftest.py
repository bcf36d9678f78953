import hashlib
import json
from urllib.parse import urlsplit

import httpx
import pytest

from plugbox.settings import Network
from tests.support.agents import client_path
from tests.support.sessions import NOTES
from tests.support.worker import TOKEN, inline, ok

SESSION = "hsess" + "0123456789abcdef" * 2


def composed(folder=NOTES):
    """A plugin as a gateway sends it: the package, and its servers and skills once more."""
    name = json.loads((folder / "plugin.json").read_text())["name"]
    declared = json.loads((folder / "mcp.json").read_text())["mcpServers"]
    blank = {"transport": "stdio", "args": [], "env": {}, "cwd": "", "plugin": name}
    return {
        "plugins": [inline(folder, name=name)],
        "mcp_servers": [
            blank | {"name": server} | {key: value for key, value in entry.items() if key != "type"}
            for server, entry in declared.items()
        ],
        "skills": [inline(skill, name=skill.name, plugin=name) for skill in folder.glob("skills/*")],
    }


def blocks(events, kind):
    found = [block for event in events for block in event.get("message", {}).get("content", ())]
    return [block for block in found if block["type"] == kind]


class Gateway:
    """Speaks to one worker about one session, as HarnessRouter's gateway does."""

    def __init__(self, worker, model):
        self.worker, self.model = worker, model
        self._http = httpx.Client(headers={"X-Harness-Internal": TOKEN}, timeout=120, trust_env=False, verify=False)

    def __call__(self, method, route, content=None, json=None, **query):
        query = {"identifier": SESSION} | query
        return self._http.request(method, self.worker.url + route, params=query, content=content, json=json)

    def start(self, prompt="Go on.", **fields):
        auth = {"api_key": self.model.key, "base_url": self.model.url}
        body = {"backend": "codex", "provider": "tokenrouter", "model": "mock", "auth": auth, "prompt": prompt}
        unset = dict.fromkeys(("resume_session_id", "files", "mcp_servers", "skills", "image_auth", "max_turns"))
        return ok(self("POST", "/turn", json=unset | body | {"a_later_field": [1]} | fields))

    def follow(self, turn, until=lambda answer: answer["done"]):
        """The last poll's answer, with the events of all."""
        events = []
        while True:
            answer = ok(self("GET", f"/turn/{turn['turn_id']}", since=len(events), wait=5))
            events += answer["events"]
            assert answer["n_total"] == len(events) and answer["held"]
            if until(answer) or answer["done"]:
                return answer | {"events": events}

    def turn(self, *arguments, status="done", **fields):
        answer = self.follow(self.start(*arguments, **fields))
        assert answer["status"] == status, answer
        return answer

    def produced(self):
        return [file["path"] for file in ok(self("GET", "/produced"))["files"]]

    def holds(self, archive):
        return ok(self("POST", "/hydrate", probe=hashlib.sha256(archive).hexdigest()))["skipped"]


@pytest.fixture
def start_gateway(start_worker, model):
    started = []

    def start(**changes):
        network = Network(policy="allowlist", allow_hosts=(urlsplit(model.url).netloc,))
        started.append(Gateway(start_worker(env={"PATH": client_path()}, network=network, **changes), model))
        return started[-1]

    yield start
    for gateway in started:
        gateway._http.close()


@pytest.fixture
def gateway(start_gateway):
    return start_gateway()
