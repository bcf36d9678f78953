"""Marketplaces and MCP registries, as folders, repositories and servers on loopback."""

import json
import shutil
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from plugbox.errors import FetchFailed, PlugboxError, PluginConflict, PluginNotFound
from plugbox.plugins.loading import load
from plugbox.plugins.marketplaces import known
from plugbox.plugins.marketplaces.fetching import fetch_listed
from plugbox.plugins.packages.download import check_url
from tests.support.packages import as_bytes, committed, git, manifest, names, skill, tarred, whole, write, zipped

FILE = ".claude-plugin/marketplace.json"


def catalogue(*entries, **fields):
    return {"name": "shop", "plugins": list(entries)} | fields


def version(number, folder=""):
    return {f"{folder}{path}": it for path, it in whole({"plugin.json": manifest(version=number)}).items()}


@pytest.fixture
def site():
    """A web server on loopback. Its `pages` map a path to its content."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = server.pages.get(self.path.partition("?")[0])
            body = b"" if page is None else as_bytes(page)
            self.send_response(404 if page is None else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pages, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_plugin_is_found_installed_at_the_known_commit_and_updated(cli, tmp_path):
    entries = [{"name": "demo", "source": "./p", "description": "Keeps Notes."}, {"name": "other", "source": "./q"}]
    url = committed(tmp_path / "shop", {FILE: catalogue(*entries), **version("1", "p/")})
    assert cli("marketplaces", "add", url).stdout.startswith("shop  2 plugins")
    assert cli("plugins", "search", "notes", "keep").stdout == "demo@shop  Keeps Notes.\n"
    committed(tmp_path / "shop", version("2", "p/"))
    [plugin] = cli.json("plugins", "install", "demo@shop")["plugins"]
    assert (plugin["manifest"]["version"], plugin["source"]) == ("1", f"marketplace:demo@{url}")
    assert "demo 1 -> demo 2" in cli("plugins", "update").stdout
    cli("marketplaces", "remove", "shop")
    assert cli.json("marketplaces", "list") == {"marketplaces": []}
    assert "is not added" in cli("plugins", "update", status=1).stderr


def test_a_repositorys_own_plugins_install_with_no_further_download(tmp_path, settings):
    shop, files = tmp_path / "shop", {FILE: catalogue({"name": "demo", "source": "./p"})}
    marketplace = known.add(committed(shop, files | version("1", "p/")), settings)
    committed(shop, version("2", "p/"))
    known.update(known.update(marketplace, settings), settings)
    [kept] = settings.home.glob("marketplaces/commits-v1/*")
    shop.rename(tmp_path / "away")
    assert load("demo@shop", settings=settings).manifest["version"] == "2"

    (tmp_path / "away").rename(shop)
    shutil.rmtree(kept / "objects/pack")
    assert load("demo@shop", settings=settings).manifest["version"] == "2"
    known.remove("shop", settings.home)
    assert not kept.exists()


@pytest.mark.parametrize(
    ("file", "source", "fields"),
    [
        (FILE, "demo", {"metadata": {"pluginRoot": "./plugins"}}),
        (".agents/plugins/marketplace.json", {"source": "local", "path": "./plugins/demo"}, {}),
        (".github/plugin/marketplace.json", "plugins/demo", {}),
        (".cursor-plugin/marketplace.json", "./plugins/demo", {}),
    ],
)
def test_each_clients_marketplace_is_read(tmp_path, settings, file, source, fields):
    listed = catalogue({"name": "kit", "source": source}, renames={"old": "kit"}, **fields)
    known.add(str(write(tmp_path / "shop", {file: listed, "plugins/demo/SKILL.md": skill("a")})), settings)
    for name in ("kit", "old"):
        plugin = load(f"{name}@shop", settings=settings)
        assert (plugin.name, names(plugin.skills)) == ("kit", ["a"])


def test_a_plugin_of_another_repository_comes_from_its_pinned_commit(tmp_path, settings):
    url = committed(tmp_path / "other", version("1", "p/"))
    source = {"source": "git-subdir", "url": url, "path": "./p", "ref": "main"}
    pinned = source | {"sha": git(tmp_path / "other", "rev-parse", "HEAD")}
    committed(tmp_path / "other", version("2", "p/"))
    listed = catalogue({"name": "old", "source": pinned}, {"name": "new", "source": source})
    known.add(str(write(tmp_path / "shop", {FILE: listed})), settings)
    assert [load(f"{name}@shop", settings=settings).manifest["version"] for name in ("old", "new")] == ["1", "2"]


def test_an_entrys_own_components_outlast_its_marketplace(cli, tmp_path):
    entry = {"name": "kit", "source": "./", "strict": False, "skills": ["./skills/a"]}
    files = {FILE: catalogue(entry, entry | {"name": "b"}), **{f"skills/{it}/SKILL.md": skill(it) for it in "ab"}}
    cli("marketplaces", "add", write(tmp_path / "shop", files))
    cli("plugins", "install", "kit@shop")
    shutil.rmtree(tmp_path / "shop")
    assert [it["name"] for it in cli.json("check", "kit")["skills"]] == ["a"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"source": "command", "command": "touch MARK"}, "never runs"),
        ({"source": "url", "url": "ext::sh -c touch% MARK"}, "neither"),
        ({"source": "url", "url": "file://REPO"}, "neither"),
        ({"source": "url", "url": "REPO"}, "neither"),
        ({"source": "url", "url": "file://REPO", "sha": "main"}, "whole commit"),
        ({"source": "npm", "package": "a", "version": "file:REPO"}, "npm package"),
        ({"source": "archive", "url": "file://REPO/a.zip"}, "HTTPS"),
        ("../repo", "neither"),
        ("REPO", "neither"),
        (None, "not valid"),
    ],
)
def test_a_strangers_marketplace_cannot_run_or_read_anything_here(tmp_path, settings, source, cause):
    committed(tmp_path / "repo", whole())
    text = json.dumps(catalogue({"name": "a", "source": source}))
    text = text.replace("REPO", str(tmp_path / "repo")).replace("MARK", str(tmp_path / "mark"))
    marketplace = known.Marketplace(name="shop", source="https://shop.example/m.json", kind="url", text=text)
    with pytest.raises(FetchFailed, match=cause):
        fetch_listed(marketplace, "a", settings)
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("url", ["http://a.example/x.zip", "https://localhost/x.zip", "http://[::1]:1/x.zip", "x.zip"])
def test_a_strangers_url_must_be_https_and_elsewhere(url):
    with pytest.raises(FetchFailed):
        check_url(url, local=False)


def test_a_link_does_not_lead_out_of_a_marketplace(tmp_path, settings):
    root = write(tmp_path / "shop", {FILE: catalogue({"name": "a", "source": "./a"})})
    (root / "a").symlink_to(write(tmp_path / "private", whole()))
    known.add(str(root), settings)
    with pytest.raises(PluginNotFound, match="not a folder within"):
        load("a@shop", settings=settings)


def test_a_second_marketplace_cannot_take_a_name_and_a_damaged_one_costs_only_itself(tmp_path, settings):
    first, second = (str(write(tmp_path / name, {FILE: catalogue()})) for name in "ab")
    known.add(first, settings)
    with pytest.raises(PluginConflict, match="--name"):
        known.add(second, settings)
    known.add(second, settings, name="second")
    (settings.home / "marketplaces/v1/shop.json").write_text("")
    assert names(known.all_marketplaces(settings.home)) == ["second"]
    known.remove("shop", settings.home)


def test_an_archive_is_checked_against_its_hash(tmp_path, settings, site):
    data = zipped(tmp_path / "a.zip", whole()).read_bytes()
    source = {"source": "archive", "url": f"{site.url}/a.zip", "sha256": sha256(data).hexdigest()}
    site.pages |= {"/a.zip": data, "/marketplace.json": catalogue({"name": "demo", "source": source})}
    known.add(f"{site.url}/marketplace.json", settings)
    assert load("demo@shop", settings=settings).name == load(f"{site.url}/a.zip", settings=settings).name == "demo"
    site.pages["/a.zip"] = zipped(tmp_path / "a.zip", version("2")).read_bytes()
    with pytest.raises(FetchFailed, match="SHA-256"):
        load("demo@shop", settings=settings)


@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
def test_an_npm_package_is_fetched_without_its_scripts(tmp_path, settings, site, monkeypatch):
    about = {"name": "kit", "version": "1.0.0", "scripts": dict.fromkeys(["prepare", "prepack"], f"touch {tmp_path}/x")}
    site.pages["/kit.tgz"] = tarred(
        tmp_path / "k", version("1", "package/") | {"package/package.json": about}
    ).read_bytes()
    versions = {"1.0.0": about | {"dist": {"tarball": f"{site.url}/kit.tgz"}}}
    site.pages["/kit"] = {"name": "kit", "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    for name, value in {"cache": tmp_path / "cache", "registry": site.url, "update_notifier": "false"}.items():
        monkeypatch.setenv(f"npm_config_{name}", str(value))
    source = {"source": "npm", "package": "kit", "version": "^1", "registry": site.url}
    known.add(str(write(tmp_path / "shop", {FILE: catalogue({"name": "kit", "source": source})})), settings)
    assert (names(load("kit@shop", settings=settings).skills), (tmp_path / "x").exists()) == (["good"], False)


PACKAGE = {
    "registryType": "npm",
    "identifier": "@ada/weather",
    "version": "1.2.0",
    "transport": {"type": "stdio"},
    "packageArguments": [
        {"type": "named", "name": "--units", "default": "metric"},
        {"type": "named", "name": "--verbose"},
        {"type": "positional", "value": "city={city}", "variables": {"city": {"isRequired": True}}},
    ],
    "environmentVariables": [{"name": "API_KEY", "isRequired": True, "isSecret": True}, {"name": "DEBUG"}],
}
SERVER = {"name": "io.github.ada/weather", "description": "Forecasts.", "version": "1.2.0"}


def test_an_entry_of_an_mcp_registry_installs(cli, site):
    answer = {"server": SERVER | {"packages": [{"registryType": "oci", "identifier": "x"}, PACKAGE]}, "_meta": {}}
    site.pages["/v0.1/servers"] = {"servers": [{"server": {}}, answer]}
    site.pages["/v0.1/servers/io.github.ada%2Fweather/versions/latest"] = answer
    cli("marketplaces", "add", site.url, "--name", "mcp")
    assert cli("plugins", "search", "weather").stdout == "io.github.ada/weather@mcp  Forecasts.\n"
    [plugin] = cli.json("plugins", "install", "io.github.ada/weather@mcp", "--set", "city=Oslo")["plugins"]
    [server] = plugin["mcpServers"]
    assert (plugin["name"], server["command"], server["env"]) == ("weather", "npx", {"API_KEY": "${API_KEY}"})
    assert server["args"] == ["-y", "@ada/weather@1.2.0", "--units", "metric", "city=Oslo"]
    assert [it["fix"].split("pass ")[1] for it in plugin["warnings"]] == ["--grant-env weather:API_KEY."]
    assert "up to date" in cli("plugins", "update").stdout


def test_a_server_json_gives_a_remote_server_or_a_checked_bundle(tmp_path, settings, site):
    def loaded(**fields):
        return load(write(tmp_path, {"server.json": SERVER | fields}) / "server.json", settings=settings)

    header = {"name": "Authorization", "value": "Bearer {token}", "variables": {"token": {"isSecret": True}}}
    remote = {"type": "streamable-http", "url": "https://{area}.example.com/mcp", "headers": [header]}
    [server] = loaded(remotes=[remote | {"variables": {"area": {"default": "eu"}}}]).mcp_servers
    assert (server.url, server.headers) == ("https://eu.example.com/mcp", {"Authorization": "Bearer ${TOKEN}"})
    bundle = {"name": "weather", "server": {"type": "uv", "entry_point": "main.py"}}
    site.pages["/w.mcpb"] = data = zipped(tmp_path / "w.mcpb", {"manifest.json": bundle}).read_bytes()
    package = {"registryType": "mcpb", "identifier": f"{site.url}/w.mcpb"}
    assert loaded(packages=[package | {"fileSha256": sha256(data).hexdigest()}]).mcp_servers[0].command == "uv"
    for bad, cause in ((package, "fileSha256"), (package | {"registryType": "oci"}, "offers 'oci'")):
        with pytest.raises(PlugboxError, match=cause):
            loaded(packages=[bad])
