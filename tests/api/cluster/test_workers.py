"""Two workers on one cluster, as processes that a test can pause and kill."""

import json
import random
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import openai
import pytest

from plugbox.settings import Network
from tests.api.cluster.calls import CONFIGURATION, begin, call, notes, path
from tests.api.uhp.conftest import sdk
from tests.support.kubernetes import until, with_kubernetes
from tests.support.model import Call, Say, Shell
from tests.support.postgres import environment_for
from tests.support.worker import ok, refusal

pytestmark = pytest.mark.kubernetes


@pytest.fixture
def pair(start_worker, settings, model):
    table = with_kubernetes(settings, address="127.0.0.1", lease_seconds=10).kubernetes
    env = {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": model.key}
    return [start_worker(env, kubernetes=table, network=Network(policy="none")) for _ in range(2)]


@pytest.fixture
def start_sharing(start_worker, settings, model, database_url):
    """Starts a worker that has a state folder of its own, and shares PostgreSQL with the others."""
    table = with_kubernetes(settings, address="127.0.0.1", lease_seconds=10).kubernetes
    env = {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": model.key} | environment_for(database_url)
    return lambda: start_worker(env, kubernetes=table, network=Network(policy="none"))


def test_with_postgresql_any_worker_serves_a_task_and_a_session_outlives_its_owner(start_sharing, model, pause):
    owner, other = start_sharing(), start_sharing()
    harness = ok(owner.http.post("/v1/harnesses", json={"base": "pi", "defaultModel": "mock"} | CONFIGURATION))["id"]
    asked = {"input": "Hello", "metadata": {"harness_id": harness}}
    model.script(Call("add", {"text": "kept"}, server="notes"), Shell("echo made > file"), Say("Saved it."))
    with sdk(owner) as near, sdk(other) as far:
        first = near.responses.create(**asked, extra_headers={"Idempotency-Key": "first"})
        assert far.responses.create(**asked, extra_headers={"Idempotency-Key": "first"}) == first
        session = first.metadata["session_id"]
        link = ok(other.http.post(f"/v1/sessions/{session}/share"))["url"]

        model.script(Say("Half done.", pause=pause))
        again = {"input": "More", "previous_response_id": first.id, "extra_headers": {"Idempotency-Key": "again"}}
        with far.responses.create(**again, stream=True) as events:
            next(it for it in events if it.type == "response.output_text.delta")
        assert [it["status"] for it in ok(other.http.get("/v1/sessions"))["sessions"]] == ["in_progress"]
        assert ok(other.http.get(link))["turns"][-1]["assistant"] == "Half"
        owner.stop(signal.SIGKILL)

        cut_off = far.with_options(max_retries=5).responses.create(**again)
        assert (cut_off.status, cut_off.error.detail, cut_off.output_text) == (
            "failed",
            {"reason": "interrupted"},
            "Half",
        )
        assert len(model.requests) == 1, "the repeated key started nothing"
        model.script(Say("Going on."))
        assert far.responses.create(input="And?", previous_response_id=cut_off.id).output_text == "Going on."
    assert "Saved it." in model.requests[0].text and notes(other.http, session) == "kept"
    assert other.http.get(first.output[-1].content[0].annotations[0].download_url).content == b"made\n"


def test_a_draining_worker_hands_over_its_idle_session_and_lets_its_turn_finish(start_sharing, model, pause):
    owner, other = start_sharing(), start_sharing()
    begin(owner.http, "idle")
    ok(call(owner.http, "idle", "add", text="kept"))
    model.script(Say("Half done.", pause=pause))
    turn = owner.http.post(path("busy", "/turns"), json={"prompt": "Hello", "agent": "pi", "model": "mock"})
    until(lambda: model.requests)
    owner.process.terminate()
    until(lambda: call(other.http, "idle", "list").is_success and "session_taken_over" in other.log)
    assert notes(other.http, "idle") == "kept" and owner.process.poll() is None
    refusal(owner.http.put(path("new"), json={}), 503, "harness_unavailable")
    assert ok(other.http.get(turn.headers["location"]))["status"] == "in_progress"
    pause.set()
    assert owner.process.wait(90) == 0
    assert ok(other.http.get(turn.headers["location"]))["status"] == "completed"


def test_tasks_run_once_and_every_session_goes_on_through_kills_and_a_rolling_restart(start_sharing, model):
    workers, over, acknowledged = [start_sharing(), start_sharing()], threading.Event(), {}
    harness = ok(workers[0].http.post("/v1/harnesses", json={"base": "codex", "defaultModel": "mock"}))["id"]

    def ask(text, previous):
        for attempt in range(120):
            with suppress(openai.APIConnectionError, openai.InternalServerError), sdk(workers[attempt % 2]) as client:
                asked = {"input": text, "previous_response_id": previous, "metadata": {"harness_id": harness}}
                return client.responses.create(**asked, extra_headers={"Idempotency-Key": text})
            time.sleep(0.5)
        raise AssertionError(f"no worker took {text}")

    def converse(session):
        previous = None
        for number in range(1000):
            is_last = over.is_set()
            response = ask(text := f"<task {session}.{number}>", previous)
            acknowledged[text], previous = response, response.id
            if is_last:
                return response.status
        return None

    with ThreadPoolExecutor() as threads:
        endings = threads.map(converse, range(4))
        try:
            for worker, how in zip(workers * 2, [signal.SIGKILL] * 2 + [signal.SIGTERM] * 2, strict=True):
                goal = len(acknowledged) + 4
                until(lambda goal=goal: len(acknowledged) >= goal)
                worker.stop(how)
                worker.start()
        finally:
            over.set()
        assert list(endings) == ["completed"] * 4
    ran = Counter(re.findall("<task .*?>", request.text)[-1] for request in model.requests)
    assert set(ran.values()) == {1} and all(ran[text] for text, it in acknowledged.items() if it.status == "completed")
    with sdk(workers[0]) as client:
        assert all(client.responses.retrieve(it.id) == it for it in acknowledged.values())


def test_any_worker_answers_for_any_session(pair, cluster):
    owner, other = pair
    begin(owner.http, "s")
    ok(call(other.http, "s", "add", text="first"))
    assert "first" in notes(owner.http, "s")
    assert [(it["id"], it["running"]) for it in ok(other.http.get(path("").rstrip("/")))["sessions"]] == [("s", True)]

    data, file = random.Random(1).randbytes(20_000_000), path("s", "/files/a%20%C3%A9%25/b")
    assert other.http.put(file, content=iter([data[:1000], data[1000:]])).is_success
    checkpoint = other.http.get(path("s", "/checkpoint")).content
    assert other.http.delete(file).is_success
    ok(other.http.put(path("s", "/checkpoint"), content=checkpoint))
    assert owner.http.get(file).content == other.http.get(file).content == data

    def cut_off():
        yield b"half"
        raise ConnectionAbortedError

    with pytest.raises(ConnectionAbortedError):
        other.http.put(file, content=cut_off())
    assert other.http.get("/file", params={"identifier": "s", "path": "a é%/b"}).content == data

    refusal(other.http.get(path("s"), headers={"Authorization": "Bearer wrong"}), 401, "invalid_credential")
    refusal(other.http.get(path("s"), headers={"X-Plugbox-Hops": "++"}), 503, "harness_unavailable")
    refusal(other.http.get("/v1/harnesses"), 404, "plugbox_route_not_found")
    refusal(other.http.get(path("absent")), 404, "session_not_found")
    ok(other.http.delete(path("s")))
    until(lambda: not cluster.names("leases", "plugbox/role=session") and not cluster.names("pvc"))


def test_a_session_that_two_workers_make_at_once_has_one_claim(pair, cluster):
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda worker: begin(worker.http, "s"), pair * 3))
    assert len(cluster.names("pvc")) == 1


def test_a_turns_events_stream_through_and_a_lost_turn_is_not_found(pair, model):
    owner, other = pair
    model.script(Say("never", pause=(pause := threading.Event())))
    asked = {"prompt": "Hello", "agent": "pi", "model": "mock"}
    turn = ok(owner.http.post(path("s", "/turns"), json=asked | {"configuration": CONFIGURATION}), 202)["id"]
    with other.http.stream("GET", path("s", f"/turns/{turn}/events")) as events:
        lines = (line for line in events.iter_lines() if line.startswith("data:"))
        assert json.loads(next(lines)[5:])["type"] == "started"
        until(lambda: model.requests)
        owner.stop(signal.SIGKILL)
        with pytest.raises(httpx.TransportError):
            list(lines)
    pause.set()
    refusal(other.http.get(path("s", f"/turns/{turn}")), 404, "response_not_found")
    refusal(other.http.post(path("s", "/turns"), json=asked), 409, "plugbox_configuration_lost")


def test_a_paused_owner_is_replaced_and_never_writes_again(pair):
    owner, other = pair
    blob = begin(owner.http, "s")["blobs"]["plugins"][0]
    ok(call(owner.http, "s", "add", text="first"))
    writer = {"command": ["sh", "-c", "while :; do echo x >> ticks; sleep 0.1; done"]}
    with ThreadPoolExecutor() as threads:
        writing = threads.submit(owner.http.post, path("s", "/exec"), json=writer)
        until(lambda: other.http.get(path("s", "/files/ticks")).is_success)
        owner.process.send_signal(signal.SIGSTOP)
        try:
            assert "was lost" in refusal(other.http.get(path("s")), 503, "harness_unavailable")["message"]
            assert "not its configuration" in ok(other.http.get(path("s")))["warnings"][0]["reason"]
            refusal(call(other.http, "s", "list"), 409, "plugbox_configuration_lost")
            refusal(other.http.post(path("s", "/exec"), json=writer), 409, "plugbox_configuration_lost")
            refusal(other.http.put(path("s"), json={"plugins": [blob]}), 422, "plugin_invalid")
            begin(other.http, "s")
            ticks = other.http.get(path("s", "/files/ticks")).content
            ok(call(other.http, "s", "add", text="second"))
        finally:
            owner.process.send_signal(signal.SIGCONT)
        assert writing.result().status_code == 502
    assert "first" in (both := notes(owner.http, "s")) and "second" in both
    assert owner.http.get(path("s", "/files/ticks")).content == ticks

    # What the first owner still has on its disk is outdated, and must not come back.
    ok(other.http.put(path("s"), json={}))
    assert other.stop() == 0
    refusal(call(owner.http, "s", "list"), 409, "plugbox_configuration_lost")
    begin(owner.http, "s")
    assert notes(owner.http, "s") == both
