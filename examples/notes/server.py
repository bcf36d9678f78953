"""An MCP server on stdio, with no dependencies, that keeps notes in the file named by its argument."""

import json
import sys

NOTES = sys.argv[1]
TOOLS = [
    {
        "name": "add",
        "description": "Save a note.",
        "inputSchema": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
    },
    {"name": "list", "description": "Read every note, oldest first.", "inputSchema": {"type": "object"}},
]


def read() -> list[str]:
    with open(NOTES, "a+", encoding="utf-8") as file:
        file.seek(0)
        return [json.loads(line) for line in file]


def call(name: str, arguments: dict[str, object]) -> tuple[str, bool]:
    """The tool's text, and whether it failed."""
    if name == "list":
        return "\n".join(read()) or "No notes yet.", False
    if name != "add":
        return f"There is no tool {name}.", True
    if not isinstance(arguments.get("text"), str):
        return "`text` must be a string.", True
    with open(NOTES, "a", encoding="utf-8") as file:
        file.write(json.dumps(arguments["text"]) + "\n")
    return f"Saved note {len(read())}.", False


def answer(method: str, params: dict) -> dict[str, object]:
    if method == "initialize":
        info = {"name": "notes", "version": "1.0.0"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
    if method == "tools/list":
        return {"result": {"tools": TOOLS}}
    if method == "tools/call":
        text, failed = call(params.get("name", ""), params.get("arguments") or {})
        return {"result": {"content": [{"type": "text", "text": text}], "isError": failed}}
    if method == "ping":
        return {"result": {}}
    return {"error": {"code": -32601, "message": "Method not found"}}


for line in sys.stdin:
    message = json.loads(line)
    if "id" in message and "method" in message:
        reply = answer(message["method"], message.get("params") or {})
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
