"""`plugbox check`: load packages, and name what is wrong with them."""

import argparse
import os
from collections.abc import Iterator
from typing import Any

import msgspec

from plugbox.cli.describing import component_lines, finding_lines, one_line, plugin_findings, title
from plugbox.cli.output import print_json
from plugbox.errors import PlugboxError
from plugbox.plugins.configuration.objects import plugin_object
from plugbox.plugins.loading import load
from plugbox.plugins.model import Finding, Plugin
from plugbox.plugins.packages.sources import shown_source
from plugbox.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="a folder, file, URL or name")
    parser.add_argument("--strict", action="store_true", help="take Agent Plugins only, and fail on any finding")


def run(options: argparse.Namespace) -> int:
    settings = Settings.load()
    objects: list[tuple[str, dict[str, Any]]] = []
    failures = 0
    for source in options.sources:
        shown, root = shown_source(source), source if os.path.isdir(source) else ""
        try:
            plugin = load(source, strict=options.strict, settings=settings)
        except PlugboxError as error:
            failures += 1
            value, lines = error.envelope(), _refusal_lines(error, shown, root)
        else:
            failed = bool(options.strict and (plugin.skipped or plugin.warnings))
            failures += failed
            value, lines = plugin_object(plugin), _plugin_lines(plugin, shown, root, failed)
        objects.append((shown, value))
        if not options.json:
            print(*lines, sep="\n", flush=True)
    if options.json:
        print_json([{"source": it, **value} for it, value in objects] if objects[1:] else objects[0][1])
    elif objects[1:]:
        print(f"{len(objects)} packages checked, {failures} failed")
    return 1 if failures else 0


def _plugin_lines(plugin: Plugin, source: str, root: str, failed: bool) -> Iterator[str]:
    counts = f"{len(plugin.skipped)} skipped, {len(plugin.warnings)} warning{'s' * (len(plugin.warnings) != 1)}"
    yield one_line(f"{source}: {title(plugin)} {'fails --strict' if failed else 'loads'} ({counts})")
    yield from (f"  {line}" for line in component_lines(plugin))
    yield from plugin_findings(plugin, root)


def _refusal_lines(error: PlugboxError, source: str, root: str) -> Iterator[str]:
    if "rule" in error.detail:
        yield one_line(f"{source}: refused [{error.code}]")
        yield from finding_lines(msgspec.convert(error.detail, Finding), "error", root)
    else:
        yield one_line(f"{source}: refused [{error.code}]: {error.message}")
