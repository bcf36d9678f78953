"""An MCP server whose tools report progress, ask their client, announce changes and never answer."""

import json
import os
import sys

TOOLS = [
    {"name": name, "inputSchema": {"type": "object"}} for name in ("echo", "steps", "ask", "hang", "state", "grow")
]
REGION = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
TOOLS.append({"name": "routed", "inputSchema": REGION})
state = {"pid": os.getpid(), "hanging": 0, "cancelled": 0, "resources/subscribe": None, "logging/setLevel": None}
asking = {}


def say(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(request, params):
    name, text = params["name"], params.get("arguments", {}).get("text", "done")
    if name == "ask":
        asking[f"q{request}"] = request
        question = {"messages": [{"role": "user", "content": {"type": "text", "text": text}}], "maxTokens": 9}
        return say(id=f"q{request}", method="sampling/createMessage", params=question)
    if name == "hang":
        state["hanging"] += 1
        return None
    if name == "steps":
        for step in 1, 2:
            say(
                method="notifications/progress",
                params={"progressToken": params["_meta"]["progressToken"], "progress": step},
            )
    if name == "flood":
        for _ in range(10_000):
            say(method="notifications/message", params={"level": "info", "data": "x" * 10_000})
    if name == "grow":
        say(method="notifications/tools/list_changed")
    return say(
        id=request, result={"content": [{"type": "text", "text": json.dumps(state) if name == "state" else text}]}
    )


for line in sys.stdin:
    message = json.loads(line)
    method, request = message.get("method"), message.get("id")
    if method == "initialize":
        info, offers = {"name": "talk", "version": "1"}, {"tools": {"listChanged": True}}
        offers |= {"resources": {"subscribe": True}, "logging": {}}
        say(id=request, result={"protocolVersion": "2025-11-25", "capabilities": offers, "serverInfo": info})
    elif method == "tools/list":
        say(id=request, result={"tools": TOOLS})
    elif method == "tools/call":
        call(request, message["params"])
    elif method == "notifications/cancelled":
        state["cancelled"] += 1
    elif method in ("resources/subscribe", "logging/setLevel"):
        state[method] = message["params"]
        say(id=request, result={})
    elif method is None:
        content = message["result"]["content"] if "result" in message else {"type": "text", "text": "refused"}
        say(id=asking.pop(request), result={"content": [content]})
    elif request is not None:
        say(id=request, error={"code": -32601, "message": "Method not found"})
