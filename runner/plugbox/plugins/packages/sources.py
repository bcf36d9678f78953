"""Parses a SOURCE, and gives its canonical form."""

import os
import re
from pathlib import Path

from msgspec import Struct

from plugbox.errors import InvalidInput
from plugbox.plugins.packages.paths import readable

#: The source of a plugin from a marketplace is `marketplace:NAME@SOURCE`, and that of a bare server `server:NAME…`.
MARKETPLACE_PREFIX, SERVER_PREFIX = "marketplace:", "server:"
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


def is_download(text: str) -> bool:
    """Whether a URL names one file, or an entry of an MCP registry, and so no repository."""
    file = r"\.(json|zip|mcpb|dxt|tgz|tar(\.\w+)?)|/v0[.\d]*/servers/[^?#]+/versions/[^/?#]+"
    return text.startswith("http") and re.fullmatch(rf"https?://[^/]++[^?#]*({file})", text) is not None


def is_loopback(host: str) -> bool:
    from ipaddress import ip_address

    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def is_local(source: str) -> bool:
    """Whether a canonical source is on this machine."""
    host = re.match(r"(?:\w+://)?(?:[^/@]*@)?\[?((?<=\[)[^]]*|[^:/]*)", source)
    return source.startswith(("/", "file:")) or is_loopback(host[1].lower() if host else "")


def github_url(text: str) -> str:
    """The URL that `OWNER/REPO` or `OWNER/REPO#REF` stands for. Other text stays."""
    return f"https://github.com/{text}" if re.fullmatch(r"\w[\w-]*/[\w.-]+(#.*)?", text) else text


def canonical_source(text: str | os.PathLike[str]) -> str:
    """What `Plugin.source` holds for this SOURCE: a real absolute path, or a git URL without credentials."""
    if isinstance(text, str) and text.startswith((MARKETPLACE_PREFIX, SERVER_PREFIX)):
        return readable(text)
    git = git_source(text) if isinstance(text, str) else None
    return readable(str(git or real_path(text)))


def real_path(text: str | os.PathLike[str], base: Path = Path()) -> Path:
    if not os.fspath(text) or "\0" in os.fspath(text):
        raise InvalidInput("A source must be a folder, a file, a git URL or the name of an installed plugin.")
    return Path(os.path.realpath(base / os.path.expanduser(text)))


def shown_source(text: str) -> str:
    """A SOURCE as it was typed, but a git URL without its credentials."""
    return readable(re.sub(_CREDENTIALS, r"\1\2", text))
