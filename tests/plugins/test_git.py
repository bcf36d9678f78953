import base64
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest

from plugbox.errors import FetchFailed, FileTooLarge, InvalidInput, PluginNotFound
from plugbox.plugins.loading import canonical_source, load
from tests.support.loopback import LoopbackServer
from tests.support.packages import Link, committed, contents, git, manifest, paths, whole, write
from tests.support.sandboxes import with_limits


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("https://example.com/a.git/", "https://example.com/a.git"),
        ("https://user:token@example.com/a.git#v1", "https://example.com/a.git#v1"),
        ("https://token@example.com/a#:./p/", "https://example.com/a#:p"),
        ("git+https://example.com/a.git@v1#subdirectory=p/q", "https://example.com/a.git#v1:p/q"),
        ("https://github.com/o/r/tree/main/plugins/x", "https://github.com/o/r#main:plugins/x"),
        ("git@example.com:o/r.git#feature/x:p", "git@example.com:o/r.git#feature/x:p"),
        ("ssh://git:password@example.com:22/r", "ssh://git@example.com:22/r"),
    ],
)
def test_a_git_url_has_one_spelling_without_credentials(text, canonical):
    assert canonical_source(text) == canonical_source(canonical) == canonical


@pytest.mark.parametrize("fragment", ["--upload-pack=x", "main:../x", "a b"])
def test_a_ref_or_folder_that_means_something_else_is_refused(fragment):
    with pytest.raises(InvalidInput):
        canonical_source(f"file:///repository#{fragment}")


def test_each_kind_of_ref_and_a_subfolder_load(tmp_path, settings):
    url = committed(tmp_path, {"plugins/a b/plugin.json": manifest(version="1")})
    first = git(tmp_path, "rev-parse", "HEAD")
    git(tmp_path, "tag", "-am", "One", "v1")
    committed(tmp_path, {"plugins/a b/plugin.json": manifest(version="2")})
    for ref, version in {"": "2", "main": "2", "v1": "1", first: "1", first[:8]: "1"}.items():
        plugin = load(f"{url}#{ref}:plugins/a b", settings=settings)
        assert (plugin.manifest["version"], plugin.source) == (version, f"{url}#{ref}:plugins/a b")
    with pytest.raises(FetchFailed, match="nothing"):
        load(f"{url}#nothing", settings=settings)
    with pytest.raises(PluginNotFound):
        load(f"{url}#main:nothing", settings=settings)
    assert not any((settings.home / "unpacking").iterdir())


def test_a_commit_gives_the_same_package_as_its_folder(tmp_path, settings):
    (write(tmp_path, {"run": "x"}) / "run").chmod(0o755)
    url = committed(tmp_path, whole({"é\n.txt": b"a\r\n", "in": Link("run"), "out": Link("/etc"), ".env": "secret"}))
    plugin, expected = load(url, settings=settings), load(tmp_path, settings=settings)
    assert (plugin.package.digest, paths(plugin.warnings)) == (expected.package.digest, [".env", "out"])
    assert contents(plugin.package) == contents(expected.package)


def test_no_hook_or_filter_runs_and_no_other_repository_is_touched(tmp_path, settings, monkeypatch):
    url = committed(tmp_path / "repository", whole({".gitattributes": "* filter=mark"}))
    script = f"#!/bin/sh\ntouch {tmp_path}/ran\n"
    for hooks in (tmp_path / "hooks", tmp_path / "repository/.git/hooks"):
        for name in ("post-checkout", "reference-transaction", "post-index-change"):
            (write(hooks, {name: script}) / name).chmod(0o755)
    config = f'[core]\nhooksPath = {tmp_path}/hooks\n[filter "mark"]\nsmudge = {tmp_path}/hooks/post-checkout\n'
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(write(tmp_path, {"config": config}) / "config"))
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "ran"))
    assert load(url, settings=settings).skills
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("data", [bytes(1 << 20), os.urandom(2 << 20)], ids=["unpacked", "downloaded"])
def test_a_repository_past_the_limit_is_refused(tmp_path, settings, data):
    with pytest.raises(FileTooLarge):
        load(committed(tmp_path, whole({"big": data})), settings=with_limits(settings, package_bytes=1000))


def test_a_password_in_the_url_reaches_the_server_and_nothing_else(tmp_path, settings, monkeypatch):
    class Guarded(SimpleHTTPRequestHandler):
        def do_GET(self):
            allowed = self.headers["Authorization"] == "Basic " + base64.b64encode(b"ada:s3/cret").decode()
            return super().do_GET() if allowed else self.send_error(403)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    committed(tmp_path, whole())
    git(tmp_path, "update-server-info")
    with LoopbackServer(("127.0.0.1", 0), partial(Guarded, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever).start()
        address = f"127.0.0.1:{server.server_port}/.git"
        try:
            assert load(f"http://ada:s3%2Fcret@{address}", settings=settings).source == f"http://{address}"
            with pytest.raises(FetchFailed, match="403") as refusal:
                load(f"http://ada:mistyped@{address}", settings=settings)
        finally:
            server.shutdown()
    assert "mistyped" not in refusal.value.message
