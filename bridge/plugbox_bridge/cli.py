"""The command `plugbox-bridge`."""

import argparse
import os
import sys
from collections.abc import Sequence

import msgspec

from plugbox_bridge.remote import MAX_MESSAGE_BYTES, Remote

_URL, _HEADERS = "PLUGBOX_BRIDGE_URL", "PLUGBOX_BRIDGE_HEADERS"
_ENVIRONMENT = f"""environment:
  {_URL}      the URL, if it is not an argument
  {_HEADERS}  headers, as a JSON object: {{"Authorization": "Bearer ..."}}
  SSL_CERT_FILE, SSL_CERT_DIR, HTTPS_PROXY, HTTP_PROXY, ALL_PROXY, NO_PROXY"""


def _parser() -> argparse.ArgumentParser:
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
    add("--max-message-bytes", type=int, default=MAX_MESSAGE_BYTES, metavar="N", help="default: 64 MiB")
    return parser


def _headers(text: str) -> dict[str, str]:
    try:
        return msgspec.json.decode(text.removeprefix("\ufeff").strip() or "{}", type=dict[str, str])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ValueError(f"{_HEADERS} must be a JSON object of strings: {error}") from None


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, unknown = parser.parse_known_args(arguments)
    if unknown:  # not quoted, as argparse would: they may be another bridge's `--header` and a key
        parser.error(f"it takes one URL and the options above; headers go in {_HEADERS}")
    if not (url := options.url or os.environ.get(_URL)):
        parser.error(f"give the server's URL, as an argument or in {_URL}")
    if options.ca_bundle and not os.path.isfile(options.ca_bundle):
        parser.error(f"--ca-bundle: {options.ca_bundle} is not a file")
    try:
        headers = _headers(os.environ.get(_HEADERS, ""))
        remote = Remote(url, options.transport, headers, options.max_message_bytes, options.ca_bundle)
    except ValueError as error:
        parser.error(str(error))

    from plugbox_bridge.stdio import Stdio

    if Stdio(remote).run():
        return 0
    print("plugbox-bridge: ended with messages unsent, because nothing was reading stdout", file=sys.stderr)
    return 1
