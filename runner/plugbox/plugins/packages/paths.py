"""The rules for paths in a package, and for how many there may be."""

from collections.abc import Iterator

from plugbox.errors import FileTooLarge
from plugbox.plugins.findings import Finding, Violation
from plugbox.settings.limits import Limits

CONTAINMENT = "Agent Plugins §4.1"
#: How many times a package's limit its source may take, with headers, Base64 and what is left out.
SOURCE_GROWTH = 2
_NAME_BYTES = 255
# Linux takes 4096 bytes, and the plugin's root in the sandbox needs some of them.
_PATH_BYTES = 3800
_TOO_LONG = "The path is too long for a file system."


def checked_path(path: str) -> str:
    """The path of a listed or archived file, without any leading `./`."""
    parts = path.removeprefix("./").split("/")
    if path.startswith("/") or ".." in parts:
        reason = "The path leads outside the package."
    elif "" in parts or "." in parts:
        reason = "The path does not name a regular file."
    elif "\\" in path:
        reason = "The path has a backslash in it."
    elif "\0" in path or not is_unicode(path):
        reason = "The path has a character that no file name can hold."
    elif max(map(len, path.encode().split(b"/"))) > _NAME_BYTES:
        reason = _TOO_LONG
    else:
        return "/".join(parts)
    raise bad_path(path, reason)


def bad_path(path: str, reason: str) -> Violation:
    fix = "Give each file once, by its path from the package's root, with / between the parts."
    return Violation(Finding(readable(path)[:_PATH_BYTES], reason, rule="UHP Plugins §2.1", fix=fix))


def leaving_root(path: str) -> Violation:
    reason = "It is reached by a link that leads outside the package."
    return Violation(Finding(path, reason, rule=CONTAINMENT, fix="Copy the link's target into the package."))


def is_unicode(text: str) -> bool:
    return text.isascii() or readable(text) == text


def readable(text: str) -> str:
    """`text` without the lone surrogates that stand for bytes which are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def parents(path: str) -> Iterator[str]:
    """The folders that hold `path`, nearest first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


class PackageBudget:
    """Counts what a package holds, and refuses it as soon as it passes a limit."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._files = self._folders = self._bytes = 0

    def add_file(self, path: str, size: int) -> None:
        self._files += 1
        self._bytes += size
        if len(path.encode(errors="replace")) > _PATH_BYTES:
            raise bad_path(path, _TOO_LONG)
        self._check(path.count("/"))

    def add_folder(self, path: str) -> None:
        self._folders += 1
        self._check(path.count("/") + 1)

    def _check(self, depth: int) -> None:
        limits = self._limits
        if self._bytes > limits.package_bytes:
            raise too_large(limits)
        if max(self._files, self._folders) > limits.package_files:
            raise too_many(limits, "files" if self._files > self._folders else "folders")
        if depth > limits.package_depth:
            raise FileTooLarge(
                f"The package is more than {limits.package_depth} folders deep, which is the limit.",
                max_bytes=limits.package_bytes,
                max_depth=limits.package_depth,
            )


def too_large(limits: Limits) -> FileTooLarge:
    message = f"The package holds more than {limits.package_bytes:,} bytes, which is the limit (package_bytes)."
    return FileTooLarge(message, max_bytes=limits.package_bytes)


def too_many(limits: Limits, kind: str = "files") -> FileTooLarge:
    message = f"The package has more than {limits.package_files:,} {kind}, which is the limit (package_files)."
    return FileTooLarge(message, max_bytes=limits.package_bytes, max_files=limits.package_files)
