"""Reads a `marketplace.json`, in the dialect of any client."""

import posixpath
from typing import Any

import msgspec
from msgspec import Struct

from plugbox.plugins.findings import Violation
from plugbox.plugins.formats.documents import Document
from plugbox.plugins.formats.manifest import METADATA_FIELDS
from plugbox.plugins.formats.server_rules import contained
from plugbox.plugins.formats.unsupported import UNSUPPORTED_FIELDS
from plugbox.plugins.layouts import BUNDLE_MANIFEST, COMPONENT_FIELDS, ENTRY_FILE, MANIFESTS
from plugbox.plugins.packages.tree import Tree
from plugbox.settings.limits import Limits

_RULE = "Marketplaces"
_MANIFEST_FIELDS = frozenset({"name", *METADATA_FIELDS, *COMPONENT_FIELDS, *UNSUPPORTED_FIELDS})


class CatalogueEntry(Struct, frozen=True):
    """One plugin of a marketplace."""

    name: str
    #: The entry as it is written.
    fields: dict[str, Any]
    #: The package's folder within the marketplace, or None if it is elsewhere.
    folder: str | None

    @property
    def description(self) -> str:
        return str(self.fields.get("description") or "")

    def as_manifest(self) -> bytes:
        manifest = {field: value for field, value in self.fields.items() if field in _MANIFEST_FIELDS}
        return msgspec.json.format(msgspec.json.encode(manifest))

    def applied_to(self, tree: Tree) -> Tree:
        """The package with this entry in it, unless its own manifest says all."""
        brings_parts = any(field in self.fields for field in (*COMPONENT_FIELDS, *UNSUPPORTED_FIELDS))
        has_manifest = any(path in tree for path in MANIFESTS if path != BUNDLE_MANIFEST)
        return tree if has_manifest and not brings_parts else tree.with_file(ENTRY_FILE, self.as_manifest())


class Catalogue(Struct, frozen=True):
    """A marketplace's name and its plugins."""

    name: str
    entries: dict[str, CatalogueEntry]
    #: The present name of each plugin that had another.
    renames: dict[str, str] = {}


def read_catalogue(document: Document) -> Catalogue:
    value = document.value
    if not isinstance(value, dict) or not isinstance(value.get("plugins"), list):
        reason, fix = "A marketplace must be an object with a list named plugins.", "Correct the file."
        raise Violation(document.finding((), reason, _RULE, fix, near=("plugins",)))
    root = value["metadata"].get("pluginRoot") if isinstance(value.get("metadata"), dict) else None
    entries: dict[str, CatalogueEntry] = {}
    for fields in value["plugins"]:
        if isinstance(fields, dict) and isinstance(name := fields.get("name"), str):
            folder = _folder(fields.get("source"), root if isinstance(root, str) else "")
            entries.setdefault(name, CatalogueEntry(name, fields, folder))
    renames = value["renames"] if isinstance(value.get("renames"), dict) else {}
    return Catalogue(str(value.get("name") or ""), entries, {old: str(new) for old, new in renames.items() if new})


def entry_for_root(document: Document, limits: Limits) -> Document:
    """The manifest of a package that has only a marketplace file, which lists the package itself."""
    catalogue = read_catalogue(document)
    own = [entry for entry in catalogue.entries.values() if entry.folder == ""]
    if len(own) != 1:
        reason = f"This is a marketplace of {len(catalogue.entries)} plugins, not one plugin."
        fix = "Run `plugbox marketplaces add SOURCE`, and then `plugbox plugins install NAME@MARKETPLACE`."
        raise Violation(document.finding((), reason, _RULE, fix))
    return Document(document.path, own[0].as_manifest().replace(b"\n", b""), limits)


def _folder(source: object, root: str) -> str | None:
    if isinstance(source, dict) and source.get("source") == "local":
        source = source.get("path")
    if not isinstance(source, str) or source.startswith("/") or "://" in source:
        return None
    return contained(source if source.startswith(".") else posixpath.join(root, source), None)
