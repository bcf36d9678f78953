"""A login at a terminal or desktop: in the browser, or by pasting the callback. It writes only to stderr."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import Future

from mcp.client.oauth import OAuthError

from plugbox_bridge.oauth.client import OAuthClient
from plugbox_bridge.oauth.login import Approval, Login, LoginError

_OPEN = "import sys, webbrowser; sys.exit(not webbrowser.open(sys.argv[1]))"


async def log_in(login: Login, *, browser: bool, unattended: bool = False) -> tuple[str, ...]:
    """Return the granted scopes. `unattended` means that nobody reads stderr, so only a browser will do."""
    client = OAuthClient(login)
    if login.options.client_credentials:
        return await client.as_client()
    if not browser:
        approval = await client.start()
        _show(approval, "Open this URL in a browser, on any machine:")
        _say("The browser then goes to a page that does not load. Paste that page's address here:")
        if not (callback := (await _read_line()).strip()):
            raise LoginError("No address was pasted.")
        return await client.finish(callback, approval.issuer)

    async def show(approval: Approval, start_url: str) -> None:
        _show(approval, "If no browser opens, open this URL:")
        if await _open_browser(start_url):
            return
        if unattended:
            raise OAuthError("No browser could be opened")
        _say("No browser could be opened. If yours is on another machine, start again with --no-browser.")

    return await client.in_browser(show)


def logout_text(origin: str, revoked: bool | None) -> str:
    if revoked is None:
        return f"There is no login to {origin}."
    return f"Logged out of {origin}." + (
        "" if revoked else " The tokens are deleted, but the server did not revoke them."
    )


def _show(approval: Approval, instruction: str) -> None:
    _say(f"Server:    {approval.origin}")
    _say(f"Log in at: {approval.issuer}")
    _say(f"Scopes:    {' '.join(approval.scopes) or 'those that the server grants by default'}")
    _say(instruction)
    _say(approval.url)


def _say(text: str) -> None:
    """A server chose some of these words, so none may steer the terminal."""
    print("".join(it if it.isprintable() else "?" for it in text), file=sys.stderr, flush=True)


async def _read_line() -> str:
    """On a daemon thread, since the loop's own threads would keep the process from ending at Ctrl-C."""
    line: Future[str] = Future()
    line.set_running_or_notify_cancel()

    def read() -> None:
        with open(0, encoding="utf-8-sig", errors="replace", closefd=False) as stdin:
            line.set_result(stdin.readline())

    threading.Thread(target=read, daemon=True).start()
    return await asyncio.wrap_future(line)


async def _open_browser(url: str) -> bool:
    """In a process of its own, since a browser inherits stdin and stdout, which may be a client's MCP messages."""
    environment = {name: value for name, value in os.environ.items() if name != "TERM"}  # no text-mode browser
    null = subprocess.DEVNULL
    opener = subprocess.Popen(
        [sys.executable, "-I", "-c", _OPEN, url],
        stdin=null,
        stdout=null,
        stderr=null,
        env=environment,
        start_new_session=True,
    )
    while opener.poll() is None:  # Some browsers end only when their window closes, and that is not for us to do.
        await asyncio.sleep(0.05)
    return opener.returncode == 0
