"""The members of a zip file."""

import os
import stat
import zipfile
from typing import IO

from plugbox.plugins.packages.archives.members import LimitedReader, member_path, refusal
from plugbox.plugins.packages.listing import LINK_BYTES, Listing
from plugbox.plugins.packages.paths import SOURCE_GROWTH
from plugbox.plugins.packages.spool import Spool
from plugbox.plugins.packages.tree import PIECE_BYTES
from plugbox.settings import Limits

#: What the index may take for each file that a package may have.
_INDEX_BYTES = 512


def read_zip(file: IO[bytes], listing: Listing, spool: Spool, limits: Limits) -> None:
    reader = LimitedReader(file, PIECE_BYTES + _INDEX_BYTES * limits.package_files, limits)
    # macOS and Info-ZIP write UTF-8 names without the flag that says so.
    with zipfile.ZipFile(reader, metadata_encoding="utf-8") as archive:
        members = {}
        for member in archive.infolist():
            name = member.filename.replace("\\", "/")  # As Windows PowerShell writes them.
            if (path := member_path(name, listing)) is None:
                continue
            if name.endswith("/"):
                listing.add_folder(path)
            elif member.flag_bits & 1:
                raise refusal(path, "It is encrypted.")
            elif member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                # The library unpacks the other methods with no bound on memory.
                raise refusal(path, "It is compressed by another method than Deflate.")
            else:
                listing.admit(path, member.file_size)
                members[path] = member
        reader.allowance += SOURCE_GROWTH * limits.package_bytes
        for path, member in members.items():
            mode = member.external_attr >> 16
            executable = bool(mode & stat.S_IXUSR)
            with archive.open(member) as source:
                if stat.S_ISLNK(mode):
                    listing.links[path] = os.fsdecode(source.read(LINK_BYTES))
                else:
                    listing.files[path] = spool.add(path, source, member.file_size, executable=executable)
