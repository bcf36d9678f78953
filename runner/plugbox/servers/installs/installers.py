"""The commands of npm, Bun and uv that carry out a recipe. These are pure functions."""

import json
import posixpath
import re
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import Struct

from plugbox.servers.installs.jobs import DOWNLOADS, VENV
from plugbox.servers.installs.request import InstallRequest

#: Stands for the plugin's root in pins, since that path differs between machines.
ROOT_IN_PINS = "${PLUGIN_ROOT}"
_NPM_FLAGS = ("--no-audit", "--no-fund")
_UV_SELECTORS = ("--with", "--extra", "--all-extras", "--group", "--no-dev", "--frozen", "--locked")


class Steps(Struct, frozen=True):
    """Write `files`, then run each command in `cwd`."""

    cwd: str
    commands: list[list[str]]
    files: dict[str, str] = {}
    #: Whether the last command prints the path of a virtual environment that it has made in its cache.
    prints_environment: bool = False


class _PackageLock(Struct):
    """What matters here of a `package-lock.json`."""

    packages: dict[str, dict[str, Any]] = {}


def npm_packages(pins: str) -> dict[str, dict[str, Any]]:
    """The entries of a `package-lock.json` by path; none for Python's pins. Raises `msgspec.DecodeError`."""
    return msgspec.json.decode(pins, type=_PackageLock).packages if pins.startswith("{") else {}


def installer_environment(request: InstallRequest, root: str) -> dict[str, str]:
    """Caches lie on the install's own mount, so that hard links reach it. A Python that uv fetches stays."""
    downloads, venv = f"{root}/{DOWNLOADS}", f"{root}/{VENV}"
    return request.recipe.env | {
        **dict.fromkeys(("npm_config_cache", "npm_config_devdir"), f"{downloads}/npm"),
        "npm_config_fetch_retry_mintimeout": "300",  # By default npm takes 70 s to give up.
        "BUN_INSTALL_CACHE_DIR": f"{downloads}/bun",
        "BUN_RUNTIME_TRANSPILER_CACHE_PATH": "0",
        "UV_CACHE_DIR": f"{downloads}/uv",
        "UV_TOOL_DIR": f"{downloads}/tools",
        "UV_PYTHON_INSTALL_DIR": f"{root}/python",
        "UV_PROJECT_ENVIRONMENT": venv,
        **({"VIRTUAL_ENV": venv} if request.recipe.kind == "uv-script" else {}),
    }


def install_steps(request: InstallRequest, root: str, tools: Collection[str]) -> Steps:
    """How to fill the install at `root`, in a sandbox that has these `tools`."""
    recipe, cwd, options = request.recipe, _folder(request, root), _options(request)
    pins = recipe.pins and recipe.pins.replace(ROOT_IN_PINS, request.plugin_root)
    # A trial run compiles only what the server imports, which is quicker. It needs a program.
    compiling = [] if recipe.program else ["--compile-bytecode"]
    match recipe.kind:
        case "node-project":
            return Steps(cwd, [options], {f"{cwd}/package-lock.json": pins} if pins else {})
        case "npx" | "bunx" if pins:
            manifest = json.dumps({"dependencies": npm_packages(pins).get("", {}).get("dependencies", {})})
            files = {f"{cwd}/package.json": manifest, f"{cwd}/package-lock.json": pins}
            return Steps(cwd, [["npm", "ci", *_NPM_FLAGS, *options]], files)
        case "bunx" if "bun" in tools:
            return Steps(cwd, [["bun", "add", *options, *recipe.packages]])
        case "npx" | "bunx":
            return Steps(cwd, [["npm", "install", "--prefix", cwd, *_NPM_FLAGS, *options, *recipe.packages]])
        case _ if pins:
            python = [option for option in options if option.startswith("--python=")]
            flags = [option for option in options if option.partition("=")[0] not in (*_UV_SELECTORS, "--python")]
            venv, listed = f"{root}/{VENV}", f"{root}/{DOWNLOADS}/pins.txt"
            install = ["uv", "pip", "install", f"--python={venv}", "--no-deps", "-r", listed, *compiling, *flags]
            return Steps(cwd, [["uv", "venv", *python, venv], install], {listed: pins})
        case "uv-project":
            return Steps(cwd, [["uv", "sync", *compiling, *options]])
        case "uv-script":
            return Steps(cwd, [["uv", "sync", f"--script={recipe.project}", "--active", *compiling, *options]])
    python = ["python", "-I", "-c", "import sys;print(sys.prefix)"]
    command = ["uv", "tool", "run", f"--from={recipe.packages[0]}", *options, *compiling, *python]
    return Steps(cwd, [command], prints_environment=True)


def resolve_steps(request: InstallRequest, root: str) -> tuple[Steps, str]:
    """How to write the pins, for any platform and registry, and the file that then holds them."""
    recipe, cwd, options = request.recipe, _folder(request, root), _options(request)
    if recipe.is_node:
        only_lock = ["--package-lock-only", "--omit-lockfile-registry-resolved", "--ignore-scripts", *_NPM_FLAGS]
        words = [] if recipe.project else [*options, *recipe.packages]
        return Steps(cwd, [["npm", "install", "--prefix", cwd, *only_lock, *words]]), f"{cwd}/package-lock.json"
    wanted, pins = f"{root}/wanted.in", f"{root}/pins.txt"
    output = ["--quiet", "--no-header", "--no-annotate", f"--output-file={pins}"]
    if recipe.kind != "uvx":
        script = [f"--script={recipe.project}"] if recipe.kind == "uv-script" else []
        return Steps(cwd, [["uv", "export", *script, *output, *options]]), pins
    extras = [option.removeprefix("--with=") for option in options if option.startswith("--with=")]
    flags = [option for option in options if not option.startswith("--with=")]
    files = {wanted: "\n".join(map(_requirement, [*recipe.packages, *extras]))}
    return Steps(
        cwd, [["uv", "pip", "compile", wanted, "--universal", "--generate-hashes", *output, *flags]], files
    ), pins


def _folder(request: InstallRequest, root: str) -> str:
    match request.recipe.kind, request.recipe.project:
        case "node-project", _:
            return request.project_in(root)
        case "uv-project", str(project):
            return project
        case "uv-script", str(script):
            return posixpath.dirname(script)
    return root


def _options(request: InstallRequest) -> list[str]:
    return [option for option in request.recipe.options if option != "--bun"]


def _requirement(specifier: str) -> str:
    """`name@version` is uvx's own spelling."""
    return specifier if "/" in specifier else re.sub(" *@", "==", specifier.removesuffix("@latest"))
