"""A remote server, as a link. The worker dials it, so its credentials never enter the sandbox."""

import shlex
from functools import partial
from typing import Any, NoReturn

from plugbox.errors import LoginRequired, ServerFailed
from plugbox.gate.gate import Gate
from plugbox.gate.oauth.stored import LOCAL, login_of
from plugbox.servers.plans import Dial
from plugbox_bridge import jsonrpc, urls
from plugbox_bridge.bridge import Bridge
from plugbox_bridge.oauth.auth import LoginAuth
from plugbox_bridge.oauth.login import LoginNeeded
from plugbox_bridge.remote import Rejection, Remote, has_credentials

_MAX_ERROR_BYTES = 8192


class RemoteLink:
    """A `Link` over the bridge. It sends the token of a stored login, and raises `LoginRequired` for lack of one."""

    backlog = 0  # The bridge drops a request that is cancelled.

    def __init__(self, dial: Dial, gate: Gate, limit: int) -> None:
        self._dial, self._gate, server = dial, gate, dial.server
        self._has_called = self._had_token = False
        self._required: LoginRequired | None = None
        try:
            self._origin = urls.parse(server.url)[0]
            self._logins = [login_of(owner, server, dial.plugin, gate) for owner in dial.owners]
            auth = None if has_credentials(dial.headers) else LoginAuth(self._logins, self._on_needed, self._on_token)
            route = partial(gate.route, tls=self._origin.scheme == "https", plugin=dial.plugin)
            remote = Remote(server.url, server.transport, dial.headers, limit, gate.ca_bundle, route, auth)
        except ValueError as error:
            raise ServerFailed(str(error)) from None
        self._bridge = Bridge(remote)
        self.drain, self.aclose = self._bridge.drain, self._bridge.aclose

    def send(self, message: bytes) -> None:
        self._has_called = self._has_called or b'"tools/call"' in message
        self._bridge.send(message)

    async def receive(self) -> bytes | None:
        line = await self._bridge.receive()
        if line and len(line) < _MAX_ERROR_BYTES and b'"plugbox-bridge"' in line:
            return self._with_advice(line)
        return line

    async def explain(self) -> str:
        return "its connection was closed"

    def _on_token(self, token: str) -> None:
        self._required, self._had_token = None, True
        self._gate.add_secret(token)

    async def _on_needed(self, needed: LoginNeeded, rejection: Rejection | None) -> NoReturn:
        """One request fails. So does the link, unless the server has other requests that work as things are."""
        text = f"{self._origin} {needed}. {self._how_to_log_in()}"
        if rejection and not rejection.token and "resource_metadata" not in rejection.challenge:
            text += f". If it takes a key instead: {self._how_to_grant()}"
        error = LoginRequired(f"{text}.", needed.login_changed, server=self._dial.server.name)
        is_anonymous = bool(rejection and not rejection.token)
        if not self._has_called or not (needed.for_scopes or (is_anonymous and not self._had_token)):
            self._required = error
        raise error

    def _how_to_log_in(self) -> str:
        name = self._dial.server.name
        if LOCAL not in self._dial.owners:
            return f"Start a login to `{name}` for this session"
        account = self._gate.settings.oauth.account
        command = shlex.join(["plugbox", "login", name, *(["--account", account] if account else [])])
        return f"Run `{command}`, with the same -p or --config if you gave one"

    def _how_to_grant(self) -> str:
        return f"grant it with `--grant-header {self._origin} Authorization VAR`"

    def _with_advice(self, line: bytes) -> bytes:
        """Add to an error of the bridge what a user of Plugbox can do about it."""
        match message := jsonrpc.read(line, dict[str, Any]):
            case {"error": {"message": str(text), "data": {"source": "plugbox-bridge"} as data} as error}:
                if data.get("auth"):
                    if self._required:
                        raise self._required
                elif data.get("status") == 401 and has_credentials(self._dial.headers):
                    text = f"{text.rstrip('.')}. An Authorization header was sent; check that it has `Bearer `"
                    text += f". To send another, {self._how_to_grant()}"
                elif data.get("status") == 401:
                    text = f"{text.rstrip('.')}. {self._how_to_log_in()}"
                elif data.get("status") in (404, 405):
                    other = "Streamable HTTP" if self._dial.server.transport == "sse" else "SSE"
                    text = f"{text.rstrip('.')}. Check its URL, and whether its transport is {other}"
                error["message"] = self._gate.redact(text)
                return jsonrpc.encode(message)
        return line
