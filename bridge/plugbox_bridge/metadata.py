"""The headers that revision 2026-07-28 derives from a request (Streamable HTTP, "Request Metadata")."""

from binascii import b2a_base64
from collections.abc import Iterator
from typing import Any

from plugbox_bridge.jsonrpc import as_object
from plugbox_bridge.remote import HEADER_NAME, header_line

REVISION_KEY = "io.modelcontextprotocol/protocolVersion"
HEADER_MISMATCH = -32020

#: For each name given by `x-mcp-header`, the path to its argument.
Marks = dict[str, tuple[str, ...]]

_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_NAMED_BY |= dict.fromkeys(("tasks/get", "tasks/update", "tasks/cancel"), "taskId")
_MARK = "x-mcp-header"
#: JSON Schema keywords that hold instances, in which a mark is only data, and those that map names to schemas.
_INSTANCES = ("const", "default", "enum", "examples")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def revision_of(params: dict[str, Any]) -> str | None:
    revision = as_object(params.get("_meta")).get(REVISION_KEY)
    return revision if isinstance(revision, str) else None


def header_value(text: str) -> str:
    disguised = text.startswith("=?base64?") and text.endswith("?=")
    if text.isascii() and text.isprintable() and text == text.strip() and not disguised:
        return text
    return f"=?base64?{b2a_base64(text.encode(), newline=False).decode()}?="


def headers_for(revision: str, method: str, params: dict[str, Any], tools: dict[str, Marks]) -> list[bytes]:
    headers = {"MCP-Protocol-Version": revision, "Mcp-Method": method}
    if method in _NAMED_BY and isinstance(name := params.get(_NAMED_BY[method]), str):
        headers["Mcp-Name"] = name
        for header, path in tools.get(name, {}).items() if method == "tools/call" else ():
            value = params.get("arguments")
            for step in path:
                value = as_object(value).get(step)
            if isinstance(value, float) and value.is_integer():
                value = int(value)
            if isinstance(value, str | int | float):
                headers[f"Mcp-Param-{header}"] = str(value).lower() if isinstance(value, bool) else str(value)
    return [header_line(name, header_value(value)) for name, value in headers.items()]


def marks_of(schema: object) -> Marks:
    """The marks in a tool's input schema. Raises ValueError if one of them makes the tool invalid."""
    marks: Marks = {}
    seen = set()
    for node, path in _subschemas(schema):
        if _MARK not in node:
            continue
        name = node[_MARK]
        if not path:
            raise ValueError(f"an {_MARK} is not on a property that is reached through `properties` alone")
        if not isinstance(name, str) or not HEADER_NAME.fullmatch(name):
            raise ValueError(f"an {_MARK} is not a valid header name")
        if node.get("type") not in ("string", "integer", "boolean"):
            raise ValueError(f"an {_MARK} is on a property that is not a string, an integer or a boolean")
        if name.lower() in seen:
            raise ValueError(f"an {_MARK} is used twice")
        seen.add(name.lower())
        marks[name] = path
    return marks


def _subschemas(schema: object) -> Iterator[tuple[dict[str, Any], tuple[str, ...] | None]]:
    """Each schema within a schema, with its path if only `properties` lead to it."""
    stack: list[tuple[object, tuple[str, ...] | None]] = [(schema, ())]
    while stack:
        node, path = stack.pop()
        if isinstance(node, list):
            stack += [(each, None) for each in node]
        elif isinstance(node, dict):
            yield node, path
            for keyword, value in node.items():
                if keyword in _SCHEMA_MAPS:
                    for name, each in as_object(value).items():
                        stack.append((each, (*path, name) if keyword == "properties" and path is not None else None))
                elif keyword not in _INSTANCES:
                    stack.append((value, None))
