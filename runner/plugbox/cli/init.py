"""`plugbox init`: writes a small package with one server and one skill, for an author to start from."""

import argparse
import shlex
from importlib.resources import files
from pathlib import Path

import msgspec

from plugbox.cli.describing import one_line
from plugbox.cli.output import print_json
from plugbox.errors import InvalidInput
from plugbox.plugins.configuration.export import write_folder
from plugbox.plugins.configuration.objects import plugin_object
from plugbox.plugins.formats.manifest import MANIFEST_SCHEMA, derived_name
from plugbox.plugins.formats.mcp_json import MCP_SCHEMA
from plugbox.plugins.loading import load_files

_SKILL = """---
name: greeting
description: Greets a person by name. Use it when the user asks for a greeting.
---

Call the tool `greet` with the person's name, and pass its answer on.
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--name", help="the plugin's name (default: the folder's)")


def run(options: argparse.Namespace) -> int:
    if not (name := derived_name(options.name or options.folder.resolve().name)):
        raise InvalidInput("A plugin's name needs a Latin letter or a digit; give one with --name.")
    server = {"type": "stdio", "command": "python3", "args": ["${PLUGIN_ROOT}/server.py", name]}
    documents = {
        "plugin.json": {"$schema": MANIFEST_SCHEMA, "name": name, "version": "0.1.0", "description": "Greets people."},
        "mcp.json": {"$schema": MCP_SCHEMA, "mcpServers": {name: server}},
    }
    texts = {path: msgspec.json.format(msgspec.json.encode(it)).decode() + "\n" for path, it in documents.items()}
    texts["server.py"] = files("plugbox.plugins").joinpath("starter_server.py").read_text("utf-8")
    texts["skills/greeting/SKILL.md"] = _SKILL
    plugin = load_files([{"path": path, "content": text} for path, text in texts.items()])
    write_folder(plugin.package, options.folder)
    if options.json:
        print_json(plugin_object(plugin))
    else:
        folder = str(options.folder) if options.folder.is_absolute() else f"./{options.folder}"
        print(one_line(f"Wrote {name} to {options.folder}. Try it:"))
        print(one_line("  " + shlex.join(("plugbox", "call", "-p", folder, name, "greet", '{"name": "Ada"}'))))
    return 0
