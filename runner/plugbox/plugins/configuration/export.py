"""A configuration's own servers and skills as a package (UHP Plugins §5)."""

import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from plugbox.errors import InvalidInput
from plugbox.plugins.configuration.composition import Configuration, compose
from plugbox.plugins.formats.detection import read_plugin
from plugbox.plugins.formats.documents import located
from plugbox.plugins.formats.manifest import MANIFEST_SCHEMA, derived_name
from plugbox.plugins.formats.mcp_json import MCP_SCHEMA
from plugbox.plugins.model import Finding, Plugin, RemoteServer
from plugbox.plugins.packages.filelist import read_file_list
from plugbox.plugins.packages.package import File, Package
from plugbox.plugins.packages.paths import PackageBudget
from plugbox.plugins.packages.tree import Tree
from plugbox.settings.limits import Limits


def export_plugin(
    configuration: Configuration, *, name: str, fallback_name: str = "", limits: Limits | None = None
) -> Plugin:
    """The plugin for a harness of this `name`, with its id as `fallback_name`. No credential is in it. This blocks."""
    limits = limits or Limits()
    skills = compose(replace(configuration, plugins=())).skills
    skipped: list[Finding] = []
    manifest = {"$schema": MANIFEST_SCHEMA, "name": derived_name(name) or derived_name(fallback_name) or "plugin"}
    documents: dict[str, object] = {"plugin.json": manifest}
    if servers := {it.name: _entry(it, skipped) for it in configuration.mcp_servers if it.enabled}:
        documents["mcp.json"] = {"$schema": MCP_SCHEMA, "mcpServers": servers}
    written = read_file_list([{"path": path, "content": _json(value)} for path, value in documents.items()], limits)
    parts: list[tuple[Package, str, str]] = [(written, "", "")]
    parts += [(skill.package, skill.folder and f"{skill.folder}/", f"skills/{skill.name}/") for skill in skills]
    plugin = read_plugin(_joined(parts, limits), limits, strict=True)
    return replace(plugin, skipped=(*skipped, *plugin.skipped))


def write_folder(package: Package, folder: Path) -> None:
    """Write a package into a new or empty folder. The manifest comes last, so no half of it ever loads."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(path.name != ".git" for path in folder.iterdir()):
            raise InvalidInput(f"The folder {folder} is not empty; name a new one.")
        try:
            for file in sorted(package.files, key=lambda file: file.path == "plugin.json"):
                (path := folder / file.path).parent.mkdir(parents=True, exist_ok=True)
                with open(path, "xb", opener=partial(os.open, mode=0o777 if file.executable else 0o666)) as output:
                    output.writelines(package.read(file))
        except BaseException:
            for top in {folder / file.path.partition("/")[0] for file in package.files}:
                shutil.rmtree(top) if top.is_dir() else top.unlink(missing_ok=True)
            raise
    except OSError as error:
        raise InvalidInput(f"Cannot write to {folder}: {error.strerror}.") from None


def _entry(server: RemoteServer, skipped: list[Finding]) -> dict[str, str]:
    address, _, query = server.url.partition("#")[0].partition("?")
    omitted = [f"Its {field} field" for field in ("auth", "headers") if getattr(server, field)]
    if query:
        omitted.append("The query of its url")
    path, fix = located("mcp.json", ("mcpServers", server.name)), "Enter it again where the plugin is installed."
    for what in omitted:
        reason = f"{what} may hold a credential, and was left out."
        skipped.append(Finding(path, reason, rule="UHP Plugins §5", fix=fix, file="mcp.json"))
    return {"type": "sse" if server.transport == "sse" else "streamable-http", "url": address}


def _json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def _joined(parts: list[tuple[Package, str, str]], limits: Limits) -> Tree:
    """One tree of several packages' files, each moved from one prefix to another. Links become files."""
    budget = PackageBudget(limits)
    files: list[File] = []
    readers: dict[str, Callable[[], Iterator[bytes]]] = {}
    for package, old, new in parts:
        for file in package.files:
            if file.path.startswith(old):
                path = new + file.path.removeprefix(old)
                budget.add_file(path, file.size)
                files.append(replace(file, path=path, link=None))
                readers[path] = partial(package.read, file)
    return Tree(files, lambda file: readers[file.path]())
