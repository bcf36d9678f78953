"""`plugbox export`: write a configuration's own servers and skills as a package."""

import argparse
from pathlib import Path

from plugbox.cli.describing import component_lines, one_line, plugin_findings
from plugbox.cli.output import print_json
from plugbox.plugins.config_file import read_own_parts
from plugbox.plugins.configuration.export import export_plugin, write_folder
from plugbox.plugins.configuration.objects import plugin_object
from plugbox.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a configuration or a UHP harness, as JSON")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--name", help="the plugin's name (default: the harness's name, or else the file's)")


def run(options: argparse.Namespace) -> int:
    settings = Settings.load()
    name, configuration = read_own_parts(options.file, settings)
    plugin = export_plugin(
        configuration, name=options.name or name, fallback_name=options.file.stem, limits=settings.limits
    )
    write_folder(plugin.package, options.output)
    if options.json:
        print_json(plugin_object(plugin))
    else:
        heading = one_line(f"Wrote {plugin.name} to {options.output}")
        components = (f"  {line}" for line in component_lines(plugin))
        print(heading, *components, *plugin_findings(plugin, options.output), sep="\n")
    return 0
