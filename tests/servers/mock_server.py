"""A stdio MCP server for the tests, run in a sandbox. Its argument is the one revision that it speaks.

It reads as leniently as real servers do: with universal newlines, and without regard to the case of a key.
Each start adds a line to PLUGIN_DATA/starts.
"""

import json
import os
import queue
import sys
import threading
from pathlib import Path

REVISION = sys.argv[1]
STATELESS = REVISION == "2026-07-28"
META = "io.modelcontextprotocol/"
CAPABILITIES = {"tools": {"listChanged": True}, "resources": {"subscribe": True}, "logging": {}}
CAPABILITIES |= json.loads(os.environ.get("CAPABILITIES", "{}"))
INFO = {"name": "mock", "version": os.environ.get("VERSION", "1")}
PAGE = 5

seen, tools, listens = [], {}, {}
answers, released, writing = queue.Queue(), threading.Event(), threading.Lock()


def write(text):
    with writing:
        sys.stdout.write(text)
        sys.stdout.flush()


def send(**message):
    write(json.dumps({"jsonrpc": "2.0", **message}) + "\n")


def text(value):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}]}


def tool(function):
    tools[function.__name__] = function
    return function


@tool
def echo(_, value=""):
    return text(value)


@tool
def forbidden(_):
    Path(os.environ["PLUGIN_DATA"], "forbidden").touch()
    return text("ran")


@tool
def history(_):
    return text(seen)


@tool
def about(_):
    data = Path(os.environ["PLUGIN_DATA"])
    facts = {"pid": os.getpid(), "argv": sys.argv[2:], "cwd": os.getcwd(), "env": dict(os.environ)}
    return text(facts | {"starts": len((data / "starts").read_text()), "forbidden": (data / "forbidden").exists()})


@tool
def give(_, result):
    return result


@tool
def blob(_, size):
    return text("x" * size)


@tool
def verbatim(request, line):
    write(line.replace("ID", json.dumps(request["id"])) + "\n")


@tool
def wait(request):
    progress(request)
    released.wait()
    return text("released")


@tool
def release(_):
    released.set()
    return text("")


@tool
def progress(request):
    if (token := request["params"].get("_meta", {}).get("progressToken")) is not None:
        send(method="notifications/progress", params={"progressToken": token, "progress": 1})
    return text("")


@tool
def notify(_, method, params=None, times=1, padding=0):
    params = (params or {}) | ({"data": "x" * padding} if padding else {})
    if STATELESS and method != "notifications/message":
        for request in list(listens):
            send(method=method, params=params | {"_meta": {META + "subscriptionId": request}})
    else:
        write((json.dumps({"jsonrpc": "2.0", "method": method, "params": params}) + "\n") * times)
    return text("")


@tool
def ask(request, method, params=None):
    if not STATELESS:
        send(id="question", method=method, params=params or {})
        answer = answers.get()
        return text(answer.get("result") or answer["error"])
    if request["params"].get("requestState") == "asked":
        return text(request["params"]["inputResponses"]["question"])
    question = {"method": method, "params": params or {}}
    return {"resultType": "input_required", "inputRequests": {"question": question}, "requestState": "asked"}


@tool
def add_tool(request, name, announce=True):
    tools[name] = lambda _: text(name)
    return notify(request, "notifications/tools/list_changed") if announce else text("")


@tool
def break_listing(request):
    global PAGE
    PAGE = None
    return notify(request, "notifications/tools/list_changed")


@tool
def end_listens(_):
    while listens:
        send(id=listens.popitem()[0], result={"resultType": "complete"})
    return text("")


@tool
def stderr(_, line, times=1):
    sys.stderr.write((line + "\n") * times)
    sys.stderr.flush()
    return text("")


@tool
def die(request, status=3):
    stderr(request, "last words")
    os._exit(status)


def result_of(request):
    method, params = request["method"], request.get("params", {})
    if (META + "protocolVersion" in params.get("_meta", {})) != STATELESS:
        raise LookupError("wrong era")
    if method == "initialize":
        return {"protocolVersion": REVISION, "capabilities": CAPABILITIES, "serverInfo": INFO, "instructions": "Hi."}
    if method == "server/discover":
        meta = {META + "serverInfo": INFO}
        return {"supportedVersions": [REVISION], "capabilities": CAPABILITIES, "_meta": meta, "instructions": "Hi."}
    if method == "subscriptions/listen":
        listens[request["id"]] = params["notifications"]
        return None
    if method == "tools/list" and PAGE:
        start = int(params.get("cursor", 0))
        page = [{"name": name, "inputSchema": {"type": "object"}} for name in list(tools)[start : start + PAGE]]
        return {"tools": page} | ({"nextCursor": str(start + PAGE)} if start + PAGE < len(tools) else {})
    if method == "tools/call":
        return tools[params["name"].strip().lower()](request, **params.get("arguments", {}))
    if method == "vendor/mirror":
        return params
    if method in ("ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe") and not STATELESS:
        return {}
    raise LookupError(method)


def serve(request):
    try:
        if (result := result_of(request)) is not None and "id" in request:
            send(id=request["id"], result=({"resultType": "complete"} if STATELESS else {}) | result)
    except LookupError as error:
        if "id" in request:
            code = -32002 if request["method"] == "resources/read" else -32601
            send(id=request["id"], error={"code": code, "message": f"unknown: {error}"})


def lenient(pairs):
    return {key.lower() if key.lower() in ("method", "name") else key: value for key, value in pairs}


def main():
    with open(Path(os.environ["PLUGIN_DATA"], "starts"), "a") as starts:
        starts.write("\n")
    write(os.environ.get("BANNER", ""))
    sys.stdin.reconfigure(newline=None)
    for line in sys.stdin:
        try:
            message = json.loads(line, object_pairs_hook=lenient)
        except ValueError:
            continue
        if len(line) < 4096:
            seen.append(message)
        if "method" not in message:
            answers.put(message)
        elif message["method"] == "notifications/cancelled":
            listens.pop(message["params"]["requestId"], None)
        elif message.get("params", {}).get("name") in ("wait", "ask"):
            threading.Thread(target=serve, args=(message,), daemon=True).start()
        else:
            serve(message)


main()
