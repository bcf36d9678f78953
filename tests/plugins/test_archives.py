import gzip
import json
import os
import subprocess
import tarfile
import tracemalloc
import zipfile
from functools import partial

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from plugbox import Settings
from plugbox.errors import FileTooLarge, PlugboxError, PluginInvalid
from plugbox.plugins.configuration.objects import plugin_object
from plugbox.plugins.loading import load
from plugbox.plugins.packages.spool import Spool
from tests.support.packages import Link, committed, contents, listed, manifest, paths, tarred, whole, write, zipped
from tests.support.sandboxes import with_limits

FILES = whole({"données/a b.bin": bytes(range(256)) * 5000, "empty": "", "bin/link": Link("../empty")})
both = pytest.mark.parametrize("pack", [zipped, tarred])


@pytest.mark.parametrize("top", ["", "./", "demo-1.0/"])
@pytest.mark.parametrize("pack", [zipped, *(partial(tarred, compression=it) for it in ("", "gz", "bz2", "xz"))])
def test_an_archive_gives_the_same_package_as_its_folder(loaded, tmp_path, settings, pack, top):
    litter = dict.fromkeys(["__MACOSX/demo/._a", "._demo-1.0", ".DS_Store", f"{top}skills/._good", f"{top}.git/x"], "")
    archive = pack(tmp_path / "download", {top + path: content for path, content in FILES.items()} | litter)
    plugin, expected = load(archive, settings=settings), loaded(FILES)
    assert (plugin.package.digest, plugin.source) == (expected.package.digest, str(archive))
    assert contents(plugin.package) == contents(expected.package)


def test_what_the_tar_command_packs_loads(tmp_path, settings):
    root = write(tmp_path / "package", whole({"run": "x", f"{'long' * 40}/x": "", ".env": "secret"}))
    (root / "run").chmod(0o755)
    os.link(root / "run", root / "twin")
    subprocess.run(["tar", "czf", tmp_path / "p.tgz", "-C", root, "."], check=True)
    assert load(tmp_path / "p.tgz", settings=settings).package.digest == load(root, settings=settings).package.digest


@pytest.mark.parametrize("form", ["gnu", "pax"])
def test_a_file_with_holes_comes_out_of_a_tar_whole(tmp_path, settings, form):
    root = write(tmp_path / "package", whole({"z-after": "x"}))
    with (root / "holes").open("wb") as file:
        for place in 1 << 20, 3 << 20:
            file.seek(place)
            file.write(b"data")
    subprocess.run(["tar", "czSf", tmp_path / "p.tgz", f"--format={form}", "-C", root, "."], check=True)
    with tarfile.open(tmp_path / "p.tgz") as archive:
        assert archive.getmember("./holes").issparse()
    assert contents(load(tmp_path / "p.tgz", settings=settings).package) == contents(
        load(root, settings=settings).package
    )


def test_a_zip_from_windows_loads(tmp_path, settings):
    archive = zipped(tmp_path / "p.zip", {"demo\\" + path.replace("/", "\\"): it for path, it in whole().items()})
    assert set(paths(load(archive, settings=settings).package.files)) == set(whole())


def test_a_lone_client_folder_is_not_taken_for_a_top_folder(tmp_path, settings):
    assert load(zipped(tmp_path / "p.zip", {".plugin/plugin.json": {"name": "a"}}), settings=settings).name == "a"


@both
@pytest.mark.parametrize(
    "files",
    [
        {"../escaped": "x"},
        {"a/../../escaped": "x"},
        {"/escaped": "x"},
        {"..\\escaped": "x"},
        {"link": Link("..")},
        {"link": Link("/")},
        {"link": Link(".."), "link/escaped": "x"},
        {"./plugin.json": manifest(name="other")},
    ],
    ids=repr,
)
def test_an_archive_that_escapes_or_is_ambiguous_is_refused(tmp_path, settings, pack, files):
    with pytest.raises(PluginInvalid):
        load(pack(tmp_path / "p", whole(files)), settings=settings)
    assert [path.name for path in settings.home.rglob("*")] == ["unpacking"]


@both
@pytest.mark.parametrize("files", [{"bomb": bytes(2 << 20)}, {str(number): "" for number in range(11)}])
def test_an_archive_past_a_limit_is_refused(tmp_path, settings, pack, files):
    with pytest.raises(FileTooLarge):
        load(
            pack(tmp_path / "p", whole(files)), settings=with_limits(settings, package_bytes=1 << 20, package_files=10)
        )


@pytest.mark.parametrize(
    ("name", "kind"), [("x", tarfile.REGTYPE), (".git/x", tarfile.REGTYPE), ("x", tarfile.XHDTYPE), ("x", b"L")]
)
def test_a_huge_size_in_a_header_is_refused_before_any_unpacking(tmp_path, settings, name, kind):
    member = tarfile.TarInfo(name)
    member.size, member.type = 4 << 30, kind
    (tmp_path / "p").write_bytes(gzip.compress(member.tobuf(tarfile.USTAR_FORMAT)))
    with pytest.raises(FileTooLarge):
        load(tmp_path / "p", settings=settings)


@pytest.mark.parametrize("compression", ["", "gz"])
def test_a_tar_past_the_limit_is_refused_before_any_of_it_is_kept(tmp_path, settings, compression, monkeypatch):
    kept, add = [], Spool.add
    monkeypatch.setattr(
        Spool, "add", lambda self, path, *rest, **more: kept.append(path) or add(self, path, *rest, **more)
    )
    small, parts = with_limits(settings, package_bytes=1 << 20), {f"data/{n}": bytes(200_000) for n in range(6)}
    with pytest.raises(FileTooLarge):
        load(tarred(tmp_path / "p", whole(parts), compression=compression), settings=small)
    assert not kept

    left_out = {f".git/{path}": content for path, content in parts.items()}
    plugin = load(tarred(tmp_path / "q", whole(left_out), compression=compression), settings=small)
    assert set(paths(plugin.package.files)) == set(kept) == set(whole())


def test_a_zip_method_with_no_bound_on_memory_is_refused(tmp_path, settings):
    with zipfile.ZipFile(tmp_path / "p.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("plugin.json", "{}")
    with pytest.raises(PluginInvalid, match="Deflate"):
        load(tmp_path / "p.zip", settings=settings)


@pytest.mark.parametrize(
    ("pack", "kept"), [(zipped, -30), (tarred, -4), (partial(tarred, compression=""), 1024), (tarred, 1)]
)
def test_a_download_that_was_cut_off_is_refused(tmp_path, settings, pack, kept):
    archive = pack(tmp_path / "p", whole())
    archive.write_bytes(archive.read_bytes()[:kept])
    with pytest.raises(PluginInvalid):
        load(archive, settings=settings)


@pytest.mark.parametrize("pack", [zipped, tarred, partial(tarred, compression="")])
@examples(max_examples=100)
@given(st.integers(0, 3000), st.integers(0, 255))
def test_a_damaged_archive_loads_or_gets_a_clear_error(tmp_path_factory, pack, place, byte):
    archive = pack(tmp_path_factory.mktemp("damaged") / "p", whole())
    data = bytearray(archive.read_bytes())
    data[place % len(data)] = byte
    archive.write_bytes(data)
    try:
        assert load(archive, settings=Settings(home=archive.parent / "home")).name
    except PlugboxError as error:
        assert error.status in (413, 422)


@pytest.mark.parametrize("pack", [write, zipped, tarred, committed])
def test_a_package_is_not_held_in_memory(tmp_path, settings, pack):
    source = pack(tmp_path / "p", whole({"big": bytes(24 << 20)}))
    tracemalloc.start()
    try:
        package = load(source, settings=settings).package
        assert sum(map(len, package.read(package.by_path["big"]))) == 24 << 20
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()


def test_a_plugin_object_loads_from_a_file(loaded, tmp_path, settings):
    expected = loaded(whole())
    (tmp_path / "object").write_text(json.dumps(plugin_object(expected, files=True)), encoding="utf-8-sig")
    assert load(tmp_path / "object", settings=settings).package.digest == expected.package.digest
    write(tmp_path, {"bare.json": {"files": listed(whole())}})
    assert load(tmp_path / "bare.json", settings=settings).name == "demo"
    with pytest.raises(PluginInvalid, match="not a plugin object"):
        load(tmp_path / "package/plugin.json", settings=settings)
