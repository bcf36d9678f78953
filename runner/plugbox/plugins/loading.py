"""Loading a plugin from wherever the operator has it. Nothing of the package runs."""

import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from plugbox.errors import InvalidInput, PluginNotFound
from plugbox.plugins.documents import Document
from plugbox.plugins.folder import read_folder
from plugbox.plugins.formats import omission_warnings, read_plugin
from plugbox.plugins.model import Plugin, Skill
from plugbox.plugins.paths import readable, too_large
from plugbox.plugins.skills import own_skill
from plugbox.plugins.sources import canonical_source, real_path
from plugbox.settings import Limits, Settings

__all__ = ["canonical_source", "load", "load_files", "load_skill"]


def load(
    source: str | os.PathLike[str], *, strict: bool = False, settings: Settings | None = None, base: Path = Path()
) -> Plugin:
    """Load a folder, a zip or tar file, a plugin object as JSON, a git URL, or an installed plugin. This blocks.

    With `strict`, only Agent Plugins is taken. A relative path starts from `base`.
    """
    settings = settings or Settings.load()
    path = real_path(source, base)
    if not path.is_dir():
        raise PluginNotFound(f"There is no folder {source}.")
    return replace(read_plugin(read_folder(path, settings), settings.limits, strict=strict), source=str(path))


def load_files(files: object, *, strict: bool = True, limits: Limits | None = None) -> Plugin:
    """Load a UHP file list. This blocks."""
    from plugbox.plugins.filelist import read_file_list

    limits = limits or Limits()
    return read_plugin(read_file_list(files, limits), limits, strict=strict)


def load_skill(folder: str | os.PathLike[str], *, settings: Settings | None = None, base: Path = Path()) -> Skill:
    """Load a skill that belongs to no plugin, for `Configuration.skills`. This blocks."""
    settings = settings or Settings.load()
    path = real_path(folder, base)
    if not os.path.isdir(path):
        raise PluginNotFound(f"There is no folder {folder}.")
    tree = read_folder(path, settings)
    skill = own_skill(path.name, tree, settings.limits)
    omitted = (replace(it, path=f"skills/{skill.name}/{it.path}") for it in omission_warnings(tree, set()))
    return replace(skill, warnings=(*skill.warnings, *omitted))


def read_json(path: Path, limits: Limits) -> Any:
    """A JSON file that the operator names, which may hold whole packages. Raises `Violation` if it is not JSON."""
    # Base64 makes a package a third larger, and escapes in text add some more.
    max_bytes = 2 * limits.package_bytes
    try:
        with path.open("rb") as file:
            oversized = os.fstat(file.fileno()).st_size > max_bytes
            data = b"" if oversized else file.read(max_bytes + 1)
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    if oversized or len(data) > max_bytes:
        raise too_large(limits)
    return Document(readable(path.name), data, limits).value
