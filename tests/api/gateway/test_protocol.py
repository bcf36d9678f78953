import base64
import re
import signal
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.gateway.conftest import SESSION, blocks, composed
from tests.sessions.archives import archive_of, entries_of, entry
from tests.support.model import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, Call, Fail, Say, Shell
from tests.support.worker import ok, refusal


def said(answer):
    return "".join(block["text"] for block in blocks(answer["events"], "text"))


def outputs(answer):
    return "\n".join(block["content"] for block in blocks(answer["events"], "tool_result"))


def notes(answer, subtype):
    return [event for event in answer["events"] if event.get("subtype") == subtype]


def test_a_gateways_whole_sequence_moves_a_codex_session_to_a_second_worker(start_gateway, model):
    first, second = start_gateway(), start_gateway()
    assert ok(first("POST", "/hydrate"))["restored"] is False

    model.script(
        Call("add", {"text": "buy oat milk"}, server="notes"),
        Shell("mkdir out; tr a-z A-Z < in/brief.txt > out/report.txt"),
        Say("All written.", reasoning="Nothing is left."),
    )
    brief = {"filename": "in/brief.txt", "content_b64": base64.encodebytes(b"shout " * 20).decode()}
    one = first.turn("The password is swordfish.", files=[brief], agent_doc="Answer in Welsh.", **composed())
    assert said(one) == one["result"] == "All written."
    assert [block["thinking"] for block in blocks(one["events"], "thinking")] == ["Nothing is left."]
    calls, results = blocks(one["events"], "tool_use"), blocks(one["events"], "tool_result")
    assert (calls[0]["name"], calls[0]["input"]) == ("notes.add", {"text": "buy oat milk"})
    assert [(it["tool_use_id"], it["is_error"]) for it in results] == [(call["id"], False) for call in calls]
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, "cache_read_tokens": CACHED_TOKENS}
    assert one["events"][-1] == {
        "_ts": pytest.approx(time.time(), abs=120),
        "type": "result",
        "subtype": "success",
        "is_error": False,
        "result": "All written.",
        "usage": {name: 3 * count for name, count in usage.items()} | {"cache_write_tokens": 0},
    }
    request = model.requests[0]
    assert request.key == model.key and "Answer in Welsh." in request.text and "keep-notes" in request.text
    assert ok(first("GET", f"/turn/{one['turn_id']}", since=0))["events"] == one["events"]

    assert first.produced() == ["out/report.txt", "in/brief.txt"]
    report = first("GET", "/file", path="out/report.txt")
    assert (report.content, report.headers["content-type"]) == (b"SHOUT " * 20, "text/plain")
    ok(first("POST", "/produced/ack"))

    checkpoint = first("GET", "/checkpoint")
    archive, headers = checkpoint.content, checkpoint.headers
    assert (headers["content-type"], int(headers["content-length"])) == ("application/gzip", len(archive))
    assert "content-encoding" not in headers
    entries = entries_of(archive)
    assert {name for name in entries if not name.startswith("./.")} == {
        *("./in", "./in/brief.txt", "./out", "./out/report.txt")
    }
    assert not any(model.key.encode() in content for _, content in entries.values())
    assert first.holds(archive) and not second.holds(archive)

    assert ok(second("POST", "/hydrate", content=iter([archive[:99], archive[99:]])))["bytes_in"] == len(archive)
    assert second.holds(archive) and second.produced() == []
    model.script(Call("list", server="notes"), Shell("cat out/report.txt | tee copy.txt"), Say("Still here."))
    two = second.turn("What was it?", resume_session_id=one["session_id"], **composed())
    assert "buy oat milk" in outputs(two) and "SHOUT" in outputs(two)
    assert two["session_id"] == one["session_id"] and not notes(two, "resume_lost")
    assert "swordfish" in model.requests[-1].text
    assert second.produced() == ["copy.txt"]

    assert ok(second("DELETE", "/workspace")) == {"identifier": SESSION, "removed": True}
    assert not second.holds(archive) and not ok(second("DELETE", "/workspace"))["removed"]
    refusal(second("GET", "/file", path="copy.txt"), 404, "session_not_found")


def test_a_running_turn_streams_is_not_repeated_or_overwritten_and_can_be_cancelled(gateway, model):
    ok(gateway("PUT", "/file", content=b"kept", path="kept"))
    model.script(Say("Half way.", pause=(pause := threading.Event())))
    turn = gateway.start(idempotency_key="resp:one")
    early = gateway.follow(turn, until=said)
    assert (said(early), early["status"], early["done"]) == ("Half", "running", False)
    again = gateway.start(idempotency_key="resp:one")
    assert (again["turn_id"], again["deduplicated"]) == (turn["turn_id"], True)
    assert "running a turn" in gateway.turn(idempotency_key="resp:two", status="failed")["error"]
    for body in (b"", archive_of(entry("other"))):
        refusal(gateway("POST", "/hydrate", content=body), 409, "session_busy")
    assert entries_of(gateway("GET", "/checkpoint").content)["./kept"][1] == b"kept"
    route = f"/turn/{turn['turn_id']}"
    assert ok(gateway("GET", route, since=early["n_total"], wait=0.05))["events"] == []
    refusal(gateway("POST", f"{route}/cancel", identifier="another"), 404, "response_not_found")
    assert ok(gateway("POST", f"{route}/cancel"))["cancelled"]
    assert gateway.follow(turn)["status"] == "cancelled"
    assert ok(gateway("POST", f"{route}/cancel")) == {
        "turn_id": turn["turn_id"],
        "status": "cancelled",
        "cancelled": False,
    }
    pause.set()
    assert len(model.requests) == 1


def test_each_ending_has_the_gateways_name_for_it(gateway, model):
    model.script(*[Shell("true")] * 3)
    assert gateway.turn(max_turns=1, status="max_turns")["events"][-1]["subtype"] == "error_max_turns"
    model.script(Shell("sleep 60"))
    gateway.turn(timeout_seconds=1, status="timeout")
    model.script(Fail(401, "bad key"))
    assert "401" in gateway.turn(status="failed")["error"]

    model.script(Say("Half way.", pause=(pause := threading.Event())))
    gateway.follow(turn := gateway.start(), until=said)
    gateway.worker.stop(signal.SIGKILL)
    pause.set()
    gateway.worker.start()
    lost = gateway.follow(turn)
    assert (lost["status"], said(lost), lost["events"][-1]["is_error"]) == ("failed", "Half", True)


def test_the_earlier_gateway_gets_each_file_once_and_no_status_that_makes_it_run_a_task_again(gateway, model):
    model.script(Shell("touch first"), Say("Cut short.", truncated=True))
    assert gateway.turn(status="max_turns")["reason"] == "max_output_tokens"
    gateway("GET", "/checkpoint")
    assert gateway.produced() == ["first"] == gateway.produced()
    gateway("GET", "/checkpoint")
    assert gateway.produced() == []

    model.script(Shell("touch second"), Say("Cut short.", truncated=True))
    gateway.turn(status="incomplete", plugins=None)
    assert gateway.produced() == ["second"]
    gateway("GET", "/checkpoint")
    assert gateway.produced() == ["second"], "a later gateway that sent no acknowledgement has not got them"


def test_the_instructions_that_the_other_runner_wrote_are_not_restored_but_a_users_own_are(gateway):
    written = b"Old prompt.\n\n<!-- harness-skills:begin -->\n## Workspace\n<!-- harness-skills:end -->\n"
    ok(gateway("POST", "/hydrate", content=archive_of(entry("AGENTS.md", written), entry("CLAUDE.md", b"Mine."))))
    refusal(gateway("GET", "/file", path="AGENTS.md"), 404, "file_not_found")
    assert gateway("GET", "/file", path="CLAUDE.md").content == b"Mine."


def test_what_is_missing_is_noted_and_secrets_are_hidden(gateway, model):
    lists = composed()
    lists["mcp_servers"][0] |= {"name": "broken", "command": "false", "args": []}
    model.script(Shell("echo $SECRET $PLAIN ${OPENAI_ORG:-dropped} $HOME"), Say("Done."))
    env = {"SECRET": "hunter2-hunter2", "PLAIN": "shown", "OPENAI_ORG": "x", "HOME": "/tmp", "not a name": "x"}
    gone = "01900000-0000-7000-8000-000000000000"
    answer = gateway.turn(resume_session_id=gone, env=env, env_secret=["SECRET"], **lists)
    assert [it["requested_session_id"] for it in notes(answer, "resume_lost")] == [gone] != [answer["session_id"]]
    assert [it["servers"][0]["name"] for it in notes(answer, "mcp_unavailable")] == ["broken"]
    assert "shown dropped /plugbox/home" in outputs(answer) and "hunter2" not in str(answer)
    # The package declares a server that the gateway did not list.
    assert not any("notes" in tool.full_name for tool in model.requests[0].tools)


def test_a_turn_that_cannot_begin_fails_on_the_first_poll_with_its_cause(gateway, model):
    for cause, fields in {
        "no agent `hermes`": {"backend": "hermes"},
        "no provider `bedrock`": {"provider": "bedrock"},
        "needs a base URL": {"auth": {"api_key": "key"}},
        "not Base64": {"files": [{"filename": "a", "content_b64": "@@"}]},
        "relative to the workspace": {"files": [{"filename": "../a", "content_b64": ""}]},
        "prebuilt": {"environment": {"id": "e"}},
    }.items():
        answer = ok(gateway("GET", f"/turn/{gateway.start(**fields)['turn_id']}"))
        assert (answer["done"], answer["status"]) == (True, "failed")
        assert cause in answer["error"] and answer["result"] == answer["error"]
    assert refusal(gateway("POST", "/turn", json={"prompt": 1}), 400, "invalid_input")["param"] == "prompt"
    assert not model.requests


def test_files_archives_and_bad_requests(gateway):
    assert not gateway.holds(b"") and gateway.produced() == []
    assert not (gateway.worker.home / "sessions" / SESSION).exists()
    assert ok(gateway("PUT", "/file", content=b"123", path="a b/ü.csv"))["bytes"] == 3
    assert ok(gateway("POST", "/file/mkdir", path="new"))["created"]
    ok(gateway("POST", "/file/move", path="a b/ü.csv", to="new/x.csv"))
    refusal(gateway("POST", "/file/move", path="a b", to="new"), 409, "plugbox_file_conflict")
    ok(gateway("DELETE", "/file", path="a b"))
    refusal(gateway("PUT", "/file", path="../x"), 400, "invalid_input")
    for path in ("a b", "../plugbox/acknowledged", "/etc/passwd"):
        refusal(gateway("GET", "/file", path=path), 404, "file_not_found")

    archive = gateway("GET", "/checkpoint").content
    refusal(gateway("POST", "/hydrate", content=archive[:-3]), 400, "invalid_input")
    refusal(gateway("POST", "/hydrate", content=archive, branch_commit="abc"), 409, "branch_unavailable")
    assert gateway.holds(archive) and gateway("GET", "/file", path="new/x.csv").content == b"123"
    ok(gateway("POST", "/hydrate"))
    assert not gateway.holds(archive) and gateway.produced() == []

    for identifier in ("", "..", "a/b", "a b", "x" * 200):
        for method, route in (("POST", "/hydrate"), ("POST", "/turn"), ("GET", "/turn/x"), ("DELETE", "/workspace")):
            assert gateway(method, route, identifier=identifier).status_code in (400, 404), (route, identifier)
    assert [it.name for it in (gateway.worker.home / "sessions").iterdir()] == [SESSION]
    refusal(gateway.worker.http.get("/checkpoint", headers={"Authorization": ""}), 401, "missing_credential")
    assert ok(gateway("GET", "/openapi.json"))["paths"]["/turn"]["post"]["requestBody"]
    assert "anthropic" not in ok(gateway("GET", "/backends"))["codex"]["providers"]


def test_a_worker_that_is_killed_in_a_swap_comes_back_wholly_new(gateway):
    def version(text):
        names = [f"{number}" for number in range(3000)] + [".harness/home/h", ".harness/plugin-data/p/d"]
        return archive_of(*(entry(name, text) for name in names), format=tarfile.GNU_FORMAT)

    for _ in range(10):  # On a busy machine the kill may come too late.
        ok(gateway("POST", "/hydrate", content=(old := version(b"old"))))
        [state] = [folder.parent for folder in gateway.worker.home.rglob("restore.lock")]
        with ThreadPoolExecutor() as pool:
            restoring = pool.submit(gateway, "POST", "/hydrate", content=version(b"new"))
            while not (state / "restore/committed.1").exists() and not restoring.done():
                time.sleep(0.001)
            gateway.worker.stop(signal.SIGKILL)
        interrupted = (state / "restore").exists()
        gateway.worker.start()
        if interrupted:
            break
    assert interrupted
    assert not gateway.holds(old)
    entries = entries_of(gateway("GET", "/checkpoint").content)
    own = re.compile(r"plugbox/|/waiting/p$")  # The plugin has not run yet, so its copy of the home is still to come.
    contents = [content for name, (it, content) in entries.items() if it.isreg() and not own.search(name)]
    assert set(contents) == {b"new"} and len(contents) >= 3002
    assert not (state / "restore").exists() and not any("restore" in name for name in entries)
