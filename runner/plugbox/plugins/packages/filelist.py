"""UHP's file list (UHP Plugins §2.1), to and from a package."""

import binascii
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from plugbox.plugins.packages.listing import Listing
from plugbox.plugins.packages.package import File, Package
from plugbox.plugins.packages.paths import bad_path, checked_path
from plugbox.plugins.packages.tree import Tree, hashed_file, pieces_of
from plugbox.settings.limits import Limits


def read_file_list(files: object, limits: Limits) -> Tree:
    """A package in memory, from the decoded JSON of a `files` field."""
    if not isinstance(files, list):
        raise bad_path("files", "The files must be given as a list.")
    listing = Listing(limits)
    held: dict[str, bytes] = {}

    def contents(file: File) -> Iterator[bytes]:
        return pieces_of(held[file.path])

    for index, entry in enumerate(files):
        if not isinstance(entry, dict) or not isinstance(entry.get("path"), str):
            raise bad_path(f"files[{index}]", "A file must be an object with a path.")
        path = checked_path(entry["path"])
        held[path] = data = _content(path, entry)
        listing.admit(path, len(data))
        listing.files[path] = hashed_file(path, pieces_of(data), executable=entry.get("executable") is True)
    return listing.tree(contents)


def file_entries(package: Package, folder: str = "") -> Iterator[dict[str, str]]:
    """The entries of a file list, one at a time, for all files under `folder`. This blocks."""
    prefix = f"{folder}/" if folder else ""
    for file in package.files:
        if file.path.startswith(prefix):
            yield {"path": file.path.removeprefix(prefix), **_encoded(b"".join(package.read(file)))}


def file_list(package: Package, folder: str = "") -> list[dict[str, str]]:
    return list(file_entries(package, folder))


def _encoded(data: bytes) -> dict[str, str]:
    if b"\0" not in data:
        with suppress(UnicodeDecodeError):
            return {"content": data.decode()}
    return {"content_b64": binascii.b2a_base64(data, newline=False).decode()}


def _content(path: str, entry: dict[str, Any]) -> bytes:
    binary, text = entry.get("content_b64"), entry.get("content")
    if isinstance(binary, str) and (binary or text is None):
        try:
            # The `base64` command wraps its lines.
            return binascii.a2b_base64(binary.replace("\n", "").replace("\r", ""), strict_mode=True)
        except ValueError:
            raise bad_path(path, "Its content_b64 is not valid Base64.") from None
    if not isinstance(text, str):
        raise bad_path(path, "A file needs its text in content, or its bytes in content_b64.")
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise bad_path(path, "Its content is not valid Unicode; send its bytes in content_b64.") from None
