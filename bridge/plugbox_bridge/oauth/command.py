"""The logins of the command `plugbox-bridge`."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack

from plugbox_bridge.oauth.auth import LoginAuth
from plugbox_bridge.oauth.login import Login, LoginError, LoginNeeded
from plugbox_bridge.oauth.options import OAuthOptions
from plugbox_bridge.oauth.store import TokenStore
from plugbox_bridge.remote import Rejection

#: A server that keeps asking must not keep opening browser tabs.
_MAX_PROMPTS = 3
_SETTING = "PLUGBOX_SECRET_STORE"


def login_for(url: str, options: OAuthOptions, ca_bundle: str | None, environ: Mapping[str, str]) -> Login:
    """The command's login, in Plugbox's state folder. Its owner is the bridge, so no sandboxed session uses it."""
    data = environ.get("XDG_DATA_HOME") or "~/.local/share"
    home = os.path.expanduser(environ.get("PLUGBOX_HOME") or f"{data}/plugbox")

    def use_keyring() -> bool:
        import tomllib

        if _SETTING in environ:
            return environ[_SETTING] == "keyring"
        try:
            with open(f"{home}/settings.toml", encoding="utf-8-sig") as file:
                return tomllib.loads(file.read()).get("secret_store") == "keyring"
        except FileNotFoundError:
            return False

    return Login(TokenStore(f"{home}/logins", use_keyring), "bridge", url, options, ca_bundle=ca_bundle)


class BrowserPrompt:
    """Opens the browser when a request meets a server that needs a login, and holds the request meanwhile."""

    def __init__(self, login: Login, transport: str, *, browser: bool) -> None:
        self.auth = LoginAuth([login], self._on_needed)
        self._login, self._transport = login, transport
        self._prompts_left = _MAX_PROMPTS if browser else 0

    async def _on_needed(self, needed: LoginNeeded, rejection: Rejection | None) -> None:
        import asyncio

        login = self._login
        status = f" answered HTTP {rejection.status}, and" if rejection else ""
        error = f"{login.origin}{status} {needed}. Run `plugbox-bridge --login` with the same URL"
        if rejection and not rejection.token and "bearer" not in rejection.challenge.lower():
            raise LoginError(f"{error}, or if it takes a key, set PLUGBOX_BRIDGE_HEADERS.")
        if rejection and rejection.verb == "GET" and self._transport == "http":  # No call is waiting.
            raise LoginError(f"{error}.")
        with ExitStack() as stack:
            while True:  # One tab serves all the requests and processes that wait for this login.
                try:
                    stack.enter_context(login.store.locked(f"{login.folder.replace('/', '-')}.lock", wait=False))
                    break
                except BlockingIOError:
                    await asyncio.sleep(0.2)
            token = await asyncio.to_thread(login.stored_token) if needed.login_changed() else None
            if token and time.time() < token.due and not (rejection and rejection.token == token.value):
                return
            if not self._prompts_left:
                raise LoginError(f"{error}.")
            self._prompts_left -= 1
            try:
                from plugbox_bridge.oauth.terminal import log_in

                await log_in(login, browser=True, unattended=True)
            except LoginError as failure:
                self._prompts_left = 0
                raise LoginError(f"{error}. A login from here has failed: {failure}") from None


def run(login: Login, *, logout: bool, browser: bool) -> int:
    """`--login` and `--logout`."""
    import asyncio

    from plugbox_bridge.oauth.client import OAuthClient
    from plugbox_bridge.oauth.terminal import log_in, logout_text

    try:
        if not logout:
            asyncio.run(log_in(login, browser=browser))
            print(f"Logged in to {login.origin}.")
        else:
            print(logout_text(str(login.origin), asyncio.run(OAuthClient(login).logout())))
    except LoginError as error:
        print(f"plugbox-bridge: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
