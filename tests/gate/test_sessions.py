"""The gate as users meet it: through `plugbox` and its settings file."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.gate.indexes import downloads, serve_npm, serve_python
from tests.gate.servers import Web, company_tls
from tests.support.needs import tool
from tests.support.remote_mcp import RemoteServer
from tests.support.sessions import text_of

TOKEN = "token-5f1d0c6e9b7a"
#: Prints every place in the sandbox that has the text whose halves are its arguments.
SEARCH = """
grep -rlsF "$1$2" /plugbox /workspace /tmp /etc /opt/plugbox /dev/shm /proc/[0-9]*/environ; echo searched
"""


@pytest.fixture
def index(tmp_path, home, cli):
    """The company's own index, under the company's own authority."""
    context, authority = company_tls(tmp_path, "index.localhost")
    cli.env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), cli.env["PATH"], str(tool("node/bin"))])
    with Web(context) as web:
        web.url, web.default = f"https://index.localhost:{web.port}", lambda handler: handler.answer(status=404)
        (home / "settings.toml").write_text(
            f'[network]\npolicy = "allowlist"\nca_bundle = "{authority}"\n'
            f'npm_registry = "{web.url}/npm/"\npython_index = "{web.url}/simple/"\n'
        )
        yield web


def test_npx_installs_a_real_server_once(cli, make_plugin, index):
    serve_npm(index, index.url, tool("servers/node_modules"))
    plugin = make_plugin(
        "memory", {"memory": {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-memory"]}}
    )
    for is_first in (True, False):
        index.seen.clear()
        assert json.loads(text_of(cli.json("call", "-p", plugin, "memory", "read_graph")))["entities"] == []
        assert bool(downloads(index)) is is_first


def test_uvx_installs_a_real_server_once(cli, make_plugin, index):
    serve_python(index, index.url, next(tool("servers/python").glob("lib/*/site-packages")))
    plugin = make_plugin("time", {"time": {"command": "uvx", "args": ["mcp-server-time", "--local-timezone=UTC"]}})
    for is_first in (True, False):
        index.seen.clear()
        result = cli.json("call", "-p", plugin, "time", "get_current_time", '{"timezone": "UTC"}')
        assert json.loads(text_of(result))["timezone"] == "UTC"
        assert bool(downloads(index)) is is_first


def test_pip_uses_the_operators_index(cli, index):
    serve_python(index, index.url, next(tool("servers/python").glob("lib/*/site-packages")))
    cli("exec", "--", "python3", "-m", "pip", "download", "--no-deps", "--disable-pip-version-check", "idna")
    assert len(downloads(index)) == 1


def test_by_default_the_worker_does_not_dial_the_hosts_loopback(cli, make_plugin):
    with RemoteServer() as remote:
        plugin = make_plugin("remote", {"api": {"type": "streamable-http", "url": remote.url("http")}})
        report = json.loads(cli("tools", "--json", "-p", plugin).stdout)
        assert not remote.connections
    flag = f"--allow-host 127.0.0.1:{remote.port}"
    assert flag in str(report["servers"][0]["error"])
    assert any(flag in warning["fix"] for warning in report["warnings"])


def test_a_remote_servers_token_is_nowhere_in_the_sandbox(cli, make_plugin, home):
    with RemoteServer() as remote:
        plugin = make_plugin("remote", {"api": {"type": "streamable-http", "url": remote.url("http")}})
        origin, env = f"127.0.0.1:{remote.port}", {"TOKEN": f"Bearer {TOKEN}"}
        flags = (
            "-v",
            "-p",
            plugin,
            "--allow-host",
            origin,
            "--grant-header",
            f"http://{origin}",
            "Authorization",
            "TOKEN",
        )
        called = cli("call", *flags, "api", "echo", '{"text": "hi"}', env=env)
        assert {request.headers["authorization"] for request in remote.requests} == {f"Bearer {TOKEN}"}
        search = ("--", "sh", "-c", SEARCH, "sh", TOKEN[:9], TOKEN[9:])
        assert cli("exec", *flags, *search, env=env).stdout == "searched\n"
    assert TOKEN not in called.stdout + called.stderr
    assert not any(TOKEN.encode() in file.read_bytes() for file in home.rglob("*") if file.is_file())


def test_a_granted_variable_reaches_its_server_and_is_redacted_from_its_stderr(cli, make_plugin):
    tell = {"command": "sh", "args": ["-c", 'echo "my key is <$TOKEN>" >&2; exit 3']}
    plugin = make_plugin("tools", {"granted": tell, "other": tell})
    done = cli("tools", "--json", "-p", plugin, "--grant-env", "granted:TOKEN", env={"TOKEN": TOKEN})
    errors = {server["name"]: str(server["error"]) for server in json.loads(done.stdout)["servers"]}
    assert "my key is <[redacted]>" in errors["granted"] and "my key is <>" in errors["other"]
    assert TOKEN not in done.stdout + done.stderr + cli("logs", "granted").stdout


def test_a_claude_packages_header_is_filled_from_a_grant_in_the_settings_file(cli, tmp_path, home):
    with RemoteServer() as remote:
        server = {"type": "http", "url": remote.url("http"), "headers": {"Authorization": "Bearer ${TOKEN}"}}
        (tmp_path / ".claude-plugin").mkdir()
        (tmp_path / ".claude-plugin/plugin.json").write_text('{"name": "remote"}')
        (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": {"api": server}}))
        (home / "settings.toml").write_text(
            f'[network]\nallow_hosts = ["localhost:{remote.port}"]\n'
            f'[[grants.env]]\nsource = "{tmp_path}"\nserver = "api"\nvariable = "TOKEN"\n'
        )
        cli("call", "-p", tmp_path, "api", "echo", '{"text": "hi"}', env={"TOKEN": TOKEN})
        assert {request.headers["authorization"] for request in remote.requests} == {f"Bearer {TOKEN}"}
