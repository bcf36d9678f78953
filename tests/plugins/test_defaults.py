"""Under the default settings no secret leaves, no restriction is lost, and bad input is refused by name."""

import tracemalloc

import pytest

from plugbox import NetworkRequest, Settings, parse_configuration, read_configuration
from plugbox.errors import FileTooLarge, InvalidInput
from plugbox.plugins.loading import load
from tests.support.packages import committed, paths, tarred, whole, write, zipped

SECRETS = [
    ".env.production",
    ".env.development.local",
    "a/.env-prod",
    ".envrc",
    "prod.env",
    ".ENV",
    ".dev.vars",
    ".netrc",
]
TEMPLATES = [".env.example", ".env.local.sample", "example.env", ".env.template", "a/.environment.py", "src/env.js"]


@pytest.mark.parametrize("pack", [write, zipped, tarred, committed])
def test_an_authors_secret_files_are_left_out_with_a_warning(tmp_path, settings, pack):
    plugin = load(pack(tmp_path / "package", whole(dict.fromkeys(SECRETS + TEMPLATES, "KEY=1"))), settings=settings)
    assert sorted(paths(plugin.warnings)) == sorted(SECRETS)
    assert set(paths(plugin.package.files)) == {*whole(), *TEMPLATES}


@pytest.mark.parametrize("stray", ["Thumbs.db", "desktop.ini", "README.txt", "demo/skills/Thumbs.db"])
def test_a_stray_file_beside_the_top_folder_does_not_hide_the_package(tmp_path, settings, stray):
    archive = zipped(tmp_path / "p.zip", {f"demo/{path}": it for path, it in whole().items()} | {stray: "x"})
    assert set(paths(load(archive, settings=settings).package.files)) == set(whole())


@pytest.mark.parametrize(
    ("network", "policy"),
    [
        ({"allowHosts": ["a.example"]}, "allowlist"),
        ({"allowHosts": []}, "allowlist"),
        ({"allowHosts": ["a.example"], "policy": None}, "allowlist"),
        ({"allowHosts": ["a.example"], "policy": "public"}, "public"),
        ({}, "public"),
    ],
)
def test_allowed_hosts_without_a_policy_narrow(network, policy):
    assert parse_configuration({"network": network}, limits=Settings().limits).network.policy == policy


def test_allowed_hosts_without_a_policy_narrow_in_the_library():
    assert NetworkRequest(allow_hosts=("a.example",)) == NetworkRequest("allowlist", ("a.example",))
    assert (NetworkRequest(allow_hosts=()), NetworkRequest()) == (NetworkRequest("allowlist"), NetworkRequest("public"))


@pytest.mark.parametrize("read", [lambda path, settings: load(path, settings=settings), read_configuration])
def test_json_with_millions_of_values_is_refused_before_it_is_decoded(tmp_path, settings, read):
    path = write(tmp_path, {"big.json": '{"files": [' + "{}," * 3_000_000 + "{}]}"}) / "big.json"
    tracemalloc.start()
    try:
        with pytest.raises(FileTooLarge, match="2,000,000 JSON values"):
            read(path, settings)
        assert tracemalloc.get_traced_memory()[1] < 3 * path.stat().st_size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "value", [{"context_servers": {"a": {}}}, {"theme": "dark"}, {"servers": {}}, {"mcpServers": {}}]
)
def test_a_file_that_configures_nothing_is_refused(tmp_path, settings, value):
    with pytest.raises(InvalidInput, match="no server"):
        read_configuration(write(tmp_path, {"c.json": value}) / "c.json", settings)
