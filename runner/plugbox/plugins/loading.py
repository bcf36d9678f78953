"""Loading a plugin from wherever the operator has it. Nothing of the package runs."""

import os
from pathlib import Path

from msgspec.structs import replace

from plugbox.errors import InvalidInput, PluginNotFound
from plugbox.log import log
from plugbox.plugins.findings import Violation
from plugbox.plugins.formats.detection import omission_warnings, read_plugin
from plugbox.plugins.formats.documents import read_json_file
from plugbox.plugins.formats.manifest import is_plugin_name
from plugbox.plugins.formats.skills import standalone_skill
from plugbox.plugins.installed.records import read_records
from plugbox.plugins.model import Finding, Plugin, Skill
from plugbox.plugins.packages.folder import read_folder
from plugbox.plugins.packages.paths import readable
from plugbox.plugins.packages.sources import canonical_source, git_source, real_path
from plugbox.settings import Limits, Settings


def load(
    source: str | os.PathLike[str], *, strict: bool = False, settings: Settings | None = None, base: Path = Path()
) -> Plugin:
    """Load a folder, a zip or tar file, a plugin object as JSON, a git URL, or an installed plugin. This blocks.

    With `strict`, only Agent Plugins is taken. A relative path starts from `base`.
    """
    settings = settings or Settings.load()
    if isinstance(source, str) and (git := git_source(source)):
        from plugbox.plugins.packages.git import read_commit

        return replace(read_plugin(read_commit(git, settings), settings.limits, strict=strict), source=str(git))
    path = real_path(source, base)
    if isinstance(source, str) and is_plugin_name(source) and (record := read_records(settings.home).get(source)):
        # A sandbox may have made a folder of this name. So the installed plugin wins, unless it came from there.
        exists = os.path.exists(path)
        if not (exists and record.source == str(path)):
            from plugbox.plugins.installed.installation import load_installed

            if exists:
                log.warning(f"Using the installed plugin {source}; write ./{source} for the one in this folder.")
            return replace(load_installed(source, record, settings, strict=strict), enabled=True)
    if os.path.isdir(path):
        plugin = read_plugin(read_folder(path, settings), settings.limits, strict=strict)
    elif os.path.isfile(path):
        plugin = _load_file(path, strict, settings)
    elif os.path.exists(base / source):
        raise InvalidInput(f"{readable(os.fspath(source))} is a pipe or a device. Save the package to a file first.")
    else:
        raise PluginNotFound(f"There is no folder, file or installed plugin named {readable(os.fspath(source))}.")
    return replace(plugin, source=canonical_source(path))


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


def _load_file(path: Path, strict: bool, settings: Settings) -> Plugin:
    from plugbox.plugins.configuration.objects import parse_plugin
    from plugbox.plugins.packages.archives.reading import read_archive
    from plugbox.plugins.packages.store import Store

    if tree := read_archive(path, settings):
        return read_plugin(tree, settings.limits, strict=strict)
    value = read_json_file(path, settings.limits)
    if not isinstance(value, dict) or not value.keys() & {"files", "blob"}:
        reason = "It is not a plugin object with files; for a package on disk, name its folder."
        raise Violation(Finding(readable(path.name), reason, rule="UHP Plugins §2", fix="Name the package's folder."))
    store = None if value.get("files") else Store(settings)
    return parse_plugin(value, limits=settings.limits, store=store, strict=strict)
