"""Printing. Much of what is printed was written by a package's author, and must not steer the terminal."""

import argparse
import sys

import msgspec

_CONTROLS = dict.fromkeys([*range(9), *range(11, 32), *range(127, 160), *range(0x202A, 0x202F), *range(0x2066, 0x206A)])


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    # No default, so that a subcommand's parser does not undo a flag given before its name.
    parser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print only JSON, errors too")


def printable(text: str) -> str:
    """Text without control characters but tab and newline, and without marks that reorder it."""
    return text.translate(_CONTROLS).encode(errors="replace").decode()


def print_json(value: object) -> None:
    """One line for a program, indented for a terminal."""
    try:
        data = msgspec.json.encode(value)
    except UnicodeEncodeError:  # A file name or an argument that is not UTF-8.
        import json

        data = json.dumps(msgspec.to_builtins(value)).encode()
    sys.stdout.buffer.write((msgspec.json.format(data) if sys.stdout.isatty() else data) + b"\n")
    sys.stdout.buffer.flush()
