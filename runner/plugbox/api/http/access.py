"""Finds whose token a request has, and makes the checks on `Host` and `Origin` that keep a web page out."""

import hmac
import os
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from plugbox.errors import ForeignOrigin, InvalidCredential, InvalidInput, MissingCredential
from plugbox.plugins.packages.sources import is_loopback
from plugbox.settings import Settings
from plugbox.state import private_folder, replacing, using_state
from plugbox.worker.principals import OPERATOR, TOKEN_PREFIX
from plugbox.worker.tenant import Tenant
from plugbox.worker.worker import Worker

#: The link of a shared session starts with this, and is its own secret.
SHARES = "/v1/shares"
#: So is the `state` in the query of a login's callback.
CALLBACKS = "/runner/v1/oauth"
_OPEN_PATHS = frozenset({"/healthz", "/v1/uhp"})
_OPEN_LINKS = re.compile(f"{SHARES}/[^/]+|{CALLBACKS}/[^/]+/callback")


def token_file(settings: Settings) -> Path:
    return settings.home / "token"


def find_token(settings: Settings, environ: Mapping[str, str] = os.environ) -> str:
    """`PLUGBOX_TOKEN`, or else the token in the state folder, which is made if there is none."""
    if not (token := environ.get("PLUGBOX_TOKEN", "").strip()):
        path = token_file(settings)
        with using_state():
            private_folder(settings.home)
            path.touch(0o600)
            path.chmod(0o600)
            if not (token := path.read_text("utf-8-sig", "replace").strip()):
                with replacing(path) as file:
                    file.write(f"{(token := secrets.token_urlsafe(32))}\n".encode())
    if not (token.isascii() and token.isprintable()):
        raise InvalidInput("The token must be one line of ASCII, since it travels in a header.")
    return token


class Access:
    """Refuses a request that lacks the token, or that comes from a web page."""

    def __init__(self, worker: Worker, token: str) -> None:
        self._worker, self._token, settings = worker, token.encode(), worker.settings
        names = {_name(host) for host in settings.worker.allowed_hosts}
        # On a network the worker cannot know its own names, unless the operator lists them.
        self._naming = (b"origin", b"host") if names or is_loopback(settings.worker.host) else (b"origin",)

        @lru_cache(64)
        def is_own(authority: bytes) -> bool:
            return is_loopback(name := _name(authority.decode("latin-1"))) or name in names

        self._is_own = is_own

    async def check(self, path: str, headers: Mapping[bytes, bytes]) -> Tenant | None:
        """Return the caller, or None on a route that needs no token."""
        for header in self._naming:
            if header in headers and not self._is_own(headers[header]) and path != "/healthz":
                raise ForeignOrigin(
                    f"The request's {header.decode().title()} is not this worker's; "
                    "the operator can list it in the setting worker.allowed_hosts."
                )
        if path in _OPEN_PATHS or _OPEN_LINKS.fullmatch(path):
            return None
        scheme, _, credential = headers.get(b"authorization", b"").partition(b" ")
        bearer = credential.strip() if scheme.lower() == b"bearer" else b""
        internal = headers.get(b"x-harness-internal", b"")
        if not (bearer or internal):
            raise MissingCredential("Send the worker's token, as `Authorization: Bearer TOKEN`.")
        for token in bearer, internal:
            if hmac.compare_digest(token, self._token):
                return self._worker.tenant(OPERATOR)
            if token.startswith(TOKEN_PREFIX.encode()) and (principal := await self._worker.principals.by_token(token)):
                return self._worker.tenant(principal)
        raise InvalidCredential("The token is not this worker's, or has been revoked.")


def _name(authority: str) -> str:
    """The host in a `Host` or an `Origin`. Empty if it is unreadable."""
    with suppress(ValueError):
        return urlsplit(authority if "://" in authority else f"//{authority}").hostname or ""
    return ""
