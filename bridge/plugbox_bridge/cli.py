"""The command `plugbox-bridge`."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")

_URL, _HEADERS, _OAUTH = "PLUGBOX_BRIDGE_URL", "PLUGBOX_BRIDGE_HEADERS", "PLUGBOX_BRIDGE_OAUTH"
_ENVIRONMENT = f"""environment:
  {_URL}      the URL, if it is not an argument
  {_HEADERS}  headers, as a JSON object: {{"Authorization": "Bearer ..."}}
  {_OAUTH}    OAuth settings, as a JSON object: {{"client_id": "...", "account": "work"}}
  SSL_CERT_FILE, SSL_CERT_DIR, HTTPS_PROXY, HTTP_PROXY, ALL_PROXY, NO_PROXY"""


def _parser(max_message_bytes: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "plugbox-bridge",
        description="Be a remote MCP server, on stdin and stdout.",
        epilog=_ENVIRONMENT,
        # Without a width, argparse imports shutil, and with it three compression libraries.
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, width=100),
    )
    add = parser.add_argument
    add("url", nargs="?", metavar="URL", help="the server's MCP or SSE endpoint")
    add("--transport", choices=("sse", "http"), default="http", help="HTTP+SSE, or Streamable HTTP (the default)")
    add("--ca-bundle", metavar="FILE", help="trust only the certificate authorities in this PEM file")
    add("--max-message-bytes", type=int, default=max_message_bytes, metavar="N", help="default: 64 MiB")
    add("--login", action="store_true", help="log in with OAuth, and end")
    add("--logout", action="store_true", help="delete and revoke the login, and end")
    add("--no-browser", action="store_true", help="open none; --login then takes the pasted callback")
    return parser


def _variable(name: str, shape: type[T], of_what: str) -> T:
    import msgspec

    text = os.environ.get(name, "").removeprefix("\ufeff").strip()
    try:
        return msgspec.json.decode(text, type=shape) if text else shape()
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ValueError(f"{name} must be a JSON object of {of_what}: {error}") from None


def main(arguments: Sequence[str] | None = None) -> int:
    gc.disable()  # Imports make many objects and no garbage, so they come after this.
    from plugbox_bridge.oauth import command
    from plugbox_bridge.oauth.options import OAuthOptions
    from plugbox_bridge.remote import MAX_MESSAGE_BYTES, Remote, has_credentials
    from plugbox_bridge.stdio import Stdio

    gc.freeze()
    gc.enable()
    parser = _parser(MAX_MESSAGE_BYTES)
    options, unknown = parser.parse_known_args(arguments)
    if unknown:  # not quoted, as argparse would: they may be another bridge's `--header` and a key
        parser.error(f"it takes one URL and the options above; headers go in {_HEADERS}")
    if not (url := options.url or os.environ.get(_URL)):
        parser.error(f"give the server's URL, as an argument or in {_URL}")
    if options.ca_bundle and not os.path.isfile(options.ca_bundle):
        parser.error(f"--ca-bundle: {options.ca_bundle} is not a file")
    try:
        headers = _variable(_HEADERS, dict[str, str], "strings")
        login = command.login_for(url, _variable(_OAUTH, OAuthOptions, "OAuth settings"), options.ca_bundle, os.environ)
        prompt = command.BrowserPrompt(login, options.transport, browser=not options.no_browser)
        auth = None if has_credentials(headers) else prompt.auth
        remote = Remote(url, options.transport, headers, options.max_message_bytes, options.ca_bundle, auth=auth)
    except ValueError as error:
        parser.error(str(error))
    if options.login or options.logout:
        return command.run(login, logout=options.logout, browser=not options.no_browser)
    if Stdio(remote).run():
        return 0
    print("plugbox-bridge: ended with messages unsent, because nothing was reading stdout", file=sys.stderr)
    return 1
