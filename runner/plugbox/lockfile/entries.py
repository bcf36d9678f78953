"""Describes plugins and servers as a lock file has them, as far as that needs nothing to run."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from plugbox.lockfile.model import LockedPlugin, LockedServer
from plugbox.plugins.model import Hook, Plugin, RemoteServer, Skill, StdioServer
from plugbox.plugins.packages.package import File
from plugbox.servers.installs.launchers import recognise_launcher


def plugin_entry(plugin: Plugin, lockfile: Path | None = None) -> LockedPlugin:
    """A lock file that lies in the plugin's own folder does not count among its files."""
    own = os.path.relpath(lockfile.resolve(), plugin.source) if lockfile and is_folder(plugin.source) else None
    prompts = {f"skill {skill.name}": skill_digest(skill, own) for skill in plugin.skills}
    for kind, parts in (("command", plugin.commands), ("agent", plugin.agents)):
        prompts |= {
            f"{kind} {part.name}": _digest(f for f in plugin.package.files if f.path == part.path) for part in parts
        }
    remote = [_host(server.url) for server in plugin.mcp_servers if isinstance(server, RemoteServer)]
    granted = [host for secret in plugin.preferences.secrets for host in secret.hosts]
    return LockedPlugin(
        version=str(plugin.manifest.get("version", "")),
        files=_digest(file for file in plugin.package.files if file.path != own),
        prompts=prompts,
        hooks=[_hook(hook) for hook in plugin.hooks],
        hosts=sorted({*remote, *granted, *plugin.preferences.allow_hosts}),
        servers={server.name: server_entry(server) for server in plugin.mcp_servers},
    )


def server_entry(server: StdioServer | RemoteServer) -> LockedServer:
    if isinstance(server, RemoteServer):
        # Some vendors put a key in the path, so only a digest stands for that.
        url = urlsplit(server.url)
        path = hashlib.sha256(url.path.encode()).hexdigest()[:16]
        return LockedServer(target=f"{url.scheme}://{_host(server.url)} (path {path})")
    found = recognise_launcher((server.command, *server.args), "${PLUGIN_ROOT}")
    return LockedServer(target=" ".join([server.command, *(found.recipe.packages if found else ())]))


def skill_digest(skill: Skill, without: str | None = None) -> str:
    folder = f"{skill.folder}/".lstrip("/")
    return _digest(file for file in skill.package.files if file.path.startswith(folder) and file.path != without)


def is_folder(source: str | None) -> bool:
    return bool(source and source.startswith("/"))


def _digest(files: Iterable[File]) -> str:
    """Unlike a package's digest, this ignores what was left out, such as a `.env` that one machine has."""
    rows = [(file.path, file.executable, file.link, file.checksums) for file in files]
    return hashlib.sha256(msgspec.json.encode(rows)).hexdigest()


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def _hook(hook: Hook) -> str:
    return " ".join(filter(None, (hook.event, hook.matcher, hook.condition, f"{hook.type}:", hook.script)))
