"""Fetches the package that a marketplace, a registry or a URL names. Nothing of it runs, and every function blocks."""

import posixpath
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from plugbox.errors import FetchFailed, PluginNotFound
from plugbox.plugins.findings import quoted
from plugbox.plugins.formats.documents import read_json_file
from plugbox.plugins.formats.marketplace import CatalogueEntry
from plugbox.plugins.formats.server_json import RegistryPackage, registry_server
from plugbox.plugins.layouts import REGISTRY_FILE
from plugbox.plugins.marketplaces.known import Marketplace, ask_registry, kept_commits
from plugbox.plugins.packages.archives.reading import read_archive
from plugbox.plugins.packages.folder import read_folder
from plugbox.plugins.packages.git import read_commit
from plugbox.plugins.packages.paths import SOURCE_GROWTH
from plugbox.plugins.packages.sources import GitSource, git_source, github_url, is_local, shown_source
from plugbox.plugins.packages.spool import scratch_folder
from plugbox.plugins.packages.tree import Tree, one_file
from plugbox.settings import Settings

_NPM_SECONDS = 900


class _Elsewhere(Struct, frozen=True):
    """The `source` of an entry whose package is outside its marketplace. The field `source` is its kind."""

    source: str
    url: str = ""
    repo: str = ""
    path: str = ""
    ref: str = ""
    sha: str = ""
    sha256: str | None = None
    package: str = ""
    version: str = "latest"
    registry: str = ""


def fetch_listed(marketplace: Marketplace, name: str, settings: Settings) -> tuple[Tree, str]:
    """The package of a marketplace's plugin, at the commit that is pinned, and the plugin's name there."""
    if marketplace.kind == "registry":
        entry = ask_registry(marketplace.source, f"/{quote(name, safe='')}/versions/latest", settings)
        return registry_package(entry, marketplace.source, settings), ""
    catalogue = marketplace.catalogue(settings.limits)
    if not (listed := catalogue.entries.get(name) or catalogue.entries.get(catalogue.renames.get(name, ""))):
        raise PluginNotFound(f"{marketplace.name} has no plugin named {quoted(name)}; see `plugbox plugins search`.")
    if listed.folder is None:
        return listed.applied_to(_from_elsewhere(listed, marketplace, settings)), listed.name
    return listed.applied_to(_from_within(listed.folder, marketplace, settings)), listed.name


def download_package(
    url: str, settings: Settings, *, origin: str = "/", checksum: str | None = None
) -> tuple[Tree, str]:
    """An archive or a `server.json`, and a name for it. `origin` is the source that named the URL."""
    from plugbox.plugins.packages.download import downloaded

    max_bytes = SOURCE_GROWTH * settings.limits.package_bytes
    with downloaded(url, settings.home, max_bytes, local=is_local(origin), checksum=checksum) as path:
        if unpacked := read_archive(path, settings):
            return unpacked[0], unpacked[1] or posixpath.basename(url).partition(".")[0]
        if checksum is not None:
            raise FetchFailed(f"{shown_source(url)} is not an archive.")
        return registry_package(read_json_file(path, settings.limits), url, settings), ""


def registry_package(entry: object, origin: str, settings: Settings) -> Tree:
    """The package for a `server.json`: the bundle that it names, or else that file alone."""
    server = registry_server(entry)
    if isinstance(chosen := server.choice(), RegistryPackage) and chosen.registry_type == "mcpb":
        if not chosen.file_sha256:
            raise FetchFailed(f"The bundle of {quoted(server.name)} has no fileSha256 to check it by.")
        return download_package(chosen.identifier, settings, origin=origin, checksum=chosen.file_sha256)[0]
    return one_file(REGISTRY_FILE, msgspec.json.format(msgspec.json.encode(server)))


def _from_within(folder: str, marketplace: Marketplace, settings: Settings) -> Tree:
    if git := git_source(marketplace.source) if marketplace.kind == "git" else None:
        folder = posixpath.join(git.folder, folder).rstrip("/")
        return read_commit(replace(git, ref=marketplace.commit, folder=folder), settings, kept_commits(settings.home))
    path = Path(marketplace.source, folder.replace("\0", "")).resolve()
    if marketplace.kind != "folder" or not path.is_dir() or not path.is_relative_to(marketplace.source):
        raise PluginNotFound(f"{quoted(folder)} is not a folder within {marketplace.source}.")
    return read_folder(path, settings)


def _from_elsewhere(entry: CatalogueEntry, marketplace: Marketplace, settings: Settings) -> Tree:
    given, shown = entry.fields.get("source"), f"{entry.name}@{marketplace.name}"
    try:
        place = _Elsewhere("url", given) if isinstance(given, str) else msgspec.convert(given, _Elsewhere)
    except msgspec.ValidationError as error:
        raise FetchFailed(f"The source of {shown} is not valid: {error}.") from None
    if place.source in ("github", "url", "git", "git-subdir"):
        return read_commit(_pinned(place, marketplace.source, shown), settings)
    if place.source == "archive":
        return download_package(place.url, settings, origin=marketplace.source, checksum=place.sha256)[0]
    if place.source == "npm":
        return _from_npm(place, marketplace.source, settings)
    why = "Plugbox never runs one on this machine" if place.source == "command" else "that kind is unknown"
    raise FetchFailed(f"The source of {shown} is of the kind {quoted(place.source)}, and {why}.")


def _pinned(place: _Elsewhere, origin: str, shown: str) -> GitSource:
    if place.sha and not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", place.sha):
        raise FetchFailed(f"The sha of {shown} is not a whole commit id.")
    url = github_url(place.repo or place.url)
    git = None if re.search("[#\0]", url + place.path) else git_source(f"{url}#{place.sha or place.ref}:{place.path}")
    # A stranger's catalogue must not copy one of this machine's repositories into a sandbox.
    if not git or (is_local(git.url) and not is_local(origin)):
        raise FetchFailed(f"The source of {shown} is neither a folder of its marketplace nor a remote repository.")
    return git


def _from_npm(place: _Elsewhere, origin: str, settings: Settings) -> Tree:
    """npm knows the user's registries and logins, and checks the download. It runs no script for this."""
    from plugbox.plugins.packages.download import check_url

    wanted = f"{place.package}@{place.version}"
    # npm would take other text for a folder, a file or a repository.
    if not re.fullmatch(r"(@\w[\w.-]*/)?\w[\w.-]*@[\w^~<>=*][\w.^~<>=*|+ -]*", wanted) or re.search(
        r"\.t(gz|ar)", wanted
    ):
        raise FetchFailed(f"{quoted(wanted)} is not the name and version of an npm package.")
    if place.registry:
        check_url(place.registry, local=is_local(origin))
    if not shutil.which("npm"):
        raise FetchFailed(f"Fetching {wanted} needs npm, which is not installed.")
    command = ["npm", "pack", "--ignore-scripts", wanted, *[f"--registry={place.registry}"] * bool(place.registry)]
    with tempfile.TemporaryDirectory(prefix="fetch-", dir=scratch_folder(settings.home)) as folder:
        try:
            done = subprocess.run(command, cwd=folder, input=b"", capture_output=True, timeout=_NPM_SECONDS)
        except subprocess.TimeoutExpired:
            raise FetchFailed(f"Cannot fetch {wanted}: npm did not finish in {_NPM_SECONDS} s.") from None
        archive = next(Path(folder).glob("*.tgz"), None)
        if not (unpacked := archive and read_archive(archive, settings)):
            raise FetchFailed(f"Cannot fetch {wanted}: {' '.join(done.stderr.decode(errors='replace').split())[:300]}")
    return unpacked[0]
