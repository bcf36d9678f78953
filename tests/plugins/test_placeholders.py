import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from plugbox.plugins.formats.placeholders import Places, expand, fill, fill_remote, launch_server
from plugbox.plugins.loading import load_files
from plugbox.plugins.model import RemoteServer, StdioServer
from tests.support.packages import listed, whole

PLUGIN = load_files(listed(whole()))
CLAUDE = replace(PLUGIN, layout="claude")
ROOT, DATA = "/r/${PLUGIN_DATA}", r"/d\1/${PLUGIN_ROOT}"
PARTS = {"${PLUGIN_ROOT}": ROOT, "${PLUGIN_DATA}": DATA}
PARTS |= {text: text for text in ("${OTHER}", "$PLUGIN_ROOT", "${PLUGIN_ROOT_SUFFIX}", "${", "$", "}", " ")}


def expand_server(server, plugin, secrets=None, **places):
    return launch_server(server, plugin, Places(project="/p", **places), secrets or {})[0]


def fill_headers(server, plugin, secrets):
    return fill_remote(server, plugin, secrets).headers


@given(st.lists(st.sampled_from(list(PARTS))))
def test_each_placeholder_expands_once_and_all_else_stays(parts):
    assert expand("".join(parts), root=ROOT, data=DATA) == "".join(PARTS[part] for part in parts)


def test_a_server_expands_in_args_env_values_and_cwd_alone():
    env = {"${PLUGIN_ROOT}": "${PLUGIN_DATA}", "K": "${KEY}"}
    server = StdioServer(name="s", command="./a b", args=("", "${PLUGIN_ROOT}/x"), env=env, cwd="${PLUGIN_DATA}/w")
    launched = expand_server(server, PLUGIN, root="/r", data="/d", secrets={"KEY": "secret"})
    assert (launched.command, launched.args, launched.cwd) == ("/r/a b", ("", "/r/x"), "/d/w")
    assert launched.env == {"${PLUGIN_ROOT}": "/d", "K": "${KEY}", "PLUGIN_ROOT": "/r", "PLUGIN_DATA": "/d"}


@pytest.mark.parametrize(("cwd", "expected"), [(None, "/r"), ("./", "/r"), ("./w", "/r/w"), (".//w", "/r/w")])
def test_a_relative_cwd_is_in_the_root(cwd, expected):
    assert expand_server(StdioServer(name="s", command="x", cwd=cwd), PLUGIN, root="/r", data="/d").cwd == expected


def test_the_claude_layout_takes_granted_secrets_in_env_alone(monkeypatch):
    monkeypatch.setenv("HOST", "from the host")
    env = {"A": "${KEY}", "B": "${HOST}", "C": "${HOST:-${PLUGIN_DATA}/c}", "D": "${EMPTY:-d}", "E": "${KEY:-e}"}
    server = StdioServer(name="s", command="x", args=("${KEY}",), env=env)
    secrets = {"KEY": "${PLUGIN_ROOT}", "EMPTY": "", "PLUGIN_DATA": "/forged"}
    launched = expand_server(server, CLAUDE, root="/r", data="/d", secrets=secrets)
    assert [launched.env[name] for name in "ABCDE"] == ["${PLUGIN_ROOT}", "${HOST}", "/d/c", "d", "${PLUGIN_ROOT}"]
    assert (launched.args, launched.env["CLAUDE_PLUGIN_ROOT"]) == (("${KEY}",), "/r")


def test_headers_are_filled_for_the_claude_layout_alone():
    server = RemoteServer(name="s", url="https://example.com", headers={"A": "Bearer ${KEY}", "B": "${NONE:-}"})
    assert fill_headers(server, CLAUDE, {"KEY": "k"}) == {"A": "Bearer k"}
    assert fill_headers(server, PLUGIN, {"KEY": "k"}) == fill_headers(server, None, {"KEY": "k"}) == server.headers


def test_unclosed_variables_stay_as_they_are():
    assert fill("${A:-" * 200_000, {"A": "a"}) == "${A:-" * 200_000
