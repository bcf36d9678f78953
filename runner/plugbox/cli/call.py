"""`plugbox call`: call one tool, and print its result."""

import argparse
import sys
from typing import Any

import msgspec

from plugbox.cli.opening import add_session_flags, open_session, run_async
from plugbox.cli.output import print_json
from plugbox.cli.progress import wait_for_servers
from plugbox.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("server", metavar="SERVER")
    parser.add_argument("tool", metavar="TOOL")
    parser.add_argument(
        "arguments", nargs="?", type=_arguments, default={}, metavar="JSON", help="an object; - reads it from stdin"
    )
    add_session_flags(parser)


def _arguments(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(sys.stdin.buffer.read().decode("utf-8-sig") if text == "-" else text, type=dict)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"""give a JSON object, such as '{{"text": "hi"}}' ({error})""") from None


def run(options: argparse.Namespace) -> int:
    return run_async(_call(options))


async def _call(options: argparse.Namespace) -> int:
    async with open_session(options, start=[options.server]) as session:
        await wait_for_servers(session)
        result = await session.call(options.server, options.tool, options.arguments)
        if options.json:
            print_json(result)
        elif text := _as_text(result):
            print(printable(text) if sys.stdout.isatty() else text, flush=True)
    return 1 if result.get("isError") else 0


def _as_text(result: dict[str, Any]) -> str:
    content = result.get("content")
    if not isinstance(content, list) or not content:
        rest = result.get("structuredContent")
        return "" if rest is None else msgspec.json.format(msgspec.json.encode(rest)).decode()
    return "\n".join(map(_part, content))


def _part(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "resource", "resource": {"text": str(text)}}:
            return text
        case {"type": "resource_link", "uri": str(uri)}:
            return uri
        case {"type": str(kind)}:
            return f"[{kind}: see it with --json]"
    return "[see it with --json]"
