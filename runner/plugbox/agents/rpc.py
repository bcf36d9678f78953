"""JSON-RPC with a client, one request at a time."""

from collections.abc import AsyncIterator
from typing import Any

from plugbox.agents.adapter import ClientStreams


def request(client: ClientStreams, method: str, params: dict[str, Any]) -> None:
    """Send a request, with the method's name as its id."""
    client.send({"jsonrpc": "2.0", "id": method, "method": method, "params": params})


async def messages(client: ClientStreams) -> AsyncIterator[dict[str, Any]]:
    """The client's responses and notifications. Its own requests are answered here."""
    async for line in client:
        if "id" in line and "method" in line:
            client.send({"jsonrpc": "2.0", "id": line["id"], **_reply(line)})
        else:
            yield line


def _reply(request: dict[str, Any]) -> dict[str, Any]:
    """The sandbox is the limit. Gemini CLI asks about some commands even when it is told to approve all."""
    match request:
        case {"method": "session/request_permission", "params": {"options": list(options)}}:
            for option in options:
                match option:
                    case {"kind": "allow_once", "optionId": chosen}:
                        return {"result": {"outcome": {"outcome": "selected", "optionId": chosen}}}
    return {"error": {"code": -32601, "message": "Nobody is there to answer."}}


async def ask(client: ClientStreams, method: str, params: dict[str, Any]) -> dict[str, Any]:
    """The response, or nothing if the client ends first. What comes before it is dropped."""
    request(client, method, params)
    async for line in messages(client):
        if line.get("id") == method:
            return line
    return {}


def error_text(error: object) -> str:
    """The text of an error. Some clients have a stock message, and the cause in `data`."""
    match error:
        case {"data": {"details": str(text)}} | {"message": str(text)}:
            return text
    return str(error)
