"""A scripted model on loopback. It streams Responses, Chat Completions, Anthropic Messages and Gemini's API.

`model.script(Call("echo", {"text": "hi"}, server="notes"), Shell("ls"), Say("Done."))` answers the next three
requests. A step may be a function from the `Request` to a step. Once the script runs out, the model says "OK".
"""

import json
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from itertools import count

import pytest

from plugbox.agents.model import PROVIDERS
from tests.support.loopback import LoopbackServer

KEY = "sk-mock-3f9a1c7e5b2d8046"
#: What every answer reports. The input excludes the cached tokens.
INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 70, 30, 9
_APIS = {
    "/responses": "responses",
    "/chat/completions": "chat",
    "/messages": "anthropic",
    ":streamGenerateContent": "gemini",
}
#: Each client's shell tool, and its argument.
SHELLS = {"exec_command": "cmd", "run_commands": "commands"}
SHELLS |= dict.fromkeys(("bash", "Bash", "shell", "run_shell_command"), "command")
_numbers = count(1)


@dataclass
class Say:
    text: str
    reasoning: str = ""
    #: The answer ends as one that hit the limit on output tokens.
    truncated: bool = False
    #: The stream stops after the first word until this is set.
    pause: threading.Event | None = None
    #: The connection drops after the first word.
    broken: bool = False
    #: The stream closes in good order after the first word, with no finish event.
    unfinished: bool = False
    #: The provider's content filter ends the answer.
    filtered: bool = False


@dataclass
class Call:
    """Call the offered tool of that name, or else the one with that description."""

    tool: str
    arguments: dict = field(default_factory=dict)
    server: str = ""


@dataclass
class Code:
    """JavaScript for Codex's `exec`, which is the only tool that it offers to its newest models."""

    source: str


@dataclass
class Patch:
    """A call of Codex's `apply_patch`, which it offers to the models that it knows."""

    source: str


@dataclass
class Shell:
    command: str


@dataclass
class Fail:
    """An HTTP error. As a script's last step it answers every later request, retries included."""

    status: int
    message: str = "the mock refuses"
    content_type: str = "application/json"


@dataclass
class Tool:
    name: str
    description: str
    namespace: str | None = None
    #: The arguments that a call must have.
    required: list = field(default_factory=list)

    @property
    def full_name(self):
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


@dataclass
class Request:
    api: str
    path: str
    headers: dict
    body: dict
    #: By `time.perf_counter`.
    arrived: float

    @property
    def text(self):
        """Every string in the request."""
        return "\n".join(_strings(self.body))

    @property
    def key(self):
        own = self.headers.get("x-api-key") or self.headers.get("x-goog-api-key")
        return own or self.headers.get("authorization", "").removeprefix("Bearer ")

    @property
    def model(self):
        return self.body.get("model") or self.path.rpartition("/models/")[2].partition(":")[0]

    @property
    def tools(self):
        found = []
        for entry in self.body.get("tools") or []:
            namespace = entry["name"] if entry.get("type") == "namespace" else None
            for tool in (
                entry["tools"] if namespace else entry.get("functionDeclarations", [entry.get("function", entry)])
            ):
                schema = tool.get("parameters") or tool.get("input_schema") or tool.get("parametersJsonSchema") or {}
                name, description = tool.get("name") or tool["type"], tool.get("description", "")
                found.append(Tool(name, description, namespace, schema.get("required", [])))
        return found

    def find(self, call):
        wanted = _plain(f"{call.server}_{call.tool}")
        named = [tool for tool in self.tools if _plain(f"_{tool.full_name}").endswith(wanted)]
        named.sort(key=lambda tool: tool.name != call.tool)
        found = named or [tool for tool in self.tools if tool.description == call.tool]
        assert found, f"{call} is not among {[tool.full_name for tool in self.tools]}"
        return found[0]


def _plain(name):
    return name.replace("-", "_").replace("__", "_")


def _strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _strings(member)


def _pieces(say):
    first, space, rest = say.text.partition(" ")
    yield first
    if say.broken or (say.pause and not say.pause.wait(120)):
        raise ConnectionAbortedError
    if say.unfinished:
        raise EOFError
    if space:
        yield space + rest


def _reason(say, whole, truncated, filtered):
    return truncated if say.truncated else filtered if say.filtered else whole


def _responses(step, tool, number, model):
    head = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": model, "output": []}
    yield {"type": "response.created", "response": head | {"status": "in_progress"}}
    output = []

    def item(empty, deltas, whole):
        place = {"output_index": len(output), "item_id": empty["id"], "content_index": 0, "summary_index": 0}
        yield {"type": "response.output_item.added", "item": empty, **place}
        yield from (delta | place for delta in deltas)
        output.append(empty | whole | {"status": "completed"})
        yield {"type": "response.output_item.done", "item": output[-1], **place}

    if isinstance(step, Code | Patch):
        name = "exec" if isinstance(step, Code) else "apply_patch"
        call = {"type": "custom_tool_call", "id": f"ctc_{number}", "call_id": f"call_{number}", "name": name}
        yield from item(call | {"input": ""}, [], {"input": step.source})
    elif tool:
        call = {"type": "function_call", "id": f"fc_{number}", "call_id": f"call_{number}", "name": tool.name}
        call |= {"arguments": ""} | ({"namespace": tool.namespace} if tool.namespace else {})
        yield from item(call, [], {"arguments": json.dumps(step.arguments)})
    else:
        if step.reasoning:
            yield from item(
                {"type": "reasoning", "id": f"rs_{number}", "summary": []},
                [{"type": "response.reasoning_summary_text.delta", "delta": step.reasoning}],
                {"summary": [{"type": "summary_text", "text": step.reasoning}]},
            )
        yield from item(
            {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "in_progress", "content": []},
            ({"type": "response.output_text.delta", "delta": piece} for piece in _pieces(step)),
            {"content": [{"type": "output_text", "text": step.text, "annotations": []}]},
        )
    usage = {"input_tokens": INPUT_TOKENS + CACHED_TOKENS, "output_tokens": OUTPUT_TOKENS}
    usage |= {"total_tokens": sum(usage.values()), "input_tokens_details": {"cached_tokens": CACHED_TOKENS}}
    end = {"status": "completed", "output": output, "usage": usage}
    if isinstance(step, Say) and (step.truncated or step.filtered):
        reason = "content_filter" if step.filtered else "max_output_tokens"
        end |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
    yield {"type": f"response.{end['status']}", "response": head | end}


def _chat(step, tool, number, model):
    head = {"id": f"chat_{number}", "object": "chat.completion.chunk", "created": 1, "model": model}

    def chunk(delta, finish=None):
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    if tool:
        function = {"name": tool.name, "arguments": json.dumps(step.arguments)}
        call = {"index": 0, "id": f"call_{number}", "type": "function", "function": function}
        yield chunk({"role": "assistant", "tool_calls": [call]})
    else:
        if step.reasoning:
            yield chunk({"role": "assistant", "reasoning_content": step.reasoning})
        yield from (chunk({"role": "assistant", "content": piece}) for piece in _pieces(step))
    yield chunk({}, "tool_calls" if tool else _reason(step, "stop", "length", "content_filter"))
    usage = {"prompt_tokens": INPUT_TOKENS + CACHED_TOKENS, "completion_tokens": OUTPUT_TOKENS}
    usage |= {"total_tokens": sum(usage.values()), "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS}}
    yield head | {"choices": [], "usage": usage}
    yield "[DONE]"


def _anthropic(step, tool, number, model):
    usage = {"input_tokens": INPUT_TOKENS, "cache_read_input_tokens": CACHED_TOKENS, "output_tokens": 0}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": model, "content": []}
    yield {"type": "message_start", "message": message | {"usage": usage}}
    blocks = []
    if tool:
        use = {"type": "tool_use", "id": f"toolu_{number}", "name": tool.name, "input": {}}
        blocks.append((use, [{"type": "input_json_delta", "partial_json": json.dumps(step.arguments)}]))
    else:
        if step.reasoning:
            thought = {"type": "thinking_delta", "thinking": step.reasoning}
            signature = {"type": "signature_delta", "signature": "c2ln"}
            blocks.append(({"type": "thinking", "thinking": ""}, [thought, signature]))
        blocks.append(({"type": "text", "text": ""}, ({"type": "text_delta", "text": text} for text in _pieces(step))))
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    stop = "tool_use" if tool else _reason(step, "end_turn", "max_tokens", "refusal")
    yield {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage | {"output_tokens": OUTPUT_TOKENS}}
    yield {"type": "message_stop"}


def _gemini(step, tool, number, model):
    def chunk(*parts, **more):
        candidate = {"index": 0, "content": {"role": "model", "parts": parts}, **more}
        return {"responseId": f"resp_{number}", "modelVersion": model, "candidates": [candidate]}

    last = {"text": ""}
    if tool:
        last = {"functionCall": {"name": tool.name, "args": step.arguments}, "thoughtSignature": "c2ln"}
    else:
        if step.reasoning:
            yield chunk({"text": step.reasoning, "thought": True})
        yield from (chunk({"text": piece}) for piece in _pieces(step))
    usage = {"promptTokenCount": INPUT_TOKENS + CACHED_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS}
    usage |= {"totalTokenCount": sum(usage.values()), "cachedContentTokenCount": CACHED_TOKENS}
    yield chunk(last, finishReason="STOP" if tool else _reason(step, "STOP", "MAX_TOKENS", "SAFETY")) | {
        "usageMetadata": usage
    }


def stream(api, step, tool=None, model="mock"):
    """An answer's server-sent events."""
    events = {"responses": _responses, "chat": _chat, "anthropic": _anthropic, "gemini": _gemini}[api]
    for sequence, event in enumerate(events(step, tool, next(_numbers), model)):
        if api == "responses":
            event["sequence_number"] = sequence
        name = "" if api in ("chat", "gemini") else f"event: {event['type']}\n"
        yield f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            return  # A client was cancelled, or the script breaks the stream.

    def do_GET(self):
        self._refuse(Fail(404, "no such route"))

    def do_POST(self):
        arrived = time.perf_counter()
        body = self.rfile.read(int(self.headers["content-length"]))
        api = next((api for end, api in _APIS.items() if self.path.partition("?")[0].endswith(end)), None)
        if not api:
            return self.do_GET()
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(api, self.path, headers, json.loads(body), arrived)
        try:
            step = self.server.next_step(request)
            tool = request.find(step) if isinstance(step, Call) else None
        except AssertionError as error:
            step = Fail(400, f"the script does not fit: {error}")
        if isinstance(step, Fail):
            return self._refuse(step)
        self._begin(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        with suppress(EOFError):
            for data in stream(api, step, tool, request.model):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")
        return None

    def _refuse(self, fail):
        body = json.dumps({"type": "error", "error": {"type": "mock_error", "message": fail.message}}).encode()
        self._begin(fail.status, {"content-type": fail.content_type, "content-length": len(body)})
        self.wfile.write(body)

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


class MockModel(LoopbackServer):
    """Serves while it is used with `with`."""

    def __init__(self, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.url = f"http://{host}:{self.server_port}/v1"
        self.key = KEY
        #: The inference requests since the last `script`.
        self.requests = []
        self._steps, self._otherwise = deque(), Say("OK")

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def script(self, *steps):
        self.requests, self._steps = [], deque(steps)

    def always(self, step):
        """Answer with this once the script has run out."""
        self._otherwise = step

    def next_step(self, request):
        self.requests.append(request)
        step = self._steps.popleft() if self._steps else self._otherwise
        step = step(request) if callable(step) else step
        if isinstance(step, Fail) and not self._steps:
            self._steps.append(step)
        if isinstance(step, Shell):
            shells = [tool for tool in request.tools if tool.name in SHELLS]
            assert shells, "no shell tool is offered"
            name, argument = shells[0].name, SHELLS[shells[0].name]
            filler = {"description": "Run it"} if "description" in shells[0].required else {}
            return Call(name, filler | {argument: [step.command] if argument == "commands" else step.command})
        return step


@pytest.fixture
def model(monkeypatch):
    """The mock, set up as the operator's model for this process and its children."""
    with MockModel() as mock:
        for provider in PROVIDERS.values():
            monkeypatch.setenv(provider.url_variable, mock.url)
            monkeypatch.setenv(provider.key_variable, mock.key)
        yield mock
