"""A server that floods for a few seconds when it is asked to, or only keeps a core busy."""

import json
import os
import sys
import time

NOTICE = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "x" * 60}}
FLOODS = {
    "spin": (1, b""),
    "messages": (1, json.dumps(NOTICE).encode() + b"\n"),
    "text": (1, b"y\n" * 64),
    "stderr": (2, b"a line of a log that nobody reads, and that goes on\n"),
}

for line in sys.stdin:
    request, result = json.loads(line), {"content": []}
    if request["method"] == "initialize":
        info = {"name": "flood", "version": "1"}
        result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}
    elif request["method"] == "tools/list":
        result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in FLOODS]}
    elif request["method"] == "tools/call":
        fd, text = FLOODS[request["params"]["name"]]
        end = time.monotonic() + request["params"]["arguments"]["seconds"]
        while time.monotonic() < end:
            os.write(fd, text * 500)
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
