"""Turns a server's launch into the install that it needs, and into the launch that runs from that install."""

import hashlib
import posixpath
import re
from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from plugbox.plugins.model import Plugin, StdioServer
from plugbox.sandbox import layout
from plugbox.sandbox.backend import Install
from plugbox.sandbox.identity import root_of
from plugbox.servers.installs.jobs import COMPILE_CACHE, PROJECT, VENV, names_index
from plugbox.servers.installs.launchers import npm_package, python_package, recognise_launcher
from plugbox.servers.installs.recipes import PluginFiles, Recipe, Recognised, is_public, within
from plugbox.servers.installs.store import key_of
from plugbox.servers.plans import Launch

_INSTALLER_PREFIXES = ("NPM_CONFIG_", "BUN_", "UV_", "PIP_", "PIPX_")
#: With one of these the launcher may be another program, or read other settings.
_REDIRECTING = {"PATH", "HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "VIRTUAL_ENV"}


class InstallRequest(Struct, frozen=True):
    """One plugin's need for an install."""

    plugin: Plugin
    #: The name of its view in a session. It outlasts a change of version.
    name: str
    command: Recognised

    @property
    def recipe(self) -> Recipe:
        return self.command.recipe

    @property
    def plugin_root(self) -> str:
        return root_of(self.plugin)

    def install(self, install_id: str) -> Install:
        return Install(self.plugin.name, self.name, install_id)

    def project_in(self, root: str) -> str:
        """Where a Node project's copy is, in the install at `root`."""
        return f"{root}/{PROJECT}{(self.recipe.project or '').removeprefix(self.plugin_root)}"

    def environment(self, root: str, path: str) -> dict[str, str]:
        """What the launcher would have set, for the install at `root`. `path` is the sandbox's PATH."""
        match self.recipe.kind:
            case "npx" | "bunx":
                return {"PATH": f"{root}/node_modules/.bin:{path}", "NODE_COMPILE_CACHE": f"{root}/{COMPILE_CACHE}"}
            case "node-project":
                return {"PATH": f"{self.recipe.project}/node_modules/.bin:{path}"}
            case "uvx" if self.recipe.program:
                return {"PATH": f"{root}/{VENV}/bin:{path}"}
        return {"PATH": f"{root}/{VENV}/bin:{path}", "VIRTUAL_ENV": f"{root}/{VENV}"}

    def direct(self, launch: Launch, program: tuple[str, ...], root: str, path: str) -> Launch:
        """The launch with no launcher in it."""
        argv, env = (*program, *self.command.arguments), self.environment(root, path) | launch.env
        if self.command.cwd not in (None, launch.cwd):
            launch = replace(launch, cwd=self.command.cwd, within="/")
        return replace(launch, argv=argv, env=env)

    def signs_of_own_setup(self, cwd: str, path: str) -> tuple[list[tuple[str, str]], list[str]]:
        """Where a session would have what the launcher prefers to a download, as `jobs.survey` takes it."""
        recipe, plugin = self.recipe, self.plugin.name
        home, cache = layout.plugin_home(plugin), layout.plugin_cache(plugin)
        # Any plugin can write in the workspace, so nothing there may decide what this one runs.
        folders = [] if within(cwd, layout.WORKSPACE) else list(_ancestors(cwd))
        if recipe.kind == "node-project":
            return [(f"{recipe.project}/node_modules", "")], [f"{home}/.npmrc"]
        if recipe.kind in ("npx", "bunx"):
            name = (npm_package(recipe.packages[0]) or ("",))[0]
            # npx names its folder for the specifiers, and writes this file last.
            folder = hashlib.sha512("\n".join(sorted(recipe.packages, key=str.lower)).encode()).hexdigest()[:16]
            signs = [(f"{cache}/npm/_npx/{folder}/node_modules/.package-lock.json", "")]
            signs += [(f"{each}/node_modules/{part}{name}", "") for each in folders for part in ("", ".bin/")]
            if recipe.packages == (name,) and not recipe.program:
                signs += [(f"{each}/{name}", "") for each in path.split(":")]
            return signs, [f"{each}/{config}" for each in (*folders, home) for config in (".npmrc", "bunfig.toml")]
        configs = [f"{home}/.config/uv/uv.toml", f"{home}/.config/pip/pip.conf"]
        if recipe.kind == "uv-project":
            return [(f"{recipe.project}/.venv", "")], configs
        environments = f"{cache}/uv/environments-v2"
        if recipe.kind == "uv-script":
            return [
                (environments, f"{_any_spelling(posixpath.basename(recipe.project or '').removesuffix('.py'))}-*")
            ], configs
        parsed = python_package(recipe.packages[0])
        if parsed and "://" not in parsed[0]:
            installed = f"lib/*/site-packages/{_any_spelling(parsed[0])}-*.dist-info"
        else:
            installed = f"bin/{_any_spelling(recipe.program[0] if recipe.program else 'python')}"
        return [(environments, f"*/*/{installed}"), (f"{home}/.local/share/uv/tools", f"*/{installed}")], configs


def request_for(launch: Launch, plugin: Plugin, pins: str | None = None) -> InstallRequest | None:
    """None for a launch that runs as it is written."""
    root = root_of(plugin)
    files, command = PluginFiles(plugin.package, root), recognise_launcher(launch.argv, root)
    if not command:
        from plugbox.servers.installs.projects import recognise_project

        command = recognise_project(launch.argv, launch.cwd, files)
    if not command or (env := _installer_variables(launch.env, launch.secrets)) is None:
        return None
    recipe = replace(command.recipe, env=env, pins=pins, pinned=command.recipe.pinned or bool(pins))
    # Each version of a plugin has a root of its own, and so a project has a view for each.
    identity = [command.subject, recipe.kind, recipe.options, env, recipe.project]
    if _has_other_version(plugin, command, root):
        identity.append(recipe.packages)
    hint = re.sub(r"[^A-Za-z0-9]+", "-", command.subject)[-40:].strip("-")
    request = InstallRequest(plugin, f"{hint}.{key_of(*identity)[:8]}", replace(command, recipe=recipe))
    # The registry's package of that name may be a stranger's, so it must not even be installed ahead.
    signs, configs = request.signs_of_own_setup(launch.cwd, "")
    has_own = any(files.has_folder(path) for path, _ in signs if within(path, root))
    return None if has_own or any(names_index(files.read(path)) for path in configs) else request


def _installer_variables(env: Mapping[str, str], secrets: frozenset[str]) -> dict[str, str] | None:
    """None if the installer would be steered by a secret or by a session's files."""
    own = {
        name: value
        for name, value in env.items()
        if name.upper().startswith(_INSTALLER_PREFIXES) or ("SKIP" in name and "DOWNLOAD" in name)
    }
    private = any(name in secrets or re.search("(?i)auth|token|password", name) for name in own)
    return None if private or _REDIRECTING & env.keys() or not all(map(is_public, own.values())) else own


def _has_other_version(plugin: Plugin, command: Recognised, root: str) -> bool:
    """Whether two servers of the plugin run different versions of one package, and so cannot share a view."""
    stdio = [server for server in plugin.mcp_servers if isinstance(server, StdioServer)]
    others = [recognise_launcher((server.command, *server.args), root) for server in stdio]
    return len({other.recipe.packages for other in others if other and other.subject == command.subject}) > 1


def _ancestors(folder: str) -> Iterator[str]:
    while folder not in ("/", ""):
        yield folder
        folder = posixpath.dirname(folder)


def _any_spelling(name: str) -> str:
    """A glob for a Python name, in which case and punctuation do not count."""
    return "".join(f"[{each.lower()}{each.upper()}]" if each.isalnum() else "?" for each in name)
