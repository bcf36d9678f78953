"""Damaged input for the parsers whose own tests give them only sound input."""

import errno
import io
import posixpath
import tarfile
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from plugbox.errors import PluginInvalid
from plugbox.plugins.packages.paths import checked_path
from plugbox.sandbox.docker.instance import Frames
from plugbox.sandbox.guest import tar

seeded = settings(max_examples=150)
FIELDS = [b"\0", b"\x80", b"\xff", b"-1", b"L", b"K", b"x", b"g", b"7", b"77777777777", b" ", b"nan", b"=", b"\n"]


def archive(format):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as writer:
        for name in "short", "l" * 120:
            (entry := tarfile.TarInfo(name)).size, entry.mtime = 3, 1.5
            writer.addfile(entry, io.BytesIO(b"abc"))
    return file.getvalue()[: 12 * tar.BLOCK]


ARCHIVES = [archive(tarfile.GNU_FORMAT), archive(tarfile.PAX_FORMAT)]
places = st.sampled_from([0, 20, 100, 124, 135, 136, 156, 157, 257, 345]) | st.integers(0, 500)


@seeded
@given(st.sampled_from(ARCHIVES), st.lists(st.tuples(st.integers(0, 7), places, st.sampled_from(FIELDS)), max_size=4))
def test_a_damaged_tar_with_right_checksums_is_read_or_called_bad(sound, damage):
    data = bytearray(sound)
    for block, place, text in damage:
        start = block * tar.BLOCK
        is_header = sound[start + 257 : start + 262] == b"ustar"
        data[start + place : start + place + len(text)] = text
        if is_header:
            data[start + 148 : start + 156] = b" " * 8
            data[start + 148 : start + 156] = b"%06o\0 " % sum(data[start : start + tar.BLOCK])
    source = io.BytesIO(data)
    try:
        for *_, size, _ in tar.entries(source):
            assert size >= 0
            tar.exactly(source, min(size, len(data)))
    except OSError as error:
        assert error.errno == errno.EBADMSG and damage


@seeded
@given(st.lists(st.sampled_from(["/", ".", "..", "\\", "\0", "\ud800", "a", "é" * 128]) | st.text(max_size=2)))
def test_a_package_path_is_refused_or_stays_inside_as_it_is(parts):
    with suppress(PluginInvalid):
        path = checked_path("".join(parts))
        assert posixpath.normpath(f"/root/{path}") == f"/root/{path}"
        assert b"\0" not in path.encode() and max(map(len, path.encode().split(b"/"))) <= 255


@seeded
@given(st.lists(st.sampled_from([b"\0", b"\0\0\0", b"\1", b"\2"]) | st.binary(max_size=9)))
def test_any_bytes_from_an_engine_read_the_same_however_they_are_cut(pieces):
    whole, cut = Frames(), Frames()
    assert whole.feed(b"".join(pieces)) == b"".join(map(cut.feed, pieces))
    assert whole.stderr == cut.stderr
