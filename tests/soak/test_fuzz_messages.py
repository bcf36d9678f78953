"""Damaged messages: HTTP through the gate, UHP's task requests, hooks' verdicts, and tool calls that hooks judge."""

import asyncio
import json
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import h11
import msgspec
import pydantic
from hypothesis import given, settings
from hypothesis import strategies as st

from plugbox.agents import catalogue
from plugbox.agents.tool_rules import ToolLimits
from plugbox.agents.verdicts import combine, read_verdict
from plugbox.api.http.decoding import decode
from plugbox.api.uhp.request import Input, TaskRequest
from plugbox.errors import InvalidInput
from plugbox.gate.credentials.held_keys import HeldKey
from plugbox.gate.gate import Gate
from plugbox.gate.policy.hosts import parse_entry
from plugbox.gate.proxy.proxy import Proxy, _destination
from plugbox.settings import Network, Settings
from tests.soak.damage import PIECES, damaged, damaged_json, damaged_text, taken_or_refused
from tests.support.logs import Recorded

seeded = settings(max_examples=60)
TASK = {
    "model": "mock",
    "metadata": {"harness_id": "h", "ticket": 7},
    "max_step": 3,
    "temperature": 1,
    "input": [
        {"role": "developer", "content": "Be terse."},
        {"type": "reasoning"},
        {
            "role": "user",
            "content": [
                {"type": "input_text", "text": "Go."},
                {"type": "input_file", "filename": "a/b.txt", "file_data": "data:text/plain,a%20b"},
                {"type": "input_file", "filename": "c", "file_data": "YQ=="},
                {"type": "input_file", "file_id": "file_1"},
                {"type": "input_image", "image_url": "data:image/png;base64,YQ=="},
            ],
        },
    ],
}
VERDICT = {
    "continue": True,
    "systemMessage": "Checked.",
    "hookSpecificOutput": {"additionalContext": "Mind it.", "updatedInput": {"a": 1}, "updatedToolOutput": ["b"]},
}
PATCH = "*** Begin Patch\n*** Update File: a\n*** Move to: b\n@@ x\n-old\n+new\n*** Delete File: c\n*** End Patch\n"
KEY = "real-key-0123456789"
REQUEST = (
    "a?key=placeholder HTTP/1.1\r\nHost: a\r\nAuthorization: Basic YTpwbGFjZWhvbGRlcg==\r\nX-Key: placeholder\r\n"
    "Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n"
)
RESPONSE = f"HTTP/1.1 200 {KEY}\r\nX-Echo: {KEY}\r\nContent-Length: {len(KEY)}\r\n\r\n{KEY}"
HTTP_PIECES = PIECES + 6 * (
    *("Content-Length: 1\r\n", "Transfer-Encoding: chunked\r\n", "Content-Encoding: gzip\r\n", "Upgrade: a\r\n"),
    *("Expect: 100-continue\r\n", "Connection: close\r\n", "HTTP/1.1 103 Early\r\n\r\n", "HTTP/1.1 101 Up\r\n\r\n"),
    *("HTTP/1.0 204 No\r\n", "HTTP/2.0 999\r\n", "HTTP/1.1 099 Low\r\n", f"{KEY}: a\r\n", "\r", "\x7f", "\x0b"),
)


class OneUpload:
    async def get(self, file_id):
        if file_id != "file_1":
            raise InvalidInput("There is no such upload.")
        return msgspec.defstruct("Upload", ["filename"])("d.png")

    def content(self, upload):
        return b"d"


@seeded
@given(damaged_json(TASK))
def test_a_damaged_task_is_refused_or_gives_a_prompt_and_files_below_the_workspace(text):
    with suppress(pydantic.ValidationError), taken_or_refused():
        asked, read = TaskRequest.model_validate(decode(text.encode())), Input("resp_1", OneUpload(), 100)
        asyncio.run(read.read(asked.input))
        msgspec.json.encode((asked.digest(), asked.ignored, read.prompt, read.items))
        assert not any(path.startswith("/") or ".." in path.split("/") for path in read.files)


@seeded
@given(damaged_json(VERDICT), st.sampled_from(["PreToolUse", "PostToolUse", "Stop"]), st.sampled_from([0, 1, 2, 137]))
def test_any_output_of_a_hook_is_a_verdict_that_every_client_can_be_told(stdout, event, status):
    verdict = combine([read_verdict(event, status, stdout, "")] * 2)
    assert verdict.blocked or status != 2
    assert verdict.blocked or verdict.message or not status, "a hook failed in silence"
    for agent in "claude", "codex", "pi":
        msgspec.json.encode(catalogue.find(agent).hook_reply(event, verdict))


@seeded
@given(
    st.lists(st.sampled_from(PIECES) | st.just("\ud83d")),
    damaged(VERDICT, (float("nan"), 1 << 70)),
    st.sampled_from(["", "\ufeff"]),
)
def test_a_refusal_holds_whatever_its_hook_quotes(reason, rest, start):
    said = {"other": rest, "decision": "block", "reason": "".join(reason)}
    assert read_verdict("PreToolUse", 0, start + json.dumps(said), "").blocked.encode()


@seeded
@given(damaged_text(PATCH), damaged({"command": "a | b", "file_path": "a", "path": "b", "pattern": "**/c"}))
def test_any_call_of_a_clients_own_tool_can_be_judged(patch, arguments):
    limits = ToolLimits(["Bash(git:*)", "Edit(src/**)", "Glob", "Grep"], ["Write(*.env)", "Grep(./secrets/**)"])
    calls = [(tool, arguments) for tool in ("Bash", "Edit", "Glob", "Grep") if isinstance(arguments, dict)]
    for tool, call in (*calls, *catalogue.find("codex").standard_calls("apply_patch", {"command": patch})):
        assert not limits.permits([tool], call) or tool in ("Glob", "Grep")


@seeded
@given(damaged_text("https://ada@[::1]:8443/a?b#c") | damaged_text("http://api.test:80/a"))
def test_any_target_of_a_request_to_the_proxy_is_an_origin_and_a_path_or_refused(target):
    with suppress(h11.LocalProtocolError), taken_or_refused():
        request = h11.Request(method="GET", target=target.encode(), headers=[("Host", "a")])
        origin, path = _destination(request, None)
        assert 0 < origin.port < 65536 and path.startswith(b"/") and origin.authority.isascii()


class Program:
    """In place of a channel: it has sent all of its request, and soon hangs up."""

    def __init__(self, request):
        self._unread, self.answer = [request], b""

    async def read(self):
        if not self._unread:
            await asyncio.sleep(0.02)
        return self._unread.pop() if self._unread else b""

    def write(self, data):
        self.answer += data

    async def drain(self):
        pass


async def through_the_gate(request, response, home):
    """What a program gets for a request to a server on loopback, and what that server got."""

    async def serve(reader, writer):
        with closing(writer), suppress(OSError):
            received.append(await reader.read(1 << 16))
            writer.write(response)

    received = []
    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        host = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        gate = Gate(Settings(home=home, network=Network(policy="allowlist", allow_hosts=(host,), proxy="")), Recorded())
        keys = [HeldKey("placeholder", KEY, (parse_entry(host),))]
        # The damage never reaches the host's name.
        program = Program(b"POST http://%b/%b" % (host.encode(), request))
        await Proxy(gate._router(None), None, lambda: keys, home).serve(program)
    return program.answer, b"".join(received)


@seeded
@given(
    st.tuples(damaged_text(REQUEST, HTTP_PIECES), st.just(RESPONSE))
    | st.tuples(st.just(REQUEST), damaged_text(RESPONSE, HTTP_PIECES))
)
def test_damaged_http_gets_an_answer_or_a_close_and_never_shows_a_held_key(messages):
    with tempfile.TemporaryDirectory() as home:
        answer, received = asyncio.run(through_the_gate(*map(str.encode, messages), Path(home)))
    assert KEY.encode() not in answer and answer[:9] in (b"HTTP/1.1 ", b"")
    head = received.partition(b"\r\n\r\n")[0].lower()
    assert not (b"\r\ncontent-length:" in head and b"\r\ntransfer-encoding:" in head)
