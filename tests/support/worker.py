"""Fixtures that run a real `plugbox serve`."""

import asyncio
import base64
import json
import os
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import msgspec
import pytest

from plugbox.sandbox.guest.trees import remove
from plugbox.settings import Settings, Worker
from plugbox.worker.principals import Principals
from plugbox.worker.store.opening import open_database
from tests.support.sessions import PLUGBOX

SESSIONS = "/runner/v1/sessions"
TOKEN = "test-token-4f9c"


def inline(folder, **fields):
    """A folder as a plugin or skill object."""
    files = [
        {"path": path.relative_to(folder).as_posix(), "content_b64": base64.b64encode(path.read_bytes()).decode()}
        for path in sorted(Path(folder).rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    ]
    return {"files": files, **fields}


def ok(response, status=200):
    assert response.status_code == status, response.text
    return response.json() if response.content else None


def refusal(response, status, code):
    """The error in a response that must be a UHP envelope."""
    error = ok(response, status)["error"]
    assert error.keys() == {"type", "code", "message", "param", "detail"}
    assert error["code"] == code, error
    return error


class RunningWorker:
    """`http` is a client that has the worker's address and token."""

    def __init__(self, settings, env=None):
        self.settings, self.home = settings, settings.home
        inherited = ("PLUGBOX_", "OPENAI_", "ANTHROPIC_")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
        self.env |= {"PLUGBOX_HOME": str(self.home), "PLUGBOX_TOKEN": TOKEN} | (env or {})
        self.home.mkdir(exist_ok=True)
        values = {"pool_size": 0} | _set(msgspec.to_builtins(settings, enc_hook=str))
        (self.home / "settings.toml").write_bytes(msgspec.toml.encode(values))
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._others = []
        self.start()

    def start(self):
        """Start it, or start it again on the same state folder. The port is a new one."""
        command = [PLUGBOX, "serve", "--json", "--port", "0"]
        self.process = subprocess.Popen(command, env=self.env, stdout=subprocess.PIPE, stderr=self._log)
        line = self.process.stdout.readline()
        assert b'"url"' in line, f"{line} {self.log}"
        self.url = json.loads(line)["url"]
        self.headers = {"Authorization": f"Bearer {self.env['PLUGBOX_TOKEN']}"} if self.env["PLUGBOX_TOKEN"] else {}
        self.http = httpx.Client(base_url=self.url, headers=self.headers, timeout=120, trust_env=False, verify=False)

    def client(self, token):
        """A client with another token."""
        headers = {"Authorization": f"Bearer {token}"}
        self._others.append(
            httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False, verify=False)
        )
        return self._others[-1]

    def tenant(self, name):
        """A client with the token of a new principal."""

        async def create():
            url, key = (self.env.get(f"PLUGBOX_WORKER__DATABASE_{it}", "") for it in ("URL", "KEY"))
            settings = Settings(home=self.home, worker=Worker(database_url=url, database_key=key))
            async with open_database(settings) as database:
                return (await Principals(database).create_token(name, {}, rotate=False))[1]

        with ThreadPoolExecutor() as pool:  # The test may have an event loop of its own.
            return self.client(pool.submit(asyncio.run, create()).result())

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status."""
        for client in self.http, *self._others:
            client.close()
        self.process.send_signal(how)
        try:
            return self.process.wait(90)
        finally:
            self.process.kill()
            self.process.stdout.close()

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 26, 0).decode()

    def close(self):
        if self.settings.sandbox != "bubblewrap":  # Its storage lies outside the state folder.
            if self.process.poll() is not None:
                self.start()
            for session in ok(self.http.get(SESSIONS))["sessions"]:
                self.http.delete(f"{SESSIONS}/{session['id']}")
        self.stop()
        print(self.log[-20_000:])
        self._log.close()


def _set(table):
    """TOML has no null."""
    if isinstance(table, list | tuple):
        return [_set(item) for item in table]
    if isinstance(table, dict):
        return {key: _set(value) for key, value in table.items() if value is not None}
    return table


@pytest.fixture
def start_worker(settings, tmp_path_factory):
    """`start_worker(env={...}, **changes)` runs a worker on the `settings` fixture with those fields replaced.

    Each after the first has a state folder of its own.
    """
    started = []

    def start(env=None, **changes):
        own = {"home": tmp_path_factory.mktemp("home")} if started else {}
        started.append(RunningWorker(msgspec.structs.replace(settings, **own | changes), env))
        return started[-1]

    yield start
    for worker in started:
        worker.close()
    for worker in started[1:]:
        remove(str(worker.home))


@pytest.fixture
def worker(start_worker):
    return start_worker()
