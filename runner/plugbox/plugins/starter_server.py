"""An MCP server on stdin and stdout. It needs only Python's standard library."""

from __future__ import annotations

import json
import sys
from typing import Any

TOOLS = [
    {
        "name": "greet",
        "description": "Greet someone by name.",
        "inputSchema": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
    }
]


def call_tool(params: dict[str, Any]) -> dict[str, Any]:
    """Keep what must outlast a session's restart in the folder that the variable PLUGIN_DATA names."""
    name = (params.get("arguments") or {}).get("name")
    works = params.get("name") == "greet" and isinstance(name, str)
    text = f"Hello, {name}!" if works else "The one tool is greet, and it needs a name."
    return {"content": [{"type": "text", "text": text}], "isError": not works}


def main() -> None:
    about = {"name": sys.argv[1], "version": "0.1.0"}
    fixed = {
        "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": about},
        "tools/list": {"tools": TOOLS},
        "ping": {},
    }
    for request in map(json.loads, sys.stdin):
        if "id" not in request or "method" not in request:
            continue
        result = call_tool(request["params"]) if request["method"] == "tools/call" else fixed.get(request["method"])
        outcome = {"error": {"code": -32601, "message": "Method not found"}} if result is None else {"result": result}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}), flush=True)


if __name__ == "__main__":
    main()
