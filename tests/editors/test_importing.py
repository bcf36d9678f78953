"""What becomes of a client's entry."""

import json
import tempfile
from pathlib import Path

import pytest

from plugbox.editors.importing import Imported, Stays

KEY = "k3y0123456789abcdefghij"
ENVIRON = {"MY_TOKEN": "tok", "REGION": "eu"}


@pytest.fixture
def imported(tmp_path):
    return lambda entry, **options: Imported(entry, ENVIRON, tmp_path / "state", **options)


@pytest.mark.parametrize(
    ("entry", "secret"),
    [
        ({"command": "npx", "env": {"API_KEY": "short"}}, "short"),
        ({"command": "npx", "env": {"GITHUB_PAT": f"ghp_{KEY}"}}, f"ghp_{KEY}"),
        ({"command": "npx", "env": {"HEADERS": '{"Authorization": "Bearer x"}'}}, '{"Authorization": "Bearer x"}'),
        ({"command": "npx", "env": {"A": "${env:MY_TOKEN}"}}, "tok"),
        ({"command": "npx", "env_vars": ["MY_TOKEN", "UNSET"]}, "tok"),
        ({"cmd": "npx", "env_keys": ["MY_TOKEN"]}, "tok"),
        ({"command": "npx", "args": ["-y", "pkg", "--api-key", "short"]}, "short"),
        ({"command": "npx", "args": ["pkg", f"--pat={KEY}"]}, KEY),
        ({"command": "npx", "args": ["-y", "pkg", KEY]}, KEY),
        ({"command": "npx", "args": ["postgres://me:pw@db.example.com/x"]}, "postgres://me:pw@db.example.com/x"),
        ({"url": "https://example.com/mcp", "headers": {"Authorization": "Bearer short"}}, "short"),
        ({"url": "https://example.com/mcp?apiKey=a%2Bb&x=1"}, "a+b"),
        ({"url": f"https://example.com/s/{KEY}/mcp"}, KEY),
        ({"url": "https://example.com/mcp", "bearer_token_env_var": "MY_TOKEN"}, "tok"),
        ({"url": "https://example.com/mcp", "env_http_headers": {"X-Who": "MY_TOKEN"}}, "tok"),
    ],
)
def test_a_key_leaves_the_entry_wherever_it_stands(imported, entry, secret):
    found = imported(entry)
    assert list(found.secrets.values()) == [secret]
    assert secret not in json.dumps([found.entry, found.env])


def test_settings_and_package_names_are_no_secrets(imported):
    args = ["-y", "@modelcontextprotocol/server-sequential-thinking@2025.7.1", "mcp-server-for-s3-buckets", "--auth"]
    env = {"REGION": "${REGION}", "USE_AUTH": "true", "AUTH_URL": "https://example.com/login", "N": "${NONE:-5}"}
    found = imported({"command": "npx", "args": args, "env": env | {"MAX_TOKENS": 4096}})
    assert (found.secrets, found.entry["args"]) == ({}, args)
    assert found.env == env | {"REGION": "eu", "N": "5", "MAX_TOKENS": "4096"}


def test_a_bare_variable_is_filled_only_for_a_client_that_does_so(imported):
    entry = {"command": "npx", "env": {"A": "$REGION"}}
    assert (imported(entry).env, imported(entry, bare_variables=True).env) == ({"A": "$REGION"}, {"A": "eu"})


def test_mcp_remote_becomes_the_remote_server_itself(imported):
    args = ["-y", "mcp-remote@latest", "https://example.com/sse", "--header", "Authorization:${AUTH}"]
    found = imported({"command": "/opt/node/bin/npx", "args": args, "env": {"AUTH": "Bearer abc"}})
    headers = {"Authorization": "Bearer ${AUTHORIZATION}"}
    assert found.entry == {"type": "sse", "url": "https://example.com/sse", "headers": headers}
    assert found.secrets == {"AUTHORIZATION": "abc"}


def test_it_keeps_the_folders_and_local_addresses_that_it_was_given(imported, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    args = [str(folder), "--db=postgresql://localhost/x", "http://192.168.1.2:8080", "http://169.254.1.1", "/v1/items"]
    found = imported({"command": "/home/me/.nvm/bin/npx", "args": args})
    assert ([it.path for it in found.folders], found.hosts) == ([str(folder)], ["localhost:5432", "192.168.1.2:8080"])
    assert (found.entry["command"], found.path) == ("npx", "/home/me/.nvm/bin")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"command": "docker", "args": ["run"]}, "container"),
        ({"command": "/home/me/bin/server"}, "does not see"),
        ({"command": "node", "args": [__file__]}, "does not see"),
        ({"command": "npx", "env": {"MEMORY_FILE": f"{__file__}.json"}}, "does not see"),
        ({"command": "npx", "args": ["~"]}, "does not see"),
        ({"command": "npx", "args": ["/"]}, "does not see"),
        ({"command": "npx", "args": ["."]}, "project"),
        ({"command": "npx", "args": ["${workspaceFolder}"]}, "project"),
        ({"command": "npx", "env": {"A": "${input:key}"}}, "input:key"),
        ({"command": "npx", "env": {"A": "${env:UNSET}"}}, "UNSET, which is not set"),
        ({"command": "npx", "enabled_tools": ["read"]}, "enabled_tools"),
        ({"command": "npx", "envFile": ".env"}, "envFile"),
        ({"command": "npx", "args": "a b"}, "not a list"),
        ({"url": "https://example.com", "oauth": {"clientSecret": "x"}}, "oauth.servers"),
        ({"url": "ftp://example.com"}, "http"),
        ({}, "neither"),
    ],
)
def test_a_server_that_would_break_or_lose_a_limit_stays(imported, entry, cause):
    with pytest.raises(Stays, match=cause):
        imported(entry)


def test_a_folder_under_the_home_is_named_as_the_sandbox_has_it(imported, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        monkeypatch.setenv("HOME", home)
        (Path(home) / "notes").mkdir()
        found = imported({"command": "npx", "args": ["pkg", "--dir=~/notes"], "env": {"DIR": "~/notes"}})
    assert (found.entry["args"], found.env) == (["pkg", f"--dir={home}/notes"], {"DIR": f"{home}/notes"})
