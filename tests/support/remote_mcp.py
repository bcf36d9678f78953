"""A mock remote MCP server on loopback, for both transports. It runs on threads, so any kind of test can use it.

    with RemoteServer() as server:
        server.url("http"), server.url("sse")

Its tools are `echo` (text), `blob` (size), `progress`, `ask` (method: asks the client, and returns its response),
`wait` (until `server.release` is set) and `die` (cuts every connection).
"""

import json
import queue
import socket
import threading
import uuid
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from tests.support.loopback import LoopbackServer

TOOLS = [{"name": n, "inputSchema": {"type": "object"}} for n in ("echo", "blob", "progress", "ask", "wait", "die")]
PATIENCE_S = 60


@dataclass
class Request:
    verb: str
    path: str
    headers: Message
    body: bytes

    @property
    def message(self):
        return json.loads(self.body) if self.body else {}

    @property
    def method(self):
        return self.message.get("method") if isinstance(self.message, dict) else None


class RemoteServer:
    """`replies` is how Streamable HTTP frames its answers: "json" or "sse". `tls` is a server's SSLContext.

    `intercept(request, exchange)` sees each request first, and returns True if it has dealt with it.
    """

    def __init__(self, replies="json", newline="\n", tls=None, port=0, intercept=None):
        self.replies, self.newline, self.tls, self.intercept = replies, newline.encode(), tls, intercept
        self.requests, self.connections = [], []
        self.sessions, self.streams = set(), {}
        self.release, self.responses = threading.Event(), queue.Queue()
        self._changed = threading.Condition()
        self._listener = _Listener(("127.0.0.1", port), Exchange)
        self._listener.mock, self.port = self, self._listener.server_address[1]
        self._thread = threading.Thread(target=self._listener.serve_forever, args=(0.05,), daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._listener.shutdown()
        self._listener.server_close()
        self.cut()
        self.release.set()

    def url(self, transport="http", host="127.0.0.1"):
        return f"{'https' if self.tls else 'http'}://{host}:{self.port}/{'sse' if transport == 'sse' else 'mcp'}"

    def received(self, method):
        return [request for request in self.requests if request.method == method]

    def wait_until(self, condition):
        """Block until `condition()` holds. From a coroutine, call it through `asyncio.to_thread`."""
        with self._changed:
            assert self._changed.wait_for(condition, PATIENCE_S), "the mock server waited in vain"

    def note_change(self):
        with self._changed:
            self._changed.notify_all()

    def push(self, message):
        """Send a message on every open GET stream."""
        for exchange in list(self.streams.values()):
            exchange.event(message)

    def cut(self):
        """Cut every connection. The sessions of Streamable HTTP live on."""
        self.streams.clear()
        for connection in list(self.connections):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def answer(self, message, send):
        """The response to a request. `send` carries what goes before it."""
        method, params = message["method"], message.get("params", {})
        reply = {"jsonrpc": "2.0", "id": message["id"]}
        if method == "initialize":
            revision, info = params.get("protocolVersion", "2025-11-25"), {"name": "mock", "version": "1"}
            return reply | {"result": {"protocolVersion": revision, "capabilities": {"tools": {}}, "serverInfo": info}}
        if method == "tools/list":
            return reply | {"result": {"tools": TOOLS}}
        if method == "tools/call":
            return reply | {"result": {"content": [{"type": "text", "text": self._run_tool(params, send)}]}}
        if method in ("ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe"):
            return reply | {"result": {}}
        return reply | {"error": {"code": -32601, "message": "Method not found"}}

    def _run_tool(self, params, send):
        arguments = params.get("arguments", {})
        match params["name"]:
            case "blob":
                return "x" * arguments["size"]
            case "progress":
                progress = {"progressToken": params.get("_meta", {}).get("progressToken"), "progress": 1}
                send({"jsonrpc": "2.0", "method": "notifications/progress", "params": progress})
            case "ask":
                send({"jsonrpc": "2.0", "id": "ask", "method": "roots/list"} | arguments)
                return json.dumps(self.responses.get(timeout=PATIENCE_S))
            case "wait":
                self.release.wait(PATIENCE_S)
            case "die":
                self.cut()
        return arguments.get("text", "done")


class _Listener(LoopbackServer):
    request_queue_size = 1024

    def finish_request(self, request, client_address):
        with suppress(OSError):  # clients hang up, and refuse certificates
            if self.mock.tls:
                request = self.mock.tls.wrap_socket(request, server_side=True)
            self.mock.connections.append(request)
            with request:
                super().finish_request(request, client_address)


class Exchange(BaseHTTPRequestHandler):
    """One connection. An `intercept` answers with `reply`, or with `open_stream`, `event`, `chunk` and `end_stream`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    streaming = False

    def setup(self):
        super().setup()
        self._writing = threading.Lock()

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", content_type="application/json", headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._head(status, {"Content-Type": content_type, "Content-Length": len(body), **(headers or {})})
        self.wfile.write(body)
        return True

    def open_stream(self, headers=None):
        self._head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked", **(headers or {})})
        self.streaming = True

    def chunk(self, data):
        with self._writing:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def event(self, data, kind="message"):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.chunk(self.server.mock.newline.join([b"event: " + kind.encode(), b"data: " + data, b"", b""]))

    def end_stream(self):
        self.streaming = False
        self.chunk(b"")
        return True

    def wait_for_hangup(self):
        self.close_connection = True
        with suppress(OSError):
            self.rfile.read(1)
        return True

    def _head(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _serve(self):
        mock = self.server.mock
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        mock.requests.append(request)
        mock.note_change()
        if mock.intercept and mock.intercept(request, self):
            return
        path = urlsplit(self.path).path.rstrip("/")
        if (request.verb, path) == ("GET", "/sse"):
            self._hold_stream(mock, uuid.uuid4().hex, announce=True)
        elif request.verb == "POST" and (stream := mock.streams.get(path.removeprefix("/messages/"))):
            self.reply(202, b"Accepted", "text/plain")
            if self._is_request(mock, request.message):
                threading.Thread(target=stream._answer_on_stream, args=(request.message,), daemon=True).start()
        elif path == "/mcp":
            self._serve_streamable(mock, request)
        else:
            self.reply(404)

    do_GET = do_POST = do_DELETE = do_CONNECT = _serve

    def _answer_on_stream(self, message):
        with suppress(OSError):
            self.event(self.server.mock.answer(message, self.event))

    def _is_request(self, mock, message):
        if "method" not in message:
            mock.responses.put(message)
        return "method" in message and "id" in message

    def _hold_stream(self, mock, session, announce=False):
        self.open_stream()
        mock.streams[session] = self
        if announce:
            self.event(f"/messages/{session}".encode(), "endpoint")
        mock.note_change()
        self.wait_for_hangup()
        if mock.streams.get(session) is self:
            mock.streams.pop(session, None)
        mock.note_change()

    def _serve_streamable(self, mock, request):
        session, headers = self.headers.get("Mcp-Session-Id"), {}
        if request.method == "initialize":
            session = headers["Mcp-Session-Id"] = uuid.uuid4().hex
            mock.sessions.add(session)
        if session not in mock.sessions:
            return self.reply(404 if session else 400)
        if request.verb == "GET":
            return self._hold_stream(mock, session)
        if request.verb == "DELETE":
            mock.sessions.discard(session)
            return self.reply(200)
        if not self._is_request(mock, request.message):
            return self.reply(202)

        def send(message):
            if not self.streaming:
                self.open_stream(headers)
            self.event(message)

        answer = mock.answer(request.message, send)
        if mock.replies == "json" and not self.streaming:
            return self.reply(200, answer, headers=headers)
        send(answer)
        return self.end_stream()
