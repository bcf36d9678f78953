"""A remote server, as a link. The worker dials it, so its credentials never enter the sandbox."""

from functools import partial
from typing import Any

from plugbox.errors import ServerFailed
from plugbox.gate.gate import Gate
from plugbox.relay import wire
from plugbox.servers.plans import Dial
from plugbox_bridge.bridge import Bridge
from plugbox_bridge.remote import Remote

_MAX_ERROR_BYTES = 8192


class RemoteLink:
    backlog = 0  # The bridge drops a request that is cancelled.

    def __init__(self, dial: Dial, gate: Gate, limit: int) -> None:
        url = dial.server.url
        route = partial(gate.route, tls=url.lower().startswith("https:"))
        try:
            remote = Remote(url, dial.server.transport, dial.headers, limit, gate.ca_bundle, route)
        except ValueError as error:
            raise ServerFailed(str(error)) from None
        self._origin = remote.origin
        self._has_token = "authorization" in map(str.lower, dial.headers)
        self._other_type = "Streamable HTTP" if dial.server.transport == "sse" else "SSE"
        self._redact = gate.redact
        self._bridge = Bridge(remote)
        self.send, self.drain, self.aclose = self._bridge.send, self._bridge.drain, self._bridge.aclose

    async def receive(self) -> bytes | None:
        line = await self._bridge.receive()
        if line and len(line) < _MAX_ERROR_BYTES and b'"plugbox-bridge"' in line:
            return self._with_advice(line)
        return line

    async def explain(self) -> str:
        return "its connection was closed"

    def _with_advice(self, line: bytes) -> bytes:
        """There is no OAuth, so a 401 names the grant to use."""
        match message := wire.read(line, dict[str, Any]):
            case {"error": {"message": str(text), "data": {"source": "plugbox-bridge"} as data} as error}:
                if data.get("status") == 401:
                    if self._has_token:
                        text = f"{text.rstrip('.')}. An Authorization header was sent; check that it has `Bearer `"
                    text = f"{text.rstrip('.')}. Grant a token with `--grant-header {self._origin} Authorization VAR`"
                elif data.get("status") in (404, 405):
                    text = f"{text.rstrip('.')}. Check its URL, and whether its transport is {self._other_type}"
                error["message"] = self._redact(text)
                return wire.encode(message)
        return line
