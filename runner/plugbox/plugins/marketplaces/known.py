"""The marketplaces that the operator has added, each in a file of its own. Every function blocks."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlencode, urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from plugbox.errors import FetchFailed, InvalidInput, PlugboxError, PluginConflict, PluginNotFound, StateError
from plugbox.log import log
from plugbox.plugins.findings import quoted
from plugbox.plugins.formats.documents import Document
from plugbox.plugins.formats.manifest import derived_name, is_plugin_name
from plugbox.plugins.formats.marketplace import Catalogue, CatalogueEntry, read_catalogue
from plugbox.plugins.formats.server_json import RegistryServer, registry_server
from plugbox.plugins.layouts import MARKETPLACE_FILES
from plugbox.plugins.packages.sources import (
    MARKETPLACE_PREFIX,
    git_source,
    github_url,
    is_download,
    real_path,
    shown_source,
)
from plugbox.settings import Limits, Settings
from plugbox.state import private_folder, replacing, using_state

_CATALOGUE_BYTES = 8 << 20
#: How many folders above a package its marketplace may be.
_MAX_LEVELS = 4


class Marketplace(Struct, frozen=True, kw_only=True):
    """Where a catalogue is. That of a repository or a URL is kept as it was last fetched; the others are read live."""

    name: str
    #: In canonical form.
    source: str
    kind: Literal["folder", "git", "url", "registry"]
    #: The commit from which plugins within the repository are installed.
    commit: str = ""
    text: str = ""

    def source_of(self, plugin: str) -> str:
        """It names the marketplace by its source, since a marketplace picks its own name."""
        return f"{MARKETPLACE_PREFIX}{plugin}@{self.source}"

    def catalogue(self, limits: Limits) -> Catalogue:
        if self.kind == "folder":
            return _folder_catalogue(Path(self.source), limits)
        return _parsed("marketplace.json", self.text.encode(), limits)


def add(source: str, settings: Settings, *, name: str | None = None) -> Marketplace:
    """Fetch a marketplace and remember it. One that is known under the same name and source is updated."""
    marketplace = _fetched(source, settings)
    listed = "" if marketplace.kind == "registry" else marketplace.catalogue(settings.limits).name
    place = urlsplit(source).hostname if marketplace.kind == "registry" else os.path.basename(marketplace.source)
    name = name or derived_name(listed) or derived_name(place or "")
    if not is_plugin_name(name):
        raise InvalidInput(f"{quoted(name)} cannot name a marketplace; give --name, with a-z, 0-9, '-' and '.'.")
    if (old := _read(settings.home, name)) and old.source != marketplace.source:
        message = f"A marketplace named {name} is added from {old.source}; remove it, or give this one a --name."
        raise PluginConflict(message, component="marketplace", name=name, between=[old.source, marketplace.source])
    return _write(replace(marketplace, name=name), settings.home)


def update(marketplace: Marketplace, settings: Settings) -> Marketplace:
    fresh = replace(_fetched(marketplace.source, settings), name=marketplace.name)
    if fresh.kind != "registry":
        fresh.catalogue(settings.limits)  # A broken catalogue does not replace a good one.
    return _write(fresh, settings.home)


def remove(name: str, home: Path) -> None:
    if not (is_plugin_name(name) and _path(home, name).exists()):
        raise _unknown(name)
    with using_state():
        _path(home, name).unlink()
    _delete_unused_commits(home)


def kept_commits(home: Path) -> Path:
    """Each marketplace's commit stays here as it was fetched, so that its plugins need no download of their own."""
    return home / "marketplaces" / "commits-v1"


def named(name: str, home: Path) -> Marketplace:
    if not (marketplace := _read(home, name)):
        raise _unknown(name)
    return marketplace


def all_marketplaces(home: Path) -> Iterator[Marketplace]:
    for path in sorted(_path(home, "").parent.glob("*.json")):
        try:
            yield named(path.stem, home)
        except PlugboxError as error:
            log.warning(error.message)


def find_listed(text: str, settings: Settings, *, required: bool) -> tuple[Marketplace, str] | None:
    """The marketplace and the plugin's name in `NAME@MARKETPLACE`, or in the canonical form of that."""
    if text.startswith(MARKETPLACE_PREFIX):
        for marketplace in all_marketplaces(settings.home):
            if text.endswith(suffix := f"@{marketplace.source}"):
                return marketplace, text.removeprefix(MARKETPLACE_PREFIX).removesuffix(suffix)
        raise PluginNotFound(f"The marketplace of {text} is not added; see `plugbox marketplaces add`.")
    plugin, _, name = text.rpartition("@")
    if plugin and not plugin.startswith(("/", ".", "~")) and is_plugin_name(name):
        if found := _read(settings.home, name):
            return found, plugin
        if required:
            raise _unknown(name)
    return None


def search(marketplace: Marketplace, text: str, settings: Settings) -> list[CatalogueEntry]:
    """The entries that have each word of `text`. Those with it in their names come first."""
    if marketplace.kind == "registry":
        answer = ask_registry(marketplace.source, "?" + urlencode({"search": text, "version": "latest"}), settings)
        return [CatalogueEntry(it.name, {"description": it.description}, None) for it in _registry_servers(answer)]
    words = text.casefold().split()

    def matches(*texts: object) -> bool:
        return all(any(word in str(it).casefold() for it in texts if it) for word in words)

    entries = marketplace.catalogue(settings.limits).entries.values()
    fields = ("name", "displayName", "description", "category", "keywords", "tags")
    return sorted((it for it in entries if matches(*map(it.fields.get, fields))), key=lambda it: not matches(it.name))


def ask_registry(registry: str, path: str, settings: Settings) -> Any:
    url = f"{registry}/v0.1/servers{path}"
    return Document(url, _download(url, settings), settings.limits).value


def enclosing_entry(folder: Path, limits: Limits) -> CatalogueEntry | None:
    """The one entry for `folder` in a marketplace above it. Another user's folder, such as /tmp, does not count."""
    for root in folder.parents[:_MAX_LEVELS]:
        with suppress(PlugboxError, OSError):
            if (status := root.stat()).st_uid != folder.stat().st_uid or status.st_mode & 0o002:
                return None
            relative = folder.relative_to(root).as_posix()
            found = [it for it in _folder_catalogue(root, limits).entries.values() if it.folder == relative]
            return found[0] if len(found) == 1 else None
    return None


def _fetched(source: str, settings: Settings) -> Marketplace:
    from plugbox.plugins.packages.git import read_first_file

    def stored(data: bytes) -> str:
        return Document("marketplace.json", data, settings.limits).text

    if is_download(source):
        return Marketplace(name="", source=shown_source(source), kind="url", text=stored(_download(source, settings)))
    if not git_source(source) and not os.path.exists(os.path.expanduser(source)):
        source = github_url(source)
    if not (git := git_source(source)):
        return Marketplace(name="", source=str(real_path(source)), kind="folder")
    try:
        commit, data = read_first_file(git, MARKETPLACE_FILES, _CATALOGUE_BYTES, settings, kept_commits(settings.home))
    except FetchFailed:
        registry = re.sub(r"/v0(\.\d+)?(/servers)?$", "", str(git))
        with suppress(PlugboxError):
            _registry_servers(ask_registry(registry, "?limit=1", settings))
            return Marketplace(name="", source=registry, kind="registry")
        raise
    return Marketplace(name="", source=str(git), kind="git", commit=commit, text=stored(data))


def _registry_servers(answer: object) -> list[RegistryServer]:
    if not isinstance(answer, dict) or not isinstance(answer.get("servers"), list):
        raise FetchFailed("The answer is not that of an MCP registry.")
    servers = []
    for entry in answer["servers"]:
        with suppress(PlugboxError):  # Anyone can publish, and one bad entry must not hide the others.
            servers.append(registry_server(entry))
    return servers


def _download(url: str, settings: Settings) -> bytes:
    from plugbox.plugins.packages.download import downloaded

    with downloaded(url, settings.home, _CATALOGUE_BYTES, local=True) as path:
        return path.read_bytes()


def _folder_catalogue(root: Path, limits: Limits) -> Catalogue:
    if not (path := next((path for path in MARKETPLACE_FILES if (root / path).is_file()), None)):
        raise PluginNotFound(f"{root} is not a folder with one of these files: {', '.join(MARKETPLACE_FILES)}.")
    with (root / path).open("rb") as file:
        if len(data := file.read(_CATALOGUE_BYTES + 1)) > _CATALOGUE_BYTES:
            raise InvalidInput(f"{root / path} has over {_CATALOGUE_BYTES:,} bytes.")
    return _parsed(path, data, limits)


@lru_cache(maxsize=4)
def _parsed(path: str, data: bytes, limits: Limits) -> Catalogue:
    """A command that installs, checks or updates many plugins asks for their catalogue once for each."""
    return read_catalogue(Document(path, data, limits))


def _path(home: Path, name: str) -> Path:
    return home / "marketplaces" / "v1" / f"{name}.json"


def _read(home: Path, name: str) -> Marketplace | None:
    with using_state(), suppress(FileNotFoundError):
        try:
            return (
                msgspec.json.decode(_path(home, name).read_bytes(), type=Marketplace) if is_plugin_name(name) else None
            )
        except (msgspec.DecodeError, UnicodeError):
            fix = f"run `plugbox marketplaces remove {name}`, and add it again"
            raise StateError(f"The record of the marketplace {name} is damaged; {fix}.") from None
    return None


def _write(marketplace: Marketplace, home: Path) -> Marketplace:
    path = _path(home, marketplace.name)
    with using_state(), replacing(private_folder(path.parent) / path.name) as file:
        file.write(msgspec.json.encode(marketplace))
    _delete_unused_commits(home)
    return marketplace


def _delete_unused_commits(home: Path) -> None:
    if kept := list(kept_commits(home).glob("*")):
        used = {marketplace.commit for marketplace in all_marketplaces(home)}
        for folder in kept:
            if folder.name not in used:
                shutil.rmtree(folder, ignore_errors=True)


def _unknown(name: str) -> PluginNotFound:
    return PluginNotFound(f"No marketplace named {quoted(name)} is added; see `plugbox marketplaces list`.")
