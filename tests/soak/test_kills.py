"""The worker, a sandbox or a server is killed at a random moment of a client's work."""

import asyncio
import hashlib
import os
import signal
import threading
from contextlib import suppress
from itertools import count
from time import monotonic

import httpx
import pytest

from tests.sessions.archives import entries_of
from tests.soak.census import census, cgroups, children, command_line, descendants, is_alive
from tests.soak.conftest import times
from tests.support.messages import tool_call
from tests.support.sandboxes import eventually
from tests.support.sessions import NOTES, text_of
from tests.support.worker import SESSIONS, inline, ok

URL = f"{SESSIONS}/s"
HANG_SECONDS = 60
PARTS = 40
ROOTS = "for root in /plugbox/plugins/notes/*; do case $root in *.draft) ;; *) cat $root/parts/* | wc -c;; esac; done"
LEFTOVERS = ["find", "/plugbox", "-name", "*.draft"]


def content(version, size):
    return b"%08d" % version * (size // 8)


class Client:
    """Each kind of work goes on until a request fails. `check` holds the session to what was acknowledged."""

    def __init__(self, worker):
        self.worker, self.versions = worker, count(1)
        #: The versions that the file may have, and the notes that must be there.
        self.file, self.notes = {0}, set()
        self.package()
        self.request("PUT", "/files/big", content=content(0, 2 << 20))
        self.snapshots = []
        for _ in range(2):
            self.write()
            self.call()
            self.snapshots.append((self.request("GET", "/checkpoint").content, set(self.file), set(self.notes)))
        #: The snapshot that may or may not have replaced the data.
        self.restoring = None

    def request(self, method, path, **options):
        response = self.worker.http.request(method, URL + path, timeout=HANG_SECONDS, **options)
        assert response.status_code != 500, response.text
        return response.raise_for_status()

    def write(self):
        self.file.add(version := next(self.versions))
        self.request("PUT", "/files/big", content=content(version, 2 << 20))
        self.file = {version}

    def call(self):
        note = str(next(self.versions))
        if "result" in self.request("POST", "/mcp/notes", json=tool_call("add", text=note)).json():
            self.notes.add(note)

    def package(self):
        plugin, text = inline(NOTES), content(next(self.versions), 8000).decode()
        plugin["files"] += [{"path": f"parts/{n}", "content": text} for n in range(PARTS)]
        self.configuration = {"plugins": [plugin]}
        self.request("PUT", "", json=self.configuration)

    def checkpoint(self):
        response = self.request("GET", "/checkpoint")
        assert response.headers["etag"].strip('"') == hashlib.sha256(response.content).hexdigest()
        [big] = [data for name, (_, data) in entries_of(response.content).items() if name.endswith("big")]
        assert big in [content(version, 2 << 20) for version in self.file]

    def restore(self):
        self.restoring = self.snapshots[next(self.versions) % 2]
        self.request("PUT", "/checkpoint", content=self.restoring[0])
        self.file, self.notes, self.restoring = set(self.restoring[1]), set(self.restoring[2]), None

    def is_served(self):
        """A server that was killed before it was ready has failed, until its session is configured again."""
        if any(server["state"] == "failed" for server in self.request("GET", "").json()["servers"]):
            self.request("PUT", "", json=self.configuration)
        return "result" in self.worker.http.post(f"{URL}/mcp/notes", json=tool_call("list")).json()

    def check(self):
        big = self.request("GET", "/files/big").content
        version = int(big[:8])
        assert big == content(version, 2 << 20), "the file is half written"
        listed = self.request("POST", "/mcp/notes", json=tool_call("list")).json()
        notes = set(text_of(listed["result"]).split())
        as_before = version in self.file and notes >= self.notes
        assert as_before or (self.restoring and ({version}, notes) == self.restoring[1:]), "a write was lost"
        self.file, self.notes, self.restoring = {version}, notes, None
        sizes = self.request("POST", "/exec", json={"command": ["sh", "-c", ROOTS]}).json()["stdout"].split()
        assert set(sizes) == {str(PARTS * 8000)}, "a package is half there"


def victims(worker, kind):
    """Processes of this worker alone. The session that is left in peace has no server."""
    pid = worker.process.pid
    if kind == "worker":
        return [pid]
    for bubblewrap in children(pid):
        tree = descendants(bubblewrap)
        if servers := [each for each in tree if any(word.endswith("/server.py") for word in command_line(each))]:
            return servers if kind == "server" else tree[:1]
    return []


async def kill_during(work, client, victim, chance, counts):
    worker, killed = client.worker, threading.Event()

    def keep_at():
        try:
            while not killed.is_set():
                work()
                counts["requests acknowledged"] += 1
        except (httpx.HTTPStatusError, httpx.NetworkError, httpx.RemoteProtocolError):
            assert killed.wait(HANG_SECONDS)
            counts["requests that a kill failed"] += 1

    began = monotonic()
    work()
    pause, pid = chance.uniform(0, 2 * (monotonic() - began)), worker.process.pid
    working = asyncio.create_task(asyncio.to_thread(keep_at))
    await asyncio.sleep(pause)
    doomed = await eventually(lambda: victims(worker, victim))
    doomed += descendants(doomed[0])
    with suppress(ProcessLookupError):  # A restore or an update may have stopped the server just now.
        os.kill(doomed[0], signal.SIGKILL)
        counts[f"kills during a {work.__name__}"] += 1
    killed.set()
    await working
    await eventually(lambda: not any(map(is_alive, doomed)))
    if victim == "worker":
        worker.stop(signal.SIGKILL)
        worker.start()
        await eventually(lambda: not cgroups(pid))
    else:
        assert ok(worker.http.get(f"{SESSIONS}/other"))["running"]
        await eventually(client.is_served)


@pytest.mark.parametrize("victim", ["worker", "sandbox", "server"])
async def test_a_kill_loses_no_acknowledged_write_and_hangs_no_request(start_worker, victim, chance, counts):
    worker = start_worker(pool_size=1)
    client = Client(worker)
    ok(worker.http.put(f"{SESSIONS}/other", json={}))
    works = [client.write, client.call, client.package, client.checkpoint, client.restore]
    for work in times([chance.choice(works)] if victim == "worker" else works, works * times(1, 14)):
        client.package()  # A new version, so that the server has all its restarts again.
        await kill_during(work, client, victim, chance, counts)
        client.check()

    client.package()
    assert client.request("POST", "/exec", json={"command": LEFTOVERS}).json()["stdout"] == ""
    for session in ok(worker.http.get(SESSIONS))["sessions"]:
        ok(worker.http.delete(f"{SESSIONS}/{session['id']}"))
    await eventually(lambda: len(os.listdir(worker.home / "storage")) == 1)  # The warm sandbox's.
    assert census(worker)["processes"] <= 3, "the spare's bubblewrap, guest and server"
    assert "Traceback" not in worker.log
