import pytest

from plugbox.plugins.configuration.objects import plugin_object
from plugbox.plugins.formats.mcp_json import MCP_SCHEMA
from tests.support.packages import HTTP, STDIO, Link, manifest, mcp, names, paths, whole, write

BAD_COMMANDS = ["", "/bin/sh", "../bin/server", "bin/server", "./../x", "node server.js", "${PLUGIN_ROOT}/x", "..", 1]
BAD_COMMANDS += ["./out/x", "./chain", "./chain/../x", "./a\0"]
BAD_CWDS = ["../x", "data", ".", "", "/tmp", "./..", "${PLUGIN_ROOT}/../x", "${PLUGIN_DATA}/..", "${PLUGIN_ROOT}x"]
BAD_CWDS += ["./out", "${PLUGIN_ROOT}/chain/x", "./a/../../package", None]
BAD_URLS = [
    "/mcp",
    "",
    "https://",
    "https://u:p@example.com",
    "https://@example.com",
    "https://example.com/#",
    "ws://a",
]
BAD_URLS += ["http://example.com", "http://localhost.example.com", "http://10.0.0.1", "https://a:x/", "https://a/\n"]
BAD_HEADERS = [{"A": 1}, {"A B": "c"}, {"": "c"}, {"A": "b\r\nC: d"}, {"A": "☃"}, {"A": "1", "a": "2"}, []]
INVALID = [
    "node",
    {"command": "node"},
    {"type": "stdio"},
    {"type": "sse"},
    {"type": ["stdio"], "command": "node"},
    HTTP | {"type": "http"},
    HTTP | {"command": "node"},
    STDIO | {"url": "https://example.com"},
    STDIO | {"timeout": "5"},
    *(STDIO | {"args": args} for args in ("a", [1], ["\0"])),
    *(STDIO | {"env": env} for env in ({"A": 1}, {"PLUGIN_ROOT": "${PLUGIN_ROOT}"}, {"PLUGIN_DATA": ""}, {"A=B": ""})),
    *(STDIO | {"command": command} for command in BAD_COMMANDS),
    *(STDIO | {"cwd": cwd} for cwd in BAD_CWDS),
    *({"type": kind, "url": url} for url in BAD_URLS for kind in ("streamable-http", "sse")),
    *(HTTP | {"headers": headers} for headers in BAD_HEADERS),
]
VALID = [
    STDIO | {"command": "not-installed"},
    STDIO | {"command": "./bin/my server", "cwd": "./work"},
    STDIO | {"args": ["../x", "/etc", "", "a b", "${OTHER}"], "env": {"A": "../x", "${PLUGIN_ROOT}": "$VAR"}},
    *(STDIO | {"cwd": f"${{PLUGIN_{it}}}{tail}"} for it in ("ROOT", "DATA") for tail in ("", "/x", "/x/..")),
    *(HTTP | {"url": f"http://{host}/mcp?a=%20b"} for host in ("localhost:1", "127.0.0.1", "127.9.9.9", "[::1]:80")),
    HTTP | {"url": "https://example.com/${PLUGIN_ROOT}", "headers": {"accept": "x", "A": "${PLUGIN_DATA}", "B": ""}},
    HTTP | {"type": "sse"},
]


@pytest.mark.parametrize("entry", INVALID, ids=repr)
def test_an_invalid_entry_is_skipped_alone(loaded, entry):
    links = {"out": Link(".."), "chain": Link("out")}
    plugin = loaded(whole({"mcp.json": mcp(first=STDIO, bad=entry, last=HTTP), **links}))
    [found] = plugin.skipped
    assert (names(plugin.mcp_servers), names(plugin.skills)) == (["first", "last"], ["good"])
    assert (found.path, found.file) == ("mcp.json#/mcpServers/bad", "mcp.json")
    assert found.line >= 8 and found.rule and found.fix


@pytest.mark.parametrize("entry", VALID, ids=repr)
def test_a_valid_entry_is_reported_as_written(loaded, entry):
    plugin = loaded(whole({"mcp.json": mcp(one=entry), "bin/my server": "", "work/": ""}))
    expected = {"name": "one", "transport": entry["type"].removeprefix("streamable-"), "enabled": True, **entry}
    del expected["type"]
    assert (plugin_object(plugin)["mcpServers"], plugin.skipped) == ([expected], ())


@pytest.mark.parametrize(
    "changes",
    [
        *({"mcp.json": text} for text in ("{", [], {"mcpServers": {"a": STDIO}}, {"$schema": MCP_SCHEMA})),
        {"mcp.json": mcp(a=STDIO) | {"more": 1}},
        {"mcp.json": mcp(a=STDIO) | {"$schema": MCP_SCHEMA.replace("1.0.0", "1.1.0")}},
        {"mcp.json": mcp(a=STDIO) | {"$schema": manifest()["$schema"]}},
        {"mcp.json": mcp() | {"mcpServers": []}},
        {"mcp.json": mcp(a=STDIO | {"args": ["x" * (1 << 20)]})},
        {"mcp.json": "[" * 100_000},
        {"mcp.json": Link("../outside.json")},
        {"mcp.json": None, "mcp.json/": ""},
    ],
    ids=lambda changes: repr(changes)[-40:],
)
def test_an_invalid_document_costs_every_server_and_no_skill(loaded, tmp_path, changes):
    write(tmp_path, {"outside.json": mcp(a=STDIO)})
    plugin = loaded(whole(changes))
    assert (plugin.mcp_servers, paths(plugin.skipped), names(plugin.skills)) == ((), ["mcp.json"], ["good"])


def test_no_servers_is_valid(loaded):
    assert loaded(whole({"mcp.json": mcp()})).skipped == ()


def test_servers_in_other_files_are_not_read(loaded):
    plugin = loaded(whole({"mcp.json": None, ".mcp.json": mcp(a=STDIO), "config/mcp.json": mcp(b=STDIO)}))
    assert (plugin.mcp_servers, plugin.skipped, paths(plugin.warnings)) == ((), (), [".mcp.json"])


def test_broken_parts_of_both_kinds_leave_the_valid_ones(loaded):
    plugin = loaded(whole({"mcp.json": mcp(bad={}, good=STDIO), "skills/bad/SKILL.md": ""}))
    assert paths(plugin.skipped) == ["mcp.json#/mcpServers/bad", "skills/bad"]
    assert names(plugin.mcp_servers) == names(plugin.skills) == ["good"]


def test_another_variable_gets_a_warning_that_names_the_grant(loaded):
    servers = mcp(local=STDIO | {"env": {"K": "${KEY}"}}, remote=HTTP | {"headers": {"K": "${KEY}"}})
    local, remote = loaded(whole({"mcp.json": servers})).warnings
    assert "--grant-env local:K." in local.fix
    assert "--grant-header" in remote.fix


def test_a_missing_program_gets_a_warning(loaded):
    plugin = loaded(whole({"mcp.json": mcp(one=STDIO | {"command": "./run --fast"})}))
    assert (names(plugin.mcp_servers), paths(plugin.warnings)) == (["one"], ["mcp.json#/mcpServers/one"])


def test_programs_become_executable_without_mode_bits(loaded):
    programs = {"real": "x", "script": "#!/bin/sh", "notepad": "\ufeff#!/bin/sh\r\n", "elf": b"\x7fELF"}
    servers = mcp(one=STDIO | {"command": "./bin/run"})
    plugin = loaded(whole({"mcp.json": servers, "bin/run": Link("../real"), **programs}))
    assert {file.path for file in plugin.package.files if file.executable} == {"bin/run", *programs}
