"""From an archive of either kind to a package's files."""

import lzma
import os
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import cast

from isal import isal_zlib

from plugbox.plugins.layouts import COMPONENT_PATHS, MANIFESTS, MARKETPLACE_FILES
from plugbox.plugins.packages.archives.members import refusal
from plugbox.plugins.packages.archives.tar import is_tar, read_tar
from plugbox.plugins.packages.archives.zip import read_zip
from plugbox.plugins.packages.listing import Listing
from plugbox.plugins.packages.paths import leaving_root
from plugbox.plugins.packages.spool import Spool
from plugbox.plugins.packages.tree import Tree
from plugbox.settings import Settings

_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    RecursionError,
    NotImplementedError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    cast(type[Exception], isal_zlib.error),  # Its stub calls the class an instance.
    lzma.LZMAError,
)


def read_archive(path: Path, settings: Settings) -> tuple[Tree, str] | None:
    """The package, and the top folder that was removed. None if the file starts like JSON, whatever its name."""
    listing = Listing(settings.limits)
    try:
        # Without waiting, should the file have been swapped for a FIFO.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            head = file.peek(tarfile.BLOCKSIZE)
            if is_tar(head):
                read_tar(file, head, listing, spool := Spool(settings.home), settings.limits)
            elif head.startswith((b"PK\3\4", b"PK\5\6")):
                read_zip(file, listing, spool := Spool(settings.home), settings.limits)
            elif path.suffix == ".json" or head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
                return None
            else:
                raise refusal(path.name, "It is not a zip file, a tar file or JSON.")
    except UnicodeDecodeError:
        raise refusal(path.name, "The names in it are not UTF-8.") from None
    except _DAMAGE as error:
        raise refusal(path.name, f"It cannot be unpacked: {getattr(error, 'strerror', None) or error}.") from None
    top = _top_folder(listing)
    tree = (listing.within(top) if top else listing).tree(spool.finish())
    if escape := next((link for link, why in tree.omitted.items() if why == "outside"), None):
        raise leaving_root(escape)
    return tree, top


def _top_folder(listing: Listing) -> str:
    paths = {*listing.files, *listing.links}
    tops = {folder for folder in listing.folders if "/" not in folder}
    if len(tops) != 1 or not paths.isdisjoint((*MANIFESTS, *MARKETPLACE_FILES)):
        return ""
    [top] = tops
    has_manifest = any(f"{top}/{manifest}" in paths for manifest in MANIFESTS)
    is_part = not (paths | tops).isdisjoint(COMPONENT_PATHS)
    return top if has_manifest or (all("/" in path for path in paths) and not is_part) else ""
