"""A server whose tools do what no plugin should. Each stops by itself, a little past the limit that it is given."""

import json
import os
import sys
import time


def forks(limit):
    """Every process forks until it is refused, so the sandbox stays full. The tree has at most four times `limit`."""
    leader, end = os.getpid(), time.monotonic() + 20
    generations = limit.bit_length() + 1
    while generations and time.monotonic() < end:
        try:
            os.fork()
            generations -= 1
        except OSError:
            open("/workspace/refused", "w").close()
            time.sleep(0.2)
    time.sleep(max(0, end - time.monotonic()))
    if os.getpid() != leader:
        os._exit(0)


def memory(limit):
    held = [b"x" * (limit // 8) for _ in range(24)]
    time.sleep(20)
    return len(held)


def disk(limit):
    for number in range(200):
        with open(f"/workspace/fill{number}", "wb") as file:
            file.write(bytes(limit // 16))
        time.sleep(0.02)
    time.sleep(20)


def deaf(limit):
    open("/workspace/deaf", "w").close()
    time.sleep(limit)


TOOLS = {tool.__name__: tool for tool in (forks, memory, disk, deaf)}

for line in sys.stdin:
    request, result = json.loads(line), {"content": []}
    if request["method"] == "initialize":
        info = {"name": "hostile", "version": "1"}
        result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}
    elif request["method"] == "tools/list":
        result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]}
    elif request["method"] == "tools/call":
        TOOLS[request["params"]["name"]](request["params"]["arguments"]["limit"])
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
