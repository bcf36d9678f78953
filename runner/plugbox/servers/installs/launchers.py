"""Recognises the commands that fetch a package and run it: `npx`, `bunx`, `uvx` and `pipx run`."""

import posixpath
import re
from collections.abc import Sequence

from plugbox.servers.installs.recipes import (
    Kind,
    Recipe,
    Recognised,
    is_public,
    leading_flags,
    spelled,
    values_of,
    within,
)

_NPM_SWITCHES = {"-y", "--yes", "--yes=true", "-q", "--quiet", "-s", "--silent", "--prefer-offline", "--prefer-online"}
_NPM_SWITCHES |= {"--no-audit", "--no-fund", "--no-progress", "--no-update-notifier"}
_NPM_PASSED = {"--ignore-scripts", "--legacy-peer-deps"}
_NPM_VALUED = {"-p": "--package", "--package": "--package", "--registry": "--registry", "--loglevel": "--loglevel"}

UV_SWITCHES = {"-q", "-qq", "--quiet", "--no-progress", "--native-tls", "--system-certs"}
#: The flags that steer uv's resolver, by each of their spellings.
UV_VALUED = {"-w": "--with", "-p": "--python", "-i": "--index-url"} | {
    name: name
    for name in (
        *("--with", "--python", "--index", "--default-index", "--index-url", "--extra-index-url", "--index-strategy"),
        *("--prerelease", "--resolution", "--exclude-newer"),
    )
}
_PIPX_VALUED = {"--spec": "--from", "--python": "--python", "-i": "--index-url", "--index-url": "--index-url"}

_NPM_SPECIFIER = r"((?:@\w[\w.-]*/)?\w[\w.-]*)(?:@([\w^~<>=*][\w.+^~<>=*| -]*))?"
_PYTHON_SPECIFIER = r"(\w[\w.-]*)(?:\[[\w., -]*\])?(?: *@(\w[\w.+!]*)| *([=<>~!][\w=<>~!.,*+ ]+))?"
_ARCHIVES = (".tgz", ".tar", ".gz", ".zip", ".whl", ".py")


def recognise_launcher(argv: Sequence[str], root: str) -> Recognised | None:
    """None for another command, and for a flag or a specifier whose meaning could differ between sessions."""
    match argv:
        case ["npx", *words]:
            return _node("npx", words)
        case ["npm", "exec" | "x", *words]:
            # Unlike npx, npm takes flags for itself from anywhere before `--`.
            before = words[: words.index("--")] if "--" in words else words
            rest = (leading_flags(before, _NPM_SWITCHES | _NPM_PASSED, _NPM_VALUED) or ([], ["-"]))[1]
            if not any(word.startswith("-") for word in rest):
                return _node("npx", [*before, *words[len(before) + 1 :]] if rest else words)
        case ["bunx", *words] | ["bun", "x", *words]:
            return _node("bunx", words)
        case ["uvx", *words] | ["uv", "tool", "run", *words]:
            split = leading_flags(words, UV_SWITCHES | {"--isolated"}, UV_VALUED | {"--from": "--from"})
            return split and _python(*split, root)
        case ["pipx", "run", *words]:
            split = leading_flags(words, {"-q", "--quiet"}, _PIPX_VALUED)
            return split and _python(*split, root)
    return None


def _node(kind: Kind, words: Sequence[str]) -> Recognised | None:
    passed = _NPM_PASSED if kind == "npx" else {"--bun"}
    flags, rest = leading_flags(words, _NPM_SWITCHES | passed, _NPM_VALUED) or ([], [])
    if not rest or not all(map(is_public, values_of(flags, "--registry"))):
        return None
    named = values_of(flags, "--package")
    packages = named or rest[:1]
    parsed = [found for package in packages if (found := npm_package(package))]
    program = rest[:1] if named else []
    if len(parsed) < len(packages) or not all(map(_is_command, program)):
        return None
    recipe = Recipe(
        kind=kind,
        packages=tuple(packages),
        options=spelled(flags, passed | {"--registry"}),
        program=tuple(program),
        pinned=all(pinned for _, pinned in parsed),
    )
    return Recognised(recipe=recipe, arguments=tuple(rest[1:]), subject=" ".join([parsed[0][0], *program]))


def _python(flags: Sequence[tuple[str, str]], rest: Sequence[str], root: str) -> Recognised | None:
    if not rest or not has_public_values([flag for flag in flags if flag[0] != "--from"]):
        return None
    named = values_of(flags, "--from")
    package = named[-1] if named else rest[0]
    project = path if within(path := posixpath.normpath(package), root) else None
    if not (parsed := (project.removeprefix(root), True) if project else python_package(package)):
        return None
    name, pinned = parsed
    program = [rest[0] if named else name]
    if not _is_command(program[0]) or (not named and name.startswith(("python", "pypy")) and "-" not in name):
        return None
    if program == ["python"] and len(rest) > 2 and rest[1] == "-m":
        program += rest[1:3]
    recipe = Recipe(
        kind="uvx",
        packages=(package,),
        options=spelled(flags, UV_VALUED),
        program=tuple(program),
        project=project,
        pinned=pinned and pins_extras(flags),
    )
    return Recognised(recipe=recipe, arguments=tuple(rest[len(program) :]), subject=" ".join([name, *program]))


def has_public_values(flags: Sequence[tuple[str, str]]) -> bool:
    """Whether uv's flags name only what a registry or a public URL has."""
    return all(python_package(value) if flag == "--with" else is_public(value) for flag, value in flags)


def pins_extras(flags: Sequence[tuple[str, str]]) -> bool:
    return all((python_package(package) or ("", False))[1] for package in values_of(flags, "--with"))


def npm_package(specifier: str) -> tuple[str, bool] | None:
    """A specifier's name, or its URL without the revision, and whether it is pinned. None for a local one."""
    if specifier.startswith("github:") or ("://" in specifier and is_public(specifier)):
        return _remote(specifier, "#")
    if specifier.endswith(_ARCHIVES) or not (found := re.fullmatch(_NPM_SPECIFIER, specifier, re.ASCII)):
        return None
    return found[1], bool(re.fullmatch(r"v?\d+\.\d+\.\d+([-+][\w.+-]+)?", found[2] or ""))


def python_package(specifier: str) -> tuple[str, bool] | None:
    """As `npm_package`, for Python."""
    if "://" in specifier:
        url = re.sub(r"^[\w.\[\],-]+ *@ *", "", specifier)
        return _remote(url, "@") if is_public(url) else None
    if specifier.endswith(_ARCHIVES) or not (found := re.fullmatch(_PYTHON_SPECIFIER, specifier, re.ASCII)):
        return None
    return found[1], bool(re.fullmatch(r"(== *)?\d[\w.+!]*", found[2] or found[3] or ""))


def _remote(url: str, separator: str) -> tuple[str, bool]:
    name, _, revision = url.partition(separator)
    return name, bool(re.match(r"[0-9a-f]{40}\b", revision))


def _is_command(word: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.+-]*", word, re.ASCII))
