"""The worker, or its PostgreSQL, is killed at a random moment while clients write to the store."""

import asyncio
import json
from functools import partial
from itertools import count

import httpx
import pytest

from tests.api.conftest import WITH_NOTES, data_of, start_agent_worker
from tests.soak.census import census, kill, kill_and_restart
from tests.soak.conftest import meanwhile, times
from tests.support.model import Say
from tests.support.sandboxes import eventually
from tests.support.worker import SESSIONS, ok

__all__ = ["start_agent_worker"]

WORDS = " ".join(f"word{number}" for number in range(300))


class Refused(Exception):
    """The database is away."""


class Writer:
    """Each kind of work notes what was acknowledged, and `check` reads all of it back."""

    def __init__(self, worker, model, counts):
        self.worker, self.model, self.counts, self._numbers = worker, model, counts, count(1)
        self.harness = self.request("POST", "/v1/harnesses", json=self._harness(0))["id"]
        #: The versions that the harness may have, the content of each upload, and those that were deleted.
        self.versions, self.uploads, self.deleted = {0}, {}, []
        #: By idempotency key: the events of the task that a reader has seen.
        self.tasks = {}

    def request(self, method, path, **options):
        response = self.worker.http.request(method, path, **options)
        if response.status_code == 503 and "database" in response.text:
            raise Refused
        self.counts["writes acknowledged"] += method != "GET"
        return ok(response)

    def _harness(self, version):
        [notes] = WITH_NOTES["plugins"]
        files = [*notes["files"], {"path": "version", "content": str(version)}]
        return {"base": "codex", "name": str(version), "systemPrompt": str(version), "plugins": [{"files": files}]}

    def replace_harness(self):
        self.versions.add(version := next(self._numbers))
        self.request("PUT", f"/v1/harnesses/{self.harness}", json=self._harness(version))
        self.versions = {version}

    def upload(self):
        content = b"%08d" % next(self._numbers) * 40_000
        self.uploads[self.request("POST", "/v1/files", files={"file": ("f", content)})["id"]] = content
        if len(self.uploads) > 5:
            del self.uploads[oldest := next(iter(self.uploads))]
            self.request("DELETE", f"/v1/files/{oldest}")
            self.deleted.append(oldest)

    def _asking(self, key, **fields):
        return {"json": {"input": key, "model": "mock", **fields}, "headers": {"Idempotency-Key": key}}

    def task(self):
        self.model.script(Say(WORDS))
        seen = self.tasks[key := str(next(self._numbers))] = []
        with self.worker.http.stream("POST", "/v1/responses", **self._asking(key, stream=True)) as response:
            if response.status_code == 503:
                raise Refused
            for event in data_of(response):
                seen.append(event)

    def check(self):
        harness = self.request("GET", f"/v1/harnesses/{self.harness}")
        files = self.request("GET", f"/v1/harnesses/{self.harness}/plugins/notes/files")["files"]
        [packaged] = [it["content"] for it in files if it["path"] == "version"]
        assert harness["name"] == harness["systemPrompt"] == packaged and int(packaged) in self.versions
        self.versions = {int(packaged)}
        listed = {it["id"] for it in self.request("GET", "/v1/files")["data"]}
        assert listed >= self.uploads.keys() and listed.isdisjoint(self.deleted)
        for file in listed:
            content = self.worker.http.get(f"/v1/files/{file}/content").content
            assert content == self.uploads.setdefault(file, content[:8] * 40_000), "an upload is half there"
        while self.tasks:
            key, seen = self.tasks.popitem()
            response = self.request("POST", "/v1/responses", **self._asking(key))
            assert response["status"] == "completed" or response["error"]["detail"] == {"reason": "interrupted"}, (
                response
            )
            replayed = list(data_of(self.worker.http.get(f"/v1/responses/{response['id']}?stream=true")))
            assert json.dumps(replayed[: len(seen)]) == json.dumps(seen), "an event that was read is lost"
            self.counts[f"tasks that read as {response['status']}"] += 1
            self.counts["events that were replayed as they had been read"] += len(seen)
            self.request("DELETE", f"/v1/sessions/{response['metadata']['session_id']}")


@pytest.mark.parametrize(
    ("store", "victim"),
    times([("sqlite", "worker")], [("sqlite", "worker"), ("postgres", "worker"), ("postgres", "database")]),
)
async def test_a_kill_loses_no_acknowledged_record_and_no_event_that_was_read(
    request, start_agent_worker, model, store, victim, chance, counts
):
    def has_read(events, working):
        return working.done() or sum(map(len, writer.tasks.values())) >= events

    def is_back():
        return worker.http.get("/v1/files").status_code == 200

    worker = start_agent_worker(database_url=request.getfixturevalue("database_url") if store == "postgres" else "")
    writer = Writer(worker, model, counts)
    for _ in range(times(1, 10)):
        works = writer.replace_harness, writer.upload, writer.task
        # A stream that loses its database is broken off, so that its client asks again.
        ends_with = httpx.TransportError if victim == "worker" else (Refused, httpx.RemoteProtocolError)
        async with meanwhile(*works, ends_with=ends_with) as working:
            await eventually(partial(has_read, chance.choice([0, 1, chance.randrange(2, 7)]), working), 90)
            await asyncio.sleep(chance.uniform(0, 0.3))
            if victim == "worker":
                await kill(worker.process.pid)
            else:
                postgres = request.getfixturevalue("postgres")
                await asyncio.to_thread(postgres.stop)
                await asyncio.to_thread(postgres.start)
        await (kill_and_restart(worker) if victim == "worker" else eventually(is_back))
        counts[f"kills of the {victim}"] += 1
        writer.check()

    for session in ok(worker.http.get(SESSIONS))["sessions"]:
        ok(worker.http.delete(f"{SESSIONS}/{session['id']}"))
    await eventually(lambda: not any(worker.home.glob("storage/*")) and census(worker)["processes"] == 0)
    assert "Traceback" not in worker.log
