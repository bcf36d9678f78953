"""Recognises the plugins that install in their own root: `uv run`, `bun run`, `npm start`, or a lock file."""

import posixpath
import re
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from plugbox.servers.installs.launchers import UV_SWITCHES, UV_VALUED, has_public_values, pins_extras
from plugbox.servers.installs.recipes import PluginFiles, Recipe, Recognised, leading_flags, spelled, values_of, within

_UV_PASSED = {"--frozen", "--locked", "--no-dev", "--all-extras"}
_UV_VALUED = UV_VALUED | {name: name for name in ("--directory", "--project", "--extra", "--group")}
_NODE_SWITCHES = {"-s", "--silent", "--no-warnings", "--enable-source-maps", "--experimental-strip-types"}
_NODE_VALUED = {"--cwd": "--cwd", "--prefix": "--cwd", "--shell": "--shell", "--import": "--import"}
#: The install for each lock file, where the plugin names no command of its own.
_LOCKED = {
    **dict.fromkeys(("bun.lock", "bun.lockb"), ("bun", "install", "--frozen-lockfile", "--ignore-scripts")),
    **dict.fromkeys(("npm-shrinkwrap.json", "package-lock.json"), ("npm", "ci", "--ignore-scripts")),
}
#: A script's first step, if that installs the project's dependencies and nothing else.
_INSTALL_STEP = (
    r"\s*((?:bun|npm) +(?:install|i|ci)(?: +(?:-[sq]|--[a-z-]+(?:=\w+)?))*)(?: *[12]?> *(?:&[12]|/dev/null))* *(?:&&|;)"
)


class NodeManifest(Struct, rename="camel"):
    """What matters here of a `package.json`."""

    name: str = ""
    version: str = ""
    scripts: dict[str, str] = {}
    dependencies: dict[str, str] = {}
    dev_dependencies: dict[str, str] = {}
    workspaces: object = None


def read_manifest(data: bytes) -> NodeManifest:
    """One that cannot be read counts as empty. Its installer will say what is wrong."""
    try:
        return msgspec.json.decode(data.decode("utf-8-sig"), type=NodeManifest)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return NodeManifest()


def recognise_project(argv: Sequence[str], cwd: str, files: PluginFiles) -> Recognised | None:
    """None unless the command needs dependencies that the plugin declares and does not carry."""
    match argv:
        case ["uv", *words]:
            before, rest = leading_flags(words, UV_SWITCHES, _UV_VALUED) or ([], [])
            split = leading_flags(rest[1:], UV_SWITCHES | _UV_PASSED | {"--script", "--no-project"}, _UV_VALUED)
            if rest[:1] == ["run"] and split and split[1]:
                return _uv_run(before + split[0], split[1], cwd, files)
        case ["node" | "bun" | "npm" as runner, *words]:
            flags, rest = leading_flags(words, _NODE_SWITCHES, _NODE_VALUED) or ([], [])
            is_run = runner != "node" and rest[:1] in (["run"], ["run-script"])
            if is_run or (runner == "npm" and rest[:1] == ["start"]):
                named = [] if is_run else ["start"]
                more, rest = leading_flags(rest[1:], _NODE_SWITCHES, _NODE_VALUED) or ([], ["-"])
                flags, rest = flags + more, named + rest
            elif runner == "npm":
                return None
            if rest:
                return _node_run(argv, rest, _folder(flags, "--cwd", cwd), files)
    return None


def _folder(flags: Sequence[tuple[str, str]], name: str, cwd: str) -> str:
    return _resolved(cwd, (values_of(flags, name) or ["."])[-1])


def _resolved(cwd: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(cwd, path))


def _uv_run(flags: list[tuple[str, str]], rest: list[str], cwd: str, files: PluginFiles) -> Recognised | None:
    if not has_public_values([flag for flag in flags if flag[0] not in ("--directory", "--project")]):
        return None
    cwd = _folder(flags, "--directory", cwd)
    script = _resolved(cwd, rest[0]) if rest[0].endswith(".py") or ("--script", "") in flags else None
    if script and not files.has(script):
        return None
    extras = values_of(flags, "--with")
    project = files.nearest(start := _folder(flags, "--project", cwd), "pyproject.toml")
    if script and re.search(rb"(?m)^(\xef\xbb\xbf)?# /// script\s*$", files.read(script)):
        if extras:
            return None
        pinned = files.has(f"{script}.lock")
        recipe = Recipe(kind="uv-script", project=script, options=spelled(flags, UV_VALUED), pinned=pinned)
    elif extras and (("--no-project", "") in flags or (within(start, files.root) and not project)):
        options = spelled([flag for flag in flags if flag != ("--with", extras[0])], UV_VALUED)
        recipe = Recipe(kind="uvx", packages=(extras[0],), options=options, pinned=pins_extras(flags))
    elif project and not extras and ("--no-project", "") not in flags and not files.has_folder(f"{project}/.venv"):
        # Releases of uv differ in whether a script's own project counts, so the two must agree.
        own = files.nearest(posixpath.dirname(script), "pyproject.toml") if script else project
        if own != project and not values_of(flags, "--project"):
            return None
        options = spelled(flags, {*UV_VALUED, *_UV_PASSED, "--extra", "--group"})
        recipe = Recipe(kind="uv-project", project=project, options=options, pinned=files.has(f"{project}/uv.lock"))
    else:
        return None
    subject = f"{recipe.kind} {(recipe.project or ' '.join(extras)).removeprefix(files.root)}"
    return Recognised(recipe=recipe, arguments=("python", *rest) if script else tuple(rest), subject=subject, cwd=cwd)


def _node_run(argv: Sequence[str], rest: list[str], cwd: str, files: PluginFiles) -> Recognised | None:
    runner, (target, *arguments) = argv[0], rest
    is_file = runner != "npm" and files.has(path := _resolved(cwd, target))
    if not (project := files.nearest(posixpath.dirname(path) if is_file else cwd, "package.json")):
        return None
    manifest = read_manifest(files.read(f"{project}/package.json"))
    carried = any(files.has_folder(f"{folder}/node_modules") for folder in files.folders_above(project))
    if carried or manifest.workspaces or not (manifest.dependencies or manifest.dev_dependencies):
        return None

    locked = next((install for name, install in _LOCKED.items() if files.has(f"{project}/{name}")), None)
    # Bun fetches what a file imports even where there is no lock file.
    install = locked or (("bun", "install", "--ignore-scripts") if runner == "bun" else None)
    command, folder = tuple(argv), None
    if not is_file:
        if runner == "node" or target not in manifest.scripts:
            return None
        script = " && ".join(manifest.scripts[name] for name in (f"pre{target}", target) if name in manifest.scripts)
        if step := re.match(_INSTALL_STEP, script):
            arguments = arguments[1:] if arguments[:1] == ["--"] else arguments
            if (
                f"post{target}" in manifest.scripts
                or "npm_" in script
                or (runner == "npm" and "--" not in argv and arguments)
            ):
                return None
            install, script, folder = tuple(step[1].split()), script[step.end() :].strip(), project
            named = f"npm_package_name={manifest.name}", f"npm_package_version={manifest.version}"
            command = ("env", *named, "sh", "-c", f'{script} "$@"', "sh", *arguments)
        if re.search(r"\b(bun|npm|pnpm|yarn) +(install|i|ci|add)\b", script):
            return None
    if not install or {"--global", "--prefix", "--cwd"} & {word.partition("=")[0] for word in install}:
        return None
    recipe = Recipe(kind="node-project", project=project, options=install, pinned=bool(locked))
    return Recognised(recipe=recipe, arguments=command, subject=f"node {project.removeprefix(files.root)}", cwd=folder)
