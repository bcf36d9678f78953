"""Loading a plugin from wherever the operator has it. Nothing of the package runs."""

import os
import re
from pathlib import Path

from msgspec.structs import replace

from plugbox.errors import InvalidInput, PluginNotFound
from plugbox.log import log
from plugbox.plugins.findings import Violation
from plugbox.plugins.formats.detection import omission_warnings, read_plugin
from plugbox.plugins.formats.documents import read_json_file
from plugbox.plugins.formats.manifest import is_plugin_name
from plugbox.plugins.formats.skills import standalone_skill
from plugbox.plugins.installed.records import read_record
from plugbox.plugins.layouts import MANIFESTS
from plugbox.plugins.model import Finding, Plugin, Skill
from plugbox.plugins.packages.folder import read_folder
from plugbox.plugins.packages.paths import readable
from plugbox.plugins.packages.sources import canonical_source, git_source, is_download, real_path, shown_source
from plugbox.plugins.packages.tree import Tree
from plugbox.settings import Limits, Settings


def load(
    source: str | os.PathLike[str], *, strict: bool = False, settings: Settings | None = None, base: Path = Path()
) -> Plugin:
    """Load a folder, an archive, a JSON file, a URL, `NAME@MARKETPLACE`, or an installed plugin. This blocks.

    With `strict`, only Agent Plugins is taken. A relative path starts from `base`.
    """
    settings = settings or Settings.load()
    if isinstance(source, str) and is_plugin_name(source) and (record := read_record(settings.home, source)):
        # A sandbox may have made a folder of this name. So the installed plugin wins, unless it came from there.
        exists = os.path.exists(path := real_path(source, base))
        if not (exists and record.source == str(path)):
            from plugbox.plugins.installed.installation import load_installed

            if exists:
                log.warning(f"Using the installed plugin {source}; write ./{source} for the one in this folder.")
            return replace(load_installed(source, record, settings, strict=strict), enabled=True)
    return load_source(source, strict=strict, settings=settings, base=base)


def load_source(source: str | os.PathLike[str], *, strict: bool, settings: Settings, base: Path = Path()) -> Plugin:
    """As `load`, but a bare name is a path."""
    text = source if isinstance(source, str) else ""
    if is_download(text):
        from plugbox.plugins.marketplaces.fetching import download_package

        return _read(*download_package(text, settings), shown_source(text), strict, settings)
    if git := git_source(text):
        from plugbox.plugins.packages.git import read_commit

        name = re.split("[/:]", git.folder or git.url.removesuffix(".git"))[-1]
        return _read(read_commit(git, settings), name, str(git), strict, settings)
    path = real_path(source, base)
    if "@" in text:
        from plugbox.plugins.marketplaces.fetching import fetch_listed
        from plugbox.plugins.marketplaces.known import find_listed

        if listed := find_listed(text, settings, required=not os.path.exists(path)):
            marketplace, name = listed
            return _read(*fetch_listed(marketplace, name, settings), marketplace.source_of(name), strict, settings)
    if os.path.isdir(path):
        return _read(_folder(path, strict, settings), path.name, canonical_source(path), strict, settings)
    if os.path.isfile(path):
        return _load_file(path, strict, settings)
    if os.path.exists(base / source):
        raise InvalidInput(f"{readable(os.fspath(source))} is a pipe or a device. Save the package to a file first.")
    raise PluginNotFound(f"There is no folder, file or installed plugin named {readable(os.fspath(source))}.")


def load_files(files: object, *, strict: bool = True, limits: Limits | None = None) -> Plugin:
    """Load a UHP file list. This blocks."""
    from plugbox.plugins.packages.filelist import read_file_list

    limits = limits or Limits()
    return read_plugin(read_file_list(files, limits), limits, strict=strict)


def load_skill(folder: str | os.PathLike[str], *, settings: Settings | None = None, base: Path = Path()) -> Skill:
    """Load a skill that belongs to no plugin, for `Configuration.skills`. This blocks."""
    settings = settings or Settings.load()
    path = real_path(folder, base)
    if not os.path.isdir(path):
        raise PluginNotFound(f"There is no folder {folder}.")
    tree = read_folder(path, settings)
    skill = standalone_skill(path.name, tree, settings.limits)
    omitted = (replace(it, path=f"skills/{skill.name}/{it.path}") for it in omission_warnings(tree, set()))
    return replace(skill, warnings=(*skill.warnings, *omitted))


def _read(tree: Tree, name: str, source: str, strict: bool, settings: Settings) -> Plugin:
    return replace(read_plugin(tree, settings.limits, strict=strict, name=name), source=source)


def _folder(path: Path, strict: bool, settings: Settings) -> Tree:
    """A folder with no manifest of its own may be listed by a marketplace around it."""
    tree = read_folder(path, settings)
    if strict or any(manifest in tree for manifest in MANIFESTS):
        return tree
    from plugbox.plugins.marketplaces.known import enclosing_entry

    entry = enclosing_entry(path, settings.limits)
    return entry.applied_to(tree) if entry else tree


def _load_file(path: Path, strict: bool, settings: Settings) -> Plugin:
    from plugbox.plugins.configuration.objects import parse_plugin
    from plugbox.plugins.formats.server_json import is_registry_entry
    from plugbox.plugins.packages.archives.reading import read_archive
    from plugbox.plugins.packages.store import Store

    source = canonical_source(path)
    if unpacked := read_archive(path, settings):
        return _read(unpacked[0], unpacked[1] or path.name.partition(".")[0], source, strict, settings)
    value = read_json_file(path, settings.limits)
    if is_registry_entry(value):
        from plugbox.plugins.marketplaces.fetching import registry_package

        return _read(registry_package(value, source, settings), "", source, strict, settings)
    if not isinstance(value, dict) or not value.keys() & {"files", "blob"}:
        reason = "It is not a plugin object with files, or a server.json; for a package on disk, name its folder."
        raise Violation(Finding(readable(path.name), reason, rule="UHP Plugins §2", fix="Name the package's folder."))
    store = None if value.get("files") else Store(settings)
    return replace(parse_plugin(value, limits=settings.limits, store=store, strict=strict), source=source)
