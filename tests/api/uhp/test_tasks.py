"""UHP's tasks through OpenAI's SDK, with the real Codex and a mock model."""

import base64
import io
import json
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from plugbox.settings import Worker
from tests.api.conftest import WITH_NOTES, data_of
from tests.api.uhp.conftest import sdk
from tests.support.model import Call, Fail, Say, Shell
from tests.support.sandboxes import eventually
from tests.support.worker import SESSIONS, ok, refusal

RESPONSES = "/v1/responses"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="


def ask(client, text="Go.", **fields):
    return client.responses.create(**{"input": text, "model": "mock"} | fields)


def start_paused(client, model, pause):
    """A background task whose model has said one word."""
    model.script(Say("Half done.", pause=pause))
    task = ask(client, background=True)
    assert task.status == "in_progress"
    with client.responses.retrieve(task.id, stream=True) as events:
        next(it for it in events if it.type == "response.output_text.delta")
    return task


def cited(response):
    return {it.filename: it for it in response.output[-1].content[0].annotations}


def test_a_task_runs_streams_is_continued_and_reads_back_the_same(worker, client, model):
    harness = ok(worker.http.post("/v1/harnesses", json={"base": "codex", "systemPrompt": "Be terse.", **WITH_NOTES}))
    model.script(Call("add", {"text": "née"}, server="notes"), Say("It is saved.", reasoning="Hm."))
    metadata = {"harness_id": harness["id"], "ticket": "7"}
    with client.responses.stream(
        input="Save it.", model="mock", instructions="In French.", metadata=metadata
    ) as stream:
        events = list(stream)
        assert events[-1].type == "response.completed", events[-1].response.error
        first = stream.get_final_response()
    assert [it.sequence_number for it in events] == list(range(len(events)))
    assert [it.delta for it in events if it.type == "response.output_text.delta"] == ["It", " is saved."]
    assert [it.type for it in first.output] == ["function_call", "function_call_output", "reasoning", "message"]
    assert (first.output[0].name, json.loads(first.output[0].arguments)) == ("notes.add", {"text": "née"})
    assert (first.status, first.model, first.output_text) == ("completed", "mock", "It is saved.")
    assert (first.usage.total_tokens, first.usage.input_tokens_details.cached_tokens) == (218, 60)
    assert all(text in model.requests[0].text for text in ("Be terse.", "In French.", "working directory"))

    worker.stop()
    worker.start()
    replayed = list(data_of(worker.http.get(f"{RESPONSES}/{first.id}?stream=true", headers={"Last-Event-ID": "4"})))
    assert [(it["sequence_number"], it["type"]) for it in replayed] == [
        (it.sequence_number, it.type) for it in events[5:]
    ]
    assert replayed[-1]["response"] == ok(worker.http.get(f"{RESPONSES}/{first.id}"))
    model.script(Say("Two."))
    with sdk(worker) as client:
        second = ask(
            client, "More.", model="other", previous_response_id=first.id, temperature=1, tools=[], store=False
        )
        assert [it.content[0].text for it in client.responses.input_items.list(second.id)] == ["More."]
        with pytest.raises(openai.ConflictError, match="another harness"):
            ask(client, previous_response_id=first.id, metadata={"harness_id": "chrn_other"})
    assert (second.output_text, second.model, second.previous_response_id) == ("Two.", "other", first.id)
    assert "It is saved." in model.requests[-1].text and model.requests[-1].model == "other"
    assert sorted(second.metadata.pop("ignored_fields")) == ["store", "temperature", "tools"]
    assert first.metadata == second.metadata | {"ticket": "7"}

    ok(worker.http.delete(f"/v1/harnesses/{harness['id']}"))
    session = f"/v1/sessions/{first.metadata['session_id']}"
    assert ok(worker.http.get(session)).items() >= {"title": "Save it.", "status": "completed"}.items()
    turns = ok(worker.http.get(f"{session}/turns"))["turns"]
    assert [(it["id"], it["user"], it["assistant"], len(it["tools"])) for it in turns] == [
        (first.id, "Save it.", "It is saved.", 1),
        (second.id, "More.", "Two.", 0),
    ]
    refusal(
        worker.http.post(RESPONSES, json={"input": "x", "previous_response_id": first.id}), 404, "harness_not_found"
    )


def test_a_running_task_refuses_another_and_can_be_cancelled_or_deleted(worker, client, model, pause):
    task = start_paused(client, model, pause)
    session = f"/v1/sessions/{task.metadata['session_id']}"
    assert task.metadata["harness_id"] == ok(worker.http.get("/v1/harnesses"))["harnesses"][0]["id"]
    assert client.responses.retrieve(task.id).output_text == "Half"
    with pytest.raises(openai.ConflictError, match="running a turn"):
        ask(client, previous_response_id=task.id)
    client.responses.cancel(task.id)
    last = list(client.responses.retrieve(task.id, stream=True))[-1]
    assert (last.type, last.response.status, last.response.output_text) == ("response.failed", "cancelled", "Half")
    assert client.responses.cancel(task.id).status == ok(worker.http.post(f"{session}/cancel"))["status"] == "cancelled"

    model.script(Say("Once more.", pause=pause))
    unwanted = ask(client, previous_response_id=task.id, background=True)
    client.responses.delete(unwanted.id)
    refusal(worker.http.get(f"{RESPONSES}/{unwanted.id}"), 404, "response_not_found")
    assert ok(worker.http.get(session))["status"] == "in_progress", "the task goes on"
    ok(worker.http.delete(session.replace("sessions", "traces")))
    for url, code in (session, "session_not_found"), (f"{RESPONSES}/{task.id}", "response_not_found"):
        refusal(worker.http.get(url), 404, code)
    assert ok(worker.http.get(SESSIONS))["sessions"] == []


def test_each_ending_has_its_status_and_keeps_the_output(worker, client, model, pause):
    model.script(Shell("true"), Shell("true"), Say("Never."))
    stopped = ask(client, extra_body={"max_step": 1})
    assert (stopped.status, stopped.incomplete_details.reason, stopped.error) == ("incomplete", "max_steps", None)
    model.script(Say("Broken answer.", broken=True), Say("Whole answer."))
    assert ask(client).output_text == "Whole answer."
    model.script(Fail(400))
    failed = ask(client)
    assert (failed.status, failed.error.code, failed.usage) == ("failed", "provider_error", None)

    task = start_paused(client, model, pause)
    worker.stop(signal.SIGKILL)
    worker.start()
    lost = ok(worker.http.get(f"{RESPONSES}/{task.id}"))
    assert (lost["status"], lost["error"]["detail"]) == ("failed", {"reason": "interrupted"})
    assert lost["output"][0]["content"][0]["text"] == "Half"

    pages = [ok(worker.http.get("/v1/sessions?limit=2"))]
    pages.append(ok(worker.http.get("/v1/sessions", params={"limit": 2, "cursor": pages[0]["next_cursor"]})))
    assert [it["status"] for page in pages for it in page["sessions"]] == [
        "failed",
        "failed",
        "completed",
        "incomplete",
    ]
    assert pages[1]["next_cursor"] is None and ok(worker.http.get("/v1/sessions?harness=x"))["sessions"] == []


def test_a_key_starts_one_task_however_often_and_however_soon_it_is_repeated(worker, model):
    def send(text):
        return worker.http.post(RESPONSES, json={"input": text, "model": "mock"}, headers={"Idempotency-Key": "k"})

    refusal(send(" "), 400, "invalid_input")
    with ThreadPoolExecutor() as pool:
        first, *others = map(ok, pool.map(send, ["Go."] * 3))
    worker.stop()
    worker.start()
    assert [*others, ok(send("Go."))] == [first] * 3 and len(model.requests) == 1
    refusal(send("Other."), 409, "plugbox_idempotency_key_reused")


def test_files_and_images_reach_the_agent_and_what_it_makes_is_cited_once(worker, client, model):
    upload = client.files.create(file=("données.csv", b"a,b"), purpose="user_data")
    assert client.files.retrieve(upload.id) == upload == client.files.list().data[0]
    assert (upload.filename, upload.bytes, client.files.content(upload.id).content) == ("données.csv", 3, b"a,b")
    parts = [
        {"type": "input_text", "text": "Join them."},
        {"type": "input_file", "file_id": upload.id},
        {"type": "input_file", "filename": "in/b.txt", "file_data": "data:text/plain;base64,IWI="},
        {"type": "input_image", "image_url": f"data:image/png;base64,{PIXEL}"},
    ]
    history = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Good day."}]
    model.script(
        Shell("mkdir out; cat données.csv in/b.txt > out/页.html; touch gone .hidden"), Say("See out/页.html.")
    )
    first = ask(client, [*history, {"role": "user", "content": parts}])
    assert all(text in model.requests[0].text for text in ("Good day.", "données.csv", "data:image/png;base64,"))
    assert cited(first).keys() == {"gone", "out/页.html"}
    page = cited(first)["out/页.html"]
    assert first.output_text[page.start_index : page.end_index] == page.filename
    download = client.containers.files.content.retrieve(page.file_id, container_id=page.container_id).response
    assert (download.content, download.headers["content-type"]) == (b"a,b!b", "text/html")
    assert download.headers["content-disposition"].startswith("attachment;")

    client.files.delete(upload.id)
    model.script(Shell("rm gone; echo c >> in/b.txt"), Say("Done."))
    assert cited(ask(client, previous_response_id=first.id)).keys() == {"in/b.txt"}
    files = f"/v1/sessions/{first.metadata['session_id']}/files"
    assert [it["filename"] for it in ok(worker.http.get(files))["files"]] == ["in/b.txt", "out/页.html"]
    with zipfile.ZipFile(io.BytesIO(worker.http.get(f"{files}/archive").content)) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == {
            "in/b.txt": b"!bc\n",
            "out/页.html": b"a,b!b",
        }
    refusal(worker.http.get(page.download_url.replace("content", "pdf")), 501, "preview_unavailable")
    for name in cited(first)["gone"].file_id, upload.id, "out":
        refusal(worker.http.get(page.download_url.replace(page.file_id, name)), 404, "file_not_found")
    refusal(worker.http.get(f"/v1/files/{upload.id}/content"), 404, "file_not_found")


def test_a_shared_session_opens_without_a_token_takes_no_write_and_ends_with_its_link(worker, client, model):
    model.script(Shell("echo hidden-argument"), Say("Hello."))
    session = f"/v1/sessions/{ask(client, instructions='hidden-instruction').metadata['session_id']}"
    refusal(worker.http.get(f"{session}/share"), 404, "plugbox_share_not_found")
    refusal(worker.http.post(f"{session}/share", json={"enabled": False}), 400, "invalid_input")
    for ending in f"{session}/share", session:
        share = ok(worker.http.post(f"{session}/share"))
        assert share == ok(worker.http.get(f"{session}/share")) == ok(worker.http.post(f"{session}/share"))
        stranger = worker.client(share["id"])
        view = stranger.get(share["url"], headers={"Authorization": ""})
        assert ok(view)["turns"][0]["assistant"] == "Hello." and "hidden" not in view.text
        assert {stranger.request(it, share["url"]).status_code for it in ("POST", "PUT", "DELETE")} == {405}
        refusal(stranger.get(session), 401, "invalid_credential")
        ok(worker.http.delete(ending))
        refusal(stranger.get(share["url"]), 404, "session_not_found")
        assert share["id"] not in worker.log


def test_models_are_available_only_with_their_agent_and_a_key(start_agent_worker):
    worker = start_agent_worker(worker=Worker(models=("mock",)))
    backends = ok(worker.http.get("/v1/models"))["backends"]
    available = {name: [it["id"] for it in backend["models"] if it["available"]] for name, backend in backends.items()}
    assert (available["pi"], available["qwen"], backends["pi"]["default"]) == (["mock"], [], "mock")
    with sdk(worker) as client:
        assert client.models.retrieve("mock") in list(client.models.list())
    harness = ok(worker.http.post("/v1/harnesses", json={"base": "claude", "defaultModel": "claude-y"}))["id"]
    assert ok(worker.http.get(f"/v1/harnesses/{harness}/models"))["models"][0]["available"] is False
    asked = {"input": "Go.", "metadata": {"harness_id": harness}}
    refusal(worker.http.post(RESPONSES, json=asked), 422, "model_unavailable")
    assert list((worker.home / "sessions").iterdir()) == []


def test_bad_input_is_named_and_leaves_no_session(start_agent_worker):
    worker = start_agent_worker(worker=Worker(upload_bytes=10, default_agent="qwen"))
    http, file = worker.http, {"type": "input_file", "filename": "a"}
    for given, param in (
        (7, "input"),
        ([], "input"),
        ([{"role": "assistant", "content": "Hi."}], "input"),
        ([{"type": "resume"}], "input.0.type"),
        ([{"content": [{"type": "input_audio"}]}], "input.0.content.0.type"),
        ([file | {"file_data": "data:;base64,!"}], "input.0"),
        ([file | {"file_url": "https://a.example/a"}], "input.0"),
        ([file | {"filename": "../a", "file_data": "YQ=="}], "input.0"),
        ([file | {"file_data": "YQ=="}] * 2, "input.1"),
        ([{"type": "input_image", "image_url": "https://a.example/a.png"}], "input.0"),
    ):
        assert refusal(http.post(RESPONSES, json={"input": given}), 400, "invalid_input")["param"] == param
    large = file | {"file_data": base64.b64encode(bytes(11)).decode()}
    for answer in http.post(RESPONSES, json={"input": [large]}), http.post("/v1/files", files={"file": bytes(11)}):
        assert refusal(answer, 413, "file_too_large")["detail"] == {"max_bytes": 10}
    cut = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nhalf'
    for options in (
        {"json": {}},
        {"files": {"other": b""}},
        {"content": cut, "headers": {"Content-Type": "multipart/form-data; boundary=b"}},
    ):
        refusal(http.post("/v1/files", **options), 400, "invalid_input")
    refusal(http.post(RESPONSES, json={"input": [file | {"file_id": "file_1"}]}), 404, "file_not_found")
    refusal(http.post(RESPONSES, json={"input": "Go.", "previous_response_id": "resp_1"}), 404, "response_not_found")
    refusal(http.post(RESPONSES, json={"input": "Go."}), 422, "unsupported_base")
    assert ok(http.get(SESSIONS))["sessions"] == []
    for answer in http.get("/v1/nowhere"), http.get("/v1/sessions", headers={"Authorization": ""}):
        assert answer.headers["uhp-version"] == "2026-09-12"


async def test_a_session_that_has_expired_says_so(worker, client):
    task, upload = ask(client), client.files.create(file=b"a", purpose="user_data")
    worker.stop()
    worker.env["PLUGBOX_WORKER__RETENTION_SECONDS"] = "0.1"
    worker.start()
    await eventually(lambda: worker.http.get(f"/v1/files/{upload.id}").status_code == 404)
    await eventually(lambda: not ok(worker.http.get(SESSIONS))["sessions"])
    refusal(worker.http.post(RESPONSES, json={"input": "Go.", "previous_response_id": task.id}), 404, "session_expired")
