"""An authorization server and an MCP server that it protects, on two loopback ports."""

import base64
import hashlib
import http.client
import secrets
import threading
import time
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlencode, urlsplit

from tests.support.remote_mcp import RemoteServer


class Provider:
    """Approves each request at once. Refresh tokens rotate, and one that is used twice revokes its whole login.

    The tool `whoami` answers with the login's number, `mirror` with the Authorization header, and `admin` needs the
    scope of that name. Attributes may be changed at any time.
    """

    def __init__(self):
        self.auth, self.mcp = RemoteServer(intercept=self._authorize), RemoteServer(intercept=self._guard)
        self.issuer = f"http://127.0.0.1:{self.auth.port}"
        self.lifetime, self.refresh_delay, self.down, self.secret = 3600, 0, False, None
        #: Whether a refresh token that is used twice revokes its login. If not, it serves again.
        self.detects_reuse = True
        self.open_methods, self.metadata, self.callback = (), {}, {}
        self.asked, self.exchanges, self.refreshes, self.revoked, self.issued = [], [], [], [], []
        self.access, self._refresh, self._spent, self._codes = {}, {}, {}, {}
        self._lock = threading.Lock()

    @property
    def hosts(self):
        return tuple(f"127.0.0.1:{it.port}" for it in (self.mcp, self.auth))

    def end_logins(self):
        self.access.clear()
        self._refresh.clear()

    def _guard(self, request, exchange):
        origin = f"http://127.0.0.1:{self.mcp.port}"
        if request.path == "/prm":
            document = {"resource": origin, "authorization_servers": [self.issuer], "scopes_supported": ["read"]}
            return exchange.reply(200, document)
        header = request.headers.get("Authorization", "")
        login = self.access.get(header.removeprefix("Bearer "))
        challenge = f'Bearer resource_metadata="{origin}/prm"'
        if not login:
            is_open = not header and (request.method or request.verb) in self.open_methods
            return not is_open and exchange.reply(401, headers={"WWW-Authenticate": challenge})
        if request.method == "tools/list" and request.path == "/mcp":
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("whoami", "mirror", "admin")]
            return exchange.reply(200, {"jsonrpc": "2.0", "id": request.message["id"], "result": {"tools": tools}})
        tool = request.method == "tools/call" and request.message["params"]["name"]
        if tool == "admin" and "admin" not in login["scope"].split():
            challenge += ', error="insufficient_scope", scope="admin"'
            return exchange.reply(403, headers={"WWW-Authenticate": challenge})
        if said := {"whoami": str(login["number"]), "mirror": f"You sent {header}"}.get(tool):
            result = {"content": [{"type": "text", "text": said}]}
            return exchange.reply(200, {"jsonrpc": "2.0", "id": request.message["id"], "result": result})
        return False

    def _authorize(self, request, exchange):
        url = urlsplit(request.path)
        query, form = dict(parse_qsl(url.query)), dict(parse_qsl(request.body.decode()))
        if self.down:
            return exchange.reply(503)
        match url.path:
            case "/.well-known/oauth-authorization-server":
                names = {"authorization": "authorize", "token": "token", "registration": "new", "revocation": "revoke"}
                document = {f"{name}_endpoint": f"{self.issuer}/{path}" for name, path in names.items()}
                document |= {"issuer": self.issuer, "code_challenge_methods_supported": ["S256"]}
                document |= {"authorization_response_iss_parameter_supported": True}
                document |= {"token_endpoint_auth_methods_supported": ["none", "client_secret_post"]}
                return exchange.reply(200, document | self.metadata)
            case "/new":
                return exchange.reply(201, {"client_id": secrets.token_hex(4), "token_endpoint_auth_method": "none"})
            case "/authorize":
                self.asked.append(query)
                self._codes[code := secrets.token_hex(8)] = query
                back = urlencode({"code": code, "state": query["state"], "iss": self.issuer} | self.callback)
                return exchange.reply(302, headers={"Location": f"{query['redirect_uri']}?{back}"})
            case "/token":
                time.sleep(self.refresh_delay)
                with self._lock:
                    login = form.get("client_secret") == self.secret and self._redeem(form)
                    return exchange.reply(*((200, self._issue(login)) if login else (400, {"error": "invalid_grant"})))
            case "/revoke":
                self.revoked.append(form["token"])
                self._revoke(self._refresh.get(form["token"]))
                return exchange.reply(200)
        return exchange.reply(404)

    def _redeem(self, form):
        if form["grant_type"] == "refresh_token":
            self.refreshes.append(token := form["refresh_token"])
            if self._spent.get(token) and not self.detects_reuse:
                return self._spent[token]
            self._revoke(self._spent.get(token))
            self._spent[token] = self._refresh.pop(token, None)
            return self._spent[token]
        self.exchanges.append(form)
        asked = form
        if form["grant_type"] == "authorization_code":
            asked = self._codes.pop(form["code"], {})
            proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).rstrip(b"=")
            if (asked.get("code_challenge"), asked.get("redirect_uri")) != (proof.decode(), form["redirect_uri"]):
                return None
        return {"number": len(self.exchanges), "scope": asked.get("scope", "")}

    def _issue(self, login):
        access, refresh = f"at-{secrets.token_hex(16)}", f"rt-{secrets.token_hex(16)}"
        self.issued += [access, refresh]
        self.access[access] = self._refresh[refresh] = login
        tokens = {"access_token": access, "refresh_token": refresh, "token_type": "Bearer"}
        return tokens | {"expires_in": self.lifetime, "scope": login["scope"]}

    def _revoke(self, login):
        for table in self.access, self._refresh:
            for token in [token for token, owner in table.items() if owner is login]:
                del table[token]


@contextmanager
def running_provider():
    provider = Provider()
    with provider.auth, provider.mcp:
        yield provider


def approve(url):
    """Play the user's browser, up to the callback, and return that."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=30)
    try:
        connection.request("GET", f"{parts.path}?{parts.query}")
        return connection.getresponse().headers["Location"]
    finally:
        connection.close()
