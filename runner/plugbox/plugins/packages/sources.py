"""Parses a SOURCE, and gives its canonical form."""

import os
import re
from pathlib import Path

from msgspec import Struct

from plugbox.errors import InvalidInput
from plugbox.plugins.packages.paths import readable

#: A password, and with HTTP the user name too, which is often a token.
_CREDENTIALS = r"^((?:git\+)?https?://)[^/]*@|^([\w+]+://[^/:]*):[^/]*(?=@)"
_URL = r"(?:git\+)?((?:https?|ssh|git|file)://[^/]*|[\w.-]+@[\w.-]+:)(.*)"


class GitSource(Struct, frozen=True):
    """A folder of a repository, at a branch, tag or commit."""

    url: str
    ref: str = ""
    folder: str = ""

    def __str__(self) -> str:
        """The canonical form."""
        return shown_source(self.url) + f"#{self.ref}:{self.folder}".removesuffix(":").removesuffix("#")


def git_source(text: str) -> GitSource | None:
    """Reads `URL#REF:FOLDER`, pip's `git+URL@REF#subdirectory=FOLDER`, and GitHub's `…/tree/REF/FOLDER`."""
    address, _, fragment = text.partition("#")
    if not (found := re.fullmatch(_URL, address)):
        return None
    host, path = found.groups()
    if fragment.startswith("subdirectory="):
        ref, folder = "", fragment.removeprefix("subdirectory=")
    else:
        ref, _, folder = fragment.partition(":")
    if text.startswith("git+") and "@" in path and not ref:
        path, _, ref = path.rpartition("@")
    if host == "https://github.com" and (page := re.fullmatch(r"(/[^/]+/[^/]+)/tree/([^/]+)(.*)", path)):
        path, ref, folder = page.groups()
    parts = [part for part in folder.split("/") if part not in ("", ".")]
    source = GitSource(host + path.rstrip("/"), ref, "/".join(parts))
    if ".." in parts or not re.fullmatch(r"(?![-+^])[^\s*:]*", ref):
        raise InvalidInput(f"{source} does not name a ref and a folder of a repository; write URL#REF:FOLDER.")
    return source


def canonical_source(text: str | os.PathLike[str]) -> str:
    """What `Plugin.source` holds for this SOURCE: a real absolute path, or a git URL without credentials."""
    git = git_source(text) if isinstance(text, str) else None
    return readable(str(git or real_path(text)))


def real_path(text: str | os.PathLike[str], base: Path = Path()) -> Path:
    if not os.fspath(text) or "\0" in os.fspath(text):
        raise InvalidInput("A source must be a folder, a file, a git URL or the name of an installed plugin.")
    return Path(os.path.realpath(base / os.path.expanduser(text)))


def shown_source(text: str) -> str:
    """A SOURCE as it was typed, but a git URL without its credentials."""
    return readable(re.sub(_CREDENTIALS, r"\1\2", text))
