import os

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from msgspec.structs import replace

from plugbox import Settings
from plugbox.errors import FileTooLarge, PluginInvalid, PluginNotFound
from plugbox.plugins.loading import canonical_source, load
from plugbox.plugins.packages.tree import PIECE_BYTES
from tests.support.packages import Link, contents, paths, tarred, whole, write
from tests.support.sandboxes import with_limits


def test_the_source_has_one_spelling(tmp_path, settings, monkeypatch):
    root = write(tmp_path / "Мои plugins", whole())
    write(tmp_path, {"alias": Link(root)})
    monkeypatch.chdir(tmp_path)
    for spelling in ("alias", "./Мои plugins/", root):
        assert load(spelling, settings=settings).source == canonical_source(spelling) == str(root)
    with pytest.raises(PluginNotFound):
        load("missing", settings=settings)


def test_an_authors_own_files_are_left_out(loaded):
    own = dict.fromkeys([".git/config", ".venv/x", ".env", "server/.env.local", ".DS_Store"], "secret")
    plugin = loaded(whole(own | {".env.example": "", "copy": Link(".env")}))
    assert set(paths(plugin.package.files)) == {*whole(), ".env.example"}
    assert paths(plugin.warnings) == [".env", "copy", "server/.env.local"]


def test_the_state_folder_is_left_out(tmp_path, settings):
    write(tmp_path, whole({"state/token": "secret", "peek": Link("state/token")}))
    plugin = load(tmp_path, settings=replace(settings, home=tmp_path / "state"))
    assert set(paths(plugin.package.files)) == set(whole())


def test_links_inside_are_kept_and_others_denied(loaded, tmp_path):
    write(tmp_path, {"secret": "secret"})
    inside = {"a": Link("lib/x"), "b": Link("a"), "c": Link(tmp_path / "package/lib/x"), "d": Link("lib")}
    denied = {"lib/up": Link(".."), "out": Link("../secret"), "self": Link("self"), "void": Link("nothing")}
    plugin = loaded(whole({"lib/x": "x", **inside, **denied}))
    assert {it.path: it.link for it in plugin.package.files if it.link} == dict.fromkeys([*"abc", "d/x"], "lib/x")
    assert contents(plugin.package)["d/x"] == b"x"
    assert paths(plugin.warnings) == ["d/up", *denied]


def test_a_long_chain_of_links_ends(loaded):
    plugin = loaded(whole({f"l{n}": Link(f"l{n + 1}") for n in range(1100)} | {"l1100": "x"}))
    assert "l0" in paths(plugin.warnings) and "l1099" in paths(plugin.package.files)


def test_links_that_multiply_are_refused(loaded):
    links = {f"d{n}/{name}": Link(f"../d{n + 1}") for n in range(40) for name in "ab"}
    with pytest.raises(FileTooLarge):
        loaded(whole(links | {"d40/x": ""}))


def test_what_is_no_regular_file_or_has_no_text_name_is_left_out(loaded, tmp_path):
    root = write(tmp_path / "package", {os.fsdecode(b"caf\xe9"): ""})
    os.mkfifo(root / "pipe")
    assert paths(loaded(whole()).warnings) == ["caf\\udce9", "pipe"]


def swap_folder(root):
    (root / "lib").rename(root / "old")
    (root / "lib").symlink_to("../outside/lib")


def swap_root(root):
    root.rename(root.with_name("old"))
    root.symlink_to("outside")


def swap_file(root):
    (root / "lib/x").unlink()
    (root / "lib/x").symlink_to("../../outside/lib/x")


def swap_for_fifo(root):
    (root / "lib/x").unlink()
    os.mkfifo(root / "lib/x")


def rewrite(root):
    (root / "lib/x").write_bytes(b"b" + b"a" * PIECE_BYTES)


def truncate(root):
    os.truncate(root / "lib/x", 5)


@pytest.mark.parametrize("change", [swap_folder, swap_root, swap_file, swap_for_fifo, rewrite, truncate])
def test_a_change_after_loading_yields_no_byte(loaded, tmp_path, change):
    data = b"a" * (PIECE_BYTES + 1)
    write(tmp_path, {"outside/lib/x": data})  # The same bytes, so that only the way there is wrong.
    package = loaded(whole({"lib/x": data})).package
    assert contents(package)["lib/x"] == data
    change(tmp_path / "package")
    with pytest.raises(PluginInvalid, match=r"^lib/x") as refusal:
        next(package.read(package.by_path["lib/x"]))
    assert str(tmp_path) not in str(refusal.value.envelope())


@pytest.mark.parametrize(
    ("files", "limit", "key"),
    [
        ({"big": "x" * 5000}, {"package_bytes": 5000}, "max_bytes"),
        ({"big": "x" * 3000, "twin": Link("big")}, {"package_bytes": 5000}, "max_bytes"),
        ({"a": "", "b": ""}, {"package_files": 4}, "max_files"),
        ({"a/b/c/d/e/": ""}, {"package_files": 4}, "max_files"),
        ({"a/b/c/x": ""}, {"package_depth": 2}, "max_depth"),
    ],
)
def test_a_package_past_a_limit_is_refused(tmp_path, settings, files, limit, key):
    root = write(tmp_path, whole(files))
    with pytest.raises(FileTooLarge) as refusal:
        load(root, settings=with_limits(settings, **limit))
    assert [refusal.value.detail[key]] == list(limit.values())


def test_a_package_at_the_limits_loads(tmp_path, settings):
    size = sum(map(len, contents(load(write(tmp_path, whole()), settings=settings).package).values()))
    assert load(tmp_path, settings=with_limits(settings, package_bytes=size, package_files=3, package_depth=2)).skills


def test_a_huge_file_is_refused_unread(loaded, tmp_path):
    os.truncate(write(tmp_path / "package", {"huge": ""}) / "huge", 1 << 40)
    with pytest.raises(FileTooLarge):
        loaded(whole())


def test_the_digest_follows_bytes_paths_and_modes(tmp_path, settings):
    def digest(folder):
        return load(folder, settings=settings).package.digest

    variants = [{"a": "1"}, {"a": "1"}, {"a": "2"}, {"b": "1"}, {"a": "1"}]
    folders = [write(tmp_path / str(number), whole(files)) for number, files in enumerate(variants)]
    (folders[-1] / "a").chmod(0o755)
    assert digest(folders[0]) == digest(folders[1])
    assert len(set(map(digest, folders))) == 4


TARGETS = st.lists(st.sampled_from(["..", ".", "d", "f", "l", "m"]), min_size=1, max_size=4).map("/".join)


@examples(max_examples=60)
@given(st.fixed_dictionaries(dict.fromkeys(["l", "d/l", "d/m"], TARGETS.map(Link))))
def test_a_link_never_shows_a_file_from_outside(tmp_path_factory, links):
    folder = write(tmp_path_factory.mktemp("links"), {"f": "outside", "d/f": "outside"})
    files = whole({"f": "top", "d/f": "inner", **links})
    root = write(folder / "package", files)
    for source in (root, tarred(folder / "package.tgz", files)):
        try:
            found = contents(load(source, settings=Settings(home=folder / "home")).package)
        except PluginInvalid:
            assert source != root
            continue
        assert b"outside" not in found.values()
        assert all(data == (root / path).read_bytes() for path, data in found.items() if (root / path).exists())
