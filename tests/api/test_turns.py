"""Turns over HTTP, with the real Codex and a mock model."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from plugbox.settings import Worker
from tests.api.conftest import WITH_NOTES, S, call, data_of
from tests.support.model import Call, Say, Shell
from tests.support.sandboxes import eventually
from tests.support.worker import SESSIONS, ok, refusal

TURN = {"prompt": "Go.", "agent": "codex", "model": "mock"}


def events_of(worker, url, **options):
    with worker.http.stream("GET", f"{url}/events", **options) as stream:
        return list(data_of(stream))


def start_paused(worker, model, pause, **fields):
    """A turn's address, and its events up to the model's first word."""
    model.script(Say("Half done.", pause=pause))
    started = worker.http.post(f"{S}/turns", json=TURN | fields, headers={"Idempotency-Key": "k"})
    assert ok(started, 202)["status"] == "in_progress"
    seen = []
    with worker.http.stream("GET", f"{started.headers['location']}/events") as stream:
        for event in data_of(stream):
            seen.append(event)
            if event["type"] == "text":
                return started.headers["location"], seen
    raise AssertionError(seen)


def test_a_turn_streams_outlives_its_connection_and_runs_once_for_a_key(start_agent_worker, model, pause):
    worker = start_agent_worker()
    url, seen = start_paused(worker, model, pause, configuration=WITH_NOTES, files={"in.txt": "aGk="})
    assert seen[-1]["text"] == "Half", "it came while the model was still speaking"
    assert ok(worker.http.put(S, json=WITH_NOTES))["servers"][0]["state"] == "ready"
    for answer in worker.http.put(S, json={}), worker.http.post(f"{S}/turns", json=TURN | {"configuration": {}}):
        refusal(answer, 409, "session_busy")
    assert ok(worker.http.post(f"{S}/turns", json=TURN, headers={"Idempotency-Key": "k"}))["id"] in url
    pause.set()
    rest = events_of(worker, url, headers={"Last-Event-ID": str(len(seen) - 1)})
    assert rest[-1] == {"type": "finished", "status": "completed", "reason": None, "error": None}
    assert seen + rest == events_of(worker, url) and len(model.requests) == 1
    assert worker.http.get(f"{url}/events", params={"since": len(seen + rest)}).status_code == 204
    summary = ok(worker.http.post(f"{url}/cancel"))
    assert (summary["status"], summary["agent"], summary["usage"]["output_tokens"]) == ("completed", "codex", 9)

    worker.stop()
    worker.start()
    assert ok(worker.http.post(f"{S}/turns", json=TURN, headers={"Idempotency-Key": "k"})) == summary
    model.script(Call("add", {"text": "from the agent"}, server="notes"), Shell("cat in.txt"), Say("Saved."))

    def send(_):
        headers = {"Idempotency-Key": "twice", "Accept": "text/event-stream"}
        return list(data_of(worker.http.post(f"{S}/turns", json=TURN, headers=headers)))

    with ThreadPoolExecutor() as pool:
        events, same = pool.map(send, range(2))
    assert events == same and len(model.requests) == 3
    assert [it["output"].strip() for it in events if it["type"] == "tool_result"] == ["Saved note 1.", "hi"]
    assert "Half done." in model.requests[0].text, "the conversation goes on"
    assert call(worker, "notes", "list") == "from the agent"
    assert [it["status"] for it in ok(worker.http.get(f"{S}/turns"))["turns"]] == ["completed"] * 2
    assert 'plugbox_turn_seconds_count{agent="codex",status="completed"} 1.0' in worker.http.get("/metrics").text
    lines = [json.loads(line) for line in worker.log.splitlines()]
    assert any(it["event"] == "turn_ended" and (it["session"], it["turn"]) == ("s", summary["id"]) for it in lines)
    assert model.key not in worker.log
    refusal(worker.http.get(url.replace(S, f"{SESSIONS}/t")), 404, "response_not_found")
    for fields in {"prompt": " "}, {"agent": None}, {"plugins": []}, {"max_steps": 0}, {"files": {"../a": ""}}:
        refusal(worker.http.post(f"{S}/turns", json=TURN | fields), 400, "invalid_input")


def test_a_cancelled_turn_keeps_its_output_and_a_delete_cancels_too(start_agent_worker, model, pause):
    worker = start_agent_worker()
    url, seen = start_paused(worker, model, pause)
    ok(worker.http.post(f"{url}/cancel"))
    events = events_of(worker, url)
    assert events[: len(seen)] == seen and events[-1]["status"] == "cancelled"

    model.script(Say("Once more.", pause=pause))
    with worker.http.stream("POST", f"{S}/turns", json=TURN, headers={"Accept": "text/event-stream"}) as stream:
        ok(worker.http.delete(S))
        assert list(data_of(stream))[-1]["status"] == "cancelled"
    refusal(worker.http.get(url), 404, "response_not_found")
    assert not (worker.home / "sessions" / "s").exists()


def test_a_turn_lost_to_a_kill_reads_as_failed_and_the_session_goes_on(start_agent_worker, model, pause):
    worker = start_agent_worker(worker=Worker(transcript_bytes=2000))
    url, seen = start_paused(worker, model, pause)
    worker.stop(signal.SIGKILL)
    worker.start()
    assert ok(worker.http.get(f"{S}/turns"))["turns"][0]["status"] == "failed"
    *before, last = events_of(worker, url)
    assert before == seen and last["error"]["code"] == "plugbox_turn_lost"

    model.script(Shell("seq 2000"), Say("Too much."))
    events = list(data_of(worker.http.post(f"{S}/turns", json=TURN, headers={"Accept": "text/event-stream"})))
    assert events[-1]["error"]["code"] == "plugbox_turn_too_long"


@pytest.mark.parametrize("status", ["completed", "failed"])
async def test_sigterm_lets_a_turn_end_for_a_bounded_time(start_agent_worker, model, pause, status):
    worker = start_agent_worker(worker=Worker(drain_seconds=60 if status == "completed" else 0.5))
    url, _ = start_paused(worker, model, pause)
    with worker.http.stream("GET", f"{url}/events") as stream:
        worker.process.terminate()
        await eventually(lambda: worker.http.get("/healthz").status_code == 503)
        refusal(refused := worker.http.post(f"{SESSIONS}/t/turns", json=TURN), 503, "harness_unavailable")
        assert refused.headers.get("connection") == "close", "else a retry comes back to this worker"
        if status == "completed":
            pause.set()
        assert list(data_of(stream))[-1]["status"] == status
    assert worker.process.wait(60) == 0
