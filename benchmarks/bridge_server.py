"""A mock MCP server fast enough not to be what `benchmarks.bridge` measures.

It serves HTTP+SSE at /sse, and Streamable HTTP at /mcp.
Its one argument, if any, is a PEM file with a key and its certificate, for TLS.
It prints its port, and ends when stdin closes.
"""

import asyncio
import json
import os
import re
import ssl
import sys

import uvloop

REVISION = "2025-06-18"
INFO = {"name": "bench", "version": "1"}
BLOB = ("0123456789" * 9 + "abcdefghi\n") * 50_000
BLOB_RESULT = json.dumps({"content": [{"type": "text", "text": BLOB}]}).encode()
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [{"name": name, "description": name, "inputSchema": SCHEMA} for name in ("echo", "blob")]
HEAD = b"HTTP/1.1 %b\r\nContent-Length: %d\r\n%b\r\n"
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n%b\r\n"
SESSION, JSON_TYPE = b"Mcp-Session-Id: bench\r\n", b"Content-Type: application/json\r\n"
LENGTH = re.compile(rb"(?i)\ncontent-length: *(\d+)")


def answer(message: dict) -> list[bytes]:
    """Return the mock's reply to one JSON-RPC message, in pieces so that the blob is not copied."""
    if "id" not in message or "method" not in message:
        return []
    method, params = message["method"], message.get("params") or {}
    start = b'{"jsonrpc":"2.0","id":%b,' % json.dumps(message["id"]).encode()
    result: dict = {}
    if method == "tools/call" and params["name"] == "blob":
        return [start, b'"result":', BLOB_RESULT, b"}"]
    if method == "tools/call":
        result = {"content": [{"type": "text", "text": params["arguments"]["text"]}]}
    elif method == "tools/list":
        result = {"tools": TOOLS}
    elif method == "initialize":
        result = {"protocolVersion": REVISION, "capabilities": {"tools": {}}, "serverInfo": INFO}
    elif method != "ping":
        return [start, b'"error":{"code":-32601,"message":"Method not found"}}']
    return [start, b'"result":', json.dumps(result).encode(), b"}"]


def event(name: bytes, data: list[bytes]) -> list[bytes]:
    """Frame one server-sent event as one HTTP chunk."""
    return [b"%x\r\nevent: %b\ndata: " % (len(name) + sum(map(len, data)) + 16, name), *data, b"\n\n\r\n"]


class Mock(asyncio.Protocol):
    """One keep-alive connection."""

    def __init__(self, streams: dict[bytes, asyncio.Transport]) -> None:
        self.streams, self.buffer = streams, b""
        self.endpoint = b"/messages?session_id=" + os.urandom(8).hex().encode()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.out = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self.streams.pop(self.endpoint, None)

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        while (split := self.buffer.find(b"\r\n\r\n") + 4) >= 4:
            length = LENGTH.search(self.buffer, 0, split)
            if len(self.buffer) < (end := split + (int(length[1]) if length else 0)):
                return
            request, self.buffer = self.buffer[:end], self.buffer[end:]
            verb, path, _ = request.split(b" ", 2)
            self.out.writelines(self.respond(verb, path, request[split:]))

    def respond(self, verb: bytes, path: bytes, body: bytes) -> list[bytes]:
        if (verb, path) == (b"GET", b"/sse"):
            self.streams[self.endpoint] = self.out
            return [STREAM % b"", *event(b"endpoint", [self.endpoint])]
        if path != b"/mcp" and path not in self.streams:
            return [HEAD % (b"404 Not Found", 0, b"")]
        if verb != b"POST":  # GET opens a stream that stays silent; DELETE just succeeds
            return [STREAM % b"" if verb == b"GET" else HEAD % (b"200 OK", 0, b"")]
        if (reply := answer(json.loads(body))) and path in self.streams:
            self.streams[path].writelines(event(b"message", reply))
        elif reply:
            return [HEAD % (b"200 OK", sum(map(len, reply)), SESSION + JSON_TYPE), *reply]
        return [HEAD % (b"202 Accepted", 0, b"")]


async def serve(pem: str | None = None) -> None:
    loop, done, streams, tls = asyncio.get_running_loop(), asyncio.Event(), {}, None
    if pem:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(pem)
    server = await loop.create_server(lambda: Mock(streams), "127.0.0.1", 0, ssl=tls, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    loop.add_reader(0, done.set)
    await done.wait()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
