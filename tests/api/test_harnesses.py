"""The UHP routes. The tests named P-01 to P-11 are the conformance checks of UHP's Plugins chapter."""

import json
import os
import sqlite3
from contextlib import closing

import httpx
import pytest

from plugbox.sandbox.guest.trees import remove
from plugbox.settings import Settings
from tests.api.conftest import WITH_NOTES, S, call, data_of
from tests.api.test_mcp import connect
from tests.support.messages import tool_call
from tests.support.model import Call, Say
from tests.support.packages import MANIFEST_SCHEMA, mcp
from tests.support.remote_mcp import RemoteServer
from tests.support.worker import RunningWorker, ok, refusal

HARNESSES = "/v1/harnesses"
SERVERS = {
    "conformance-http": {"type": "streamable-http", "url": "https://mcp.example.invalid/mcp"},
    "conformance-stdio": {"type": "stdio", "command": "./bin/tool.bin", "args": ["--data", "${PLUGIN_DATA}"]},
}
SKILL = [
    {"path": "SKILL.md", "content": "---\nname: conformance-skill\ndescription: Checks.\n---\nRead the data.\n"},
    {"path": "references/data.md", "content": "Données\r\n"},
]
VAULT = {
    "name": "vault",
    "url": "https://vault.example.invalid/mcp",
    "auth": "secret-a",
    "headers": {"X-A": "secret-b"},
}


def package(servers=SERVERS, schema=MANIFEST_SCHEMA, skill=SKILL, **fields):
    documents = {
        "plugin.json": {"$schema": schema, "name": "uhp-conformance-plugin"},
        "mcp.json": mcp(**servers),
    }
    files = [{"path": path, "content": json.dumps(value)} for path, value in documents.items()]
    files += [file | {"path": f"skills/conformance-skill/{file['path']}"} for file in skill]
    return {"files": [*files, {"path": "bin/tool.bin", "content_b64": "AAECAwQF"}], **fields}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One worker for the tests that start no sandbox."""
    worker = RunningWorker(Settings(home=tmp_path_factory.mktemp("home")))
    yield worker
    worker.close()
    remove(str(worker.home))


def create(worker, *plugins, **fields):
    return worker.http.post(HARNESSES, json={"name": "Checks", "base": "codex", "plugins": plugins} | fields)


def by_path(files):
    return sorted(files, key=lambda file: file["path"])


def files_of(worker, harness, name="uhp-conformance-plugin"):
    return by_path(ok(worker.http.get(f"{HARNESSES}/{harness['id']}/plugins/{name}/files"))["files"])


def test_p01_discovery_lists_the_plugin_schemas_and_claims_class_full(shared):
    answer = httpx.get(f"{shared.url}/v1/uhp", trust_env=False, verify=False)
    document = ok(answer)
    assert document["capabilities"]["plugins"] is True and document["plugin_schemas"] == [MANIFEST_SCHEMA]
    assert document["conformance_class"] == "full" and answer.headers["uhp-version"] == document["default_version"]
    assert shared.http.get(HARNESSES, headers={"UHP-Version": "2026-08-11"}).headers["uhp-version"] == "2026-08-11"
    unknown = refusal(shared.http.get(HARNESSES, headers={"UHP-Version": "1"}), 400, "unsupported_protocol_version")
    assert unknown["detail"]["supported"] == document["versions"]


def test_p02_a_package_reads_back_derived_and_whole(shared):
    harness = ok(shared.http.get(f"{HARNESSES}/{ok(create(shared, package()))['id']}"))
    [plugin] = harness["plugins"]
    assert plugin["manifest"]["name"] == plugin["name"] == "uhp-conformance-plugin"
    assert [server["transport"] for server in plugin["mcpServers"]] == ["http", "stdio"]
    assert plugin["mcpServers"][1]["args"] == ["--data", "${PLUGIN_DATA}"]
    assert plugin["skills"] == [{"name": "conformance-skill", "description": "Checks."}]
    assert plugin["skipped"] == harness["mcpServers"] == harness["skills"] == []
    assert files_of(shared, harness) == by_path(package()["files"])
    refusal(shared.http.get(f"{HARNESSES}/{harness['id']}/plugins/other/files"), 404, "plugin_not_found")


def test_p03_a_package_without_a_manifest_is_refused(shared):
    refusal(create(shared, {"files": package()["files"][1:]}), 422, "plugin_invalid")


def test_p04_a_server_name_that_the_harness_has_too_conflicts(shared):
    error = refusal(
        create(shared, package(), mcp_servers=[VAULT | {"name": "conformance-http"}]), 409, "plugin_conflict"
    )
    assert (error["detail"]["component"], error["detail"]["name"]) == ("mcp_server", "conformance-http")


def test_p05_writing_back_what_was_read_keeps_the_package_and_recomputes_the_rest(shared):
    harness = ok(create(shared, package(), default_model="m", disabled_tools=["x"], maxStep=3))
    forged = [harness["plugins"][0] | {"mcpServers": [], "manifest": {"name": "forged"}}]
    changes = {"name": "Renamed", "plugins": forged, "id": "chrn_0", "createdAt": 1}
    assert ok(shared.http.put(f"{HARNESSES}/{harness['id']}", json=harness | changes)) == harness | {"name": "Renamed"}
    assert (harness["defaultModel"], harness["disabledTools"], harness["maxStep"]) == ("m", ["x"], 3)
    assert files_of(shared, harness) == by_path(package()["files"])


def test_p06_an_export_has_no_credential_and_installs_again(shared):
    harness = ok(
        create(shared, name="My Vault!", mcp_servers=[VAULT], skills=[{"name": "conformance-skill", "files": SKILL}])
    )
    answer = shared.http.get(f"{HARNESSES}/{harness['id']}/plugin")
    exported = ok(answer)
    files = {file["path"]: file["content"] for file in exported["files"]}
    assert json.loads(files["plugin.json"]) == {"$schema": MANIFEST_SCHEMA, "name": "my-vault"}
    assert json.loads(files["mcp.json"])["mcpServers"] == {"vault": {"type": "streamable-http", "url": VAULT["url"]}}
    assert "secret-" not in answer.text and len(exported["skipped"]) == 2
    assert all(files[f"skills/conformance-skill/{file['path']}"] == file["content"] for file in SKILL)
    assert files_of(shared, ok(create(shared, exported)), "my-vault") == by_path(exported["files"])
    assert ok(shared.http.get(f"{HARNESSES}/{harness['id']}/skills/conformance-skill/files"))["files"] == SKILL


def test_p07_a_server_of_unknown_type_is_skipped_with_a_reason(shared):
    [plugin] = ok(create(shared, package(SERVERS | {"conformance-stdio": {"type": "pigeon"}})))["plugins"]
    assert [server["name"] for server in plugin["mcpServers"]] == ["conformance-http"]
    assert [(it["path"], bool(it["reason"])) for it in plugin["skipped"]] == [
        ("mcp.json#/mcpServers/conformance-stdio", True)
    ]


def test_p08_a_disabled_plugin_stays_installed(shared):
    harness = ok(create(shared, package(enabled=False)))
    assert ok(shared.http.get(f"{HARNESSES}/{harness['id']}"))["plugins"][0]["enabled"] is False
    assert len(files_of(shared, harness)) == 5


def test_p09_an_unknown_schema_is_refused_with_those_supported(shared):
    error = refusal(
        create(shared, package(schema=MANIFEST_SCHEMA.replace("1.0.0", "9.0.0"))), 422, "unsupported_plugin_schema"
    )
    assert error["detail"]["supported"] == [MANIFEST_SCHEMA]


def test_p10_two_plugins_with_one_name_conflict(shared):
    refusal(create(shared, package(), package({}, skill=[])), 409, "plugin_conflict")


def test_p11_a_turn_on_a_harness_calls_its_plugins_remote_tool(start_agent_worker, model):
    def take_turn(**fields):
        return worker.http.post(
            f"{S}/turns", json={"prompt": "Echo."} | fields, headers={"Accept": "text/event-stream"}
        )

    with RemoteServer() as remote:
        worker, text = start_agent_worker(f"127.0.0.1:{remote.port}"), os.urandom(8).hex()
        plugin = package({"fixture": {"type": "streamable-http", "url": remote.url("http")}}, skill=[])
        harness = ok(create(worker, plugin, defaultModel="mock", systemPrompt="Be terse, 41."))
        model.script(Call("echo", {"text": text}, server="fixture"), Say("Done."))
        events = list(data_of(take_turn(harness=harness["id"])))
        assert [it["output"] for it in events if it["type"] == "tool_result"] == [text]
        assert events[-1]["status"] == "completed" and len(remote.received("tools/call")) == 1
        assert "Be terse, 41." in model.requests[0].text and model.requests[0].body["model"] == "mock"

    ok(worker.http.put(f"{HARNESSES}/{harness['id']}", json=harness | WITH_NOTES))
    assert {it["name"] for it in data_of(take_turn()) if it["type"] == "server"} == {"notes"}
    ok(worker.http.delete(f"{HARNESSES}/{harness['id']}"))
    refusal(take_turn(), 404, "harness_not_found")
    assert call(worker, "notes", "list") == "No notes yet."


def test_a_refused_write_changes_nothing(shared):
    harness = ok(create(shared, package()))
    url, before = f"{HARNESSES}/{harness['id']}", ok(shared.http.get(HARNESSES))
    refusal(shared.http.put(url, json={"name": "x", "plugins": [package(), {"files": []}]}), 422, "plugin_invalid")
    for fields in {"base": "pi"}, {"maxStep": 0}, {"name": 1}, {"mcpServers": [{"name": "a", "command": "sh"}]}:
        refusal(shared.http.put(url, json=harness | fields), 400, "invalid_input")
    assert refusal(create(shared, base="nobody"), 422, "unsupported_base")["param"] == "base"
    refusal(create(shared, base=None), 400, "invalid_input")
    assert ok(shared.http.get(HARNESSES)) == before
    ok(shared.http.delete(url))
    for method in "GET", "PUT", "DELETE":
        refusal(shared.http.request(method, url, json=harness), 404, "harness_not_found")


def test_credentials_are_never_read_back_survive_a_round_trip_and_follow_no_move(start_worker):
    def sent_with(server):
        ok(worker.http.put(url, json=harness | {"mcpServers": [server]}))
        assert ok(worker.http.put(S, json={"harness": harness["id"]}))["harness"] == harness["id"]
        call(worker, "vault", "echo", text="hi")
        last = (other if str(other.port) in server["url"] else remote).received("tools/call")[-1]
        return sorted(value for value in last.headers.values() if "secret-" in value)

    with RemoteServer() as remote, RemoteServer() as other:
        hosts = json.dumps([f"127.0.0.1:{server.port}" for server in (remote, other)])
        worker = start_worker({"PLUGBOX_NETWORK__ALLOW_HOSTS": hosts})
        harness = ok(create(worker, mcpServers=[VAULT | {"url": remote.url("http")}]))
        url, [read] = f"{HARNESSES}/{harness['id']}", harness["mcpServers"]
        worker.stop()
        worker.start()
        assert "secret-" not in json.dumps(harness) + worker.http.get(HARNESSES).text
        assert sent_with(read) == ["Bearer secret-a", "secret-b"]
        assert sent_with(read | {"auth": ""}) == ["secret-b"]
        assert sent_with(read | {"auth": "secret-c"}) == ["Bearer secret-c", "secret-b"]
        moved = read | {"url": other.url("http")}
        refusal(worker.http.put(url, json=harness | {"mcpServers": [moved]}), 400, "invalid_input")
        assert sent_with(moved | {"headers": {}}) == []

    assert not any(b"secret-c" in file.read_bytes() for file in worker.home.glob("worker.sqlite*"))


def test_a_key_in_a_urls_query_is_withheld_and_kept_like_auth(worker):
    def stored_url(**server):
        read = ok(worker.http.put(url, json={"mcpServers": [{"name": "far"} | server]}))
        assert "secret" not in json.dumps(read) + worker.http.get(f"{url}/plugin").text
        with closing(sqlite3.connect(worker.home / "worker.sqlite")) as database:
            [[document]] = database.execute("SELECT document FROM harnesses")
        return json.loads(document)["configuration"]["mcpServers"][0]["url"], read["mcpServers"][0]["url"]

    url = f"{HARNESSES}/{ok(create(worker))['id']}"
    whole = "https://a.example/mcp?key=secret%2F1&key=secret2&secret3=="
    stored, shown = stored_url(url=whole)
    assert (stored, shown) == (whole, "https://a.example/mcp?key=[withheld]&key=[withheld]&[withheld]")
    assert stored_url(url=shown)[0] == whole
    assert stored_url(url="https://a.example/v2?key=%5Bwithheld%5D&n=1")[0] == "https://a.example/v2?key=secret%2F1&n=1"
    moved = {"name": "far", "url": "https://b.example/mcp?key=[withheld]"}
    refusal(worker.http.put(url, json={"mcpServers": [moved]}), 400, "invalid_input")


def test_a_tool_that_is_disabled_in_a_harness_is_refused_in_the_sessions_made_before(worker, talkative):
    def refuses(tool, **options):
        answer = ok(worker.http.post(f"{S}/mcp/talk", json=tool_call(tool), **options))
        return "error" in answer or answer["result"].get("isError", False)

    harness = ok(create(worker, **talkative))
    url = f"{HARNESSES}/{harness['id']}"
    ok(worker.http.put(S, json={"harness": harness["id"]}))
    connected = connect(worker)
    assert not refuses("echo", headers=connected)
    ok(worker.http.put(url, json=harness | {"disabledTools": ["echo"]}))
    assert refuses("echo", headers=connected) and refuses("echo") and not refuses("state")
    ok(worker.http.put(url, json=harness | {"disabledTools": ["state"]}))
    worker.stop()
    worker.start()
    assert refuses("state") and not refuses("echo")
