"""The `--json` flag, and printing for it."""

import argparse
import sys

import msgspec

from plugbox.text import as_json


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    # No default, so that a subcommand's parser does not undo a flag given before its name.
    parser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print only JSON, errors too")


def print_json(value: object) -> None:
    """One line for a program, indented for a terminal."""
    data = as_json(value)
    sys.stdout.buffer.writelines((msgspec.json.format(data) if sys.stdout.isatty() else data, b"\n"))
    sys.stdout.buffer.flush()
