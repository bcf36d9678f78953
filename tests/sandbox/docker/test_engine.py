"""Engines that are absent, deny access, restart or are reached in other ways."""

import asyncio
import hashlib
import json
import os
import shutil
import socket
import ssl
import subprocess
import tempfile
from contextlib import aclosing, closing, suppress
from pathlib import Path

import pytest
import trustme

from plugbox.errors import SandboxError
from plugbox.sandbox.backend import Mounts, new_storage, open_backend
from plugbox.sandbox.docker.engine import Engine
from plugbox.sandbox.sandbox import Sandbox
from plugbox.settings import Docker, Settings
from tests.support.docker import started
from tests.support.needs import ROOT, lacking
from tests.support.sandboxes import eventually, python


@pytest.fixture
def folder():
    """With a path short enough for a socket."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture
def point_at(monkeypatch):
    def point(host, **variables):
        for name in [name for name in os.environ if name.startswith("DOCKER_")]:
            monkeypatch.delenv(name)
        for name, value in {"DOCKER_HOST": host, **variables}.items():
            if value:
                monkeypatch.setenv(name, str(value))

    return point


async def complaint(home):
    """What a start says. `plugbox doctor` must say the same."""
    async with aclosing(open_backend(Settings(home=home, sandbox="docker"))) as backend:
        with pytest.raises(SandboxError) as raised:
            await backend.start(new_storage(), Mounts())
        [check] = await backend.diagnose()
    assert not check.ok and check.detail in raised.value.message
    return raised.value.message


async def test_an_absent_engine_is_named(home, folder, point_at):
    point_at(f"unix://{folder}/s")
    assert f"No Docker engine runs at unix://{folder}/s" in await complaint(home)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(f"{folder}/s")
    assert "No Docker engine runs" in await complaint(home)


async def test_another_kind_of_server_is_named(home, folder, point_at):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
        writer.close()

    point_at(f"unix://{folder}/s")
    async with await asyncio.start_unix_server(answer, f"{folder}/s"):
        assert "is no Docker engine" in await complaint(home)


@pytest.mark.parametrize(("host", "cause"), [("ssh://127.0.0.1", "unix:// or tcp://"), ("what://x", "what")])
async def test_an_address_that_cannot_be_used_is_named(home, point_at, host, cause):
    point_at(host)
    assert cause in await complaint(home)


async def test_the_current_context_is_used(settings, engine_socket, tmp_path, point_at):
    meta = tmp_path / "contexts/meta" / hashlib.sha256(b"desk").hexdigest()
    meta.mkdir(parents=True)
    endpoints = {"docker": {"Host": f"unix://{engine_socket}", "SkipTLSVerify": False}}
    (meta / "meta.json").write_text(json.dumps({"Name": "desk", "Metadata": {}, "Endpoints": endpoints}))
    (tmp_path / "config.json").write_text('{"currentContext": "desk"}')
    point_at(None, DOCKER_CONFIG=tmp_path)
    with closing(Engine()) as engine:
        await engine.client()
        assert engine.socket == engine_socket


async def test_an_engine_behind_tls_is_verified_and_used(settings, engine_socket, tmp_path, point_at):
    async def copy(reader, writer):
        with suppress(OSError), closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def forward(reader, writer):
        engine_reader, engine_writer = await asyncio.open_unix_connection(engine_socket)
        await asyncio.gather(copy(reader, engine_writer), copy(engine_reader, writer))

    # As Docker's own guide makes one. It has no key usage, which Python demands by default since 3.13.
    plain = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=ca -keyout ca.key -out ca.crt"
    subprocess.run(plain.split(), cwd=tmp_path, check=True, capture_output=True)
    authority = trustme.CA.from_pem((tmp_path / "ca.crt").read_bytes(), (tmp_path / "ca.key").read_bytes())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    client = authority.issue_cert("client")
    client.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    client.private_key_pem.write_to_path(tmp_path / "key.pem")
    with closing(await asyncio.start_server(forward, "127.0.0.1", 0, ssl=context)) as server:
        point_at(
            f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}", DOCKER_TLS_VERIFY=1, DOCKER_CERT_PATH=tmp_path
        )
        trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
        assert "certificate verify failed" in await complaint(settings.home)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        async with started(settings) as sandbox:
            assert await python(sandbox, "print(6 * 7)") == "42"


class OwnEngine:
    def __init__(self, folder):
        self.folder, self.process = folder, None

    async def start(self):
        async def answers():
            with closing(Engine()) as engine, suppress(SandboxError):
                return await engine.client()

        self.process = subprocess.Popen([ROOT / "scripts/engine", "docker", self.folder], stderr=subprocess.DEVNULL)
        return await eventually(answers, 120)

    def stop(self):
        self.process.terminate()
        self.process.wait(60)


@pytest.fixture
def own_engine(folder, point_at, bare_root):
    if os.geteuid() or not shutil.which("dockerd") or not os.path.isdir("/sys/fs/cgroup/memory"):
        lacking("root, dockerd and cgroup v1, for an engine of the test's own")
    point_at(f"unix://{folder}/docker.sock")
    yield (engine := OwnEngine(folder))
    engine.stop()


async def test_a_restart_of_the_engine_is_named_and_loses_no_data(own_engine, bare_root, home):
    client = await own_engine.start()
    client.import_image_from_data(bare_root, "localhost/bare")
    settings, storage = Settings(home=home, sandbox="docker", docker=Docker(image="localhost/bare")), new_storage()
    async with aclosing(open_backend(settings)) as backend:
        for name, orderly, cause in (("a", True, "engine is stopping|engine stopped"), ("b", False, "engine stopped")):
            sandbox = await Sandbox.start(backend, storage)
            await python(sandbox, f"open({name!r}, 'w')")
            if orderly:
                os.kill(int((own_engine.folder / "pid").read_text()), 15)
                await asyncio.to_thread(own_engine.process.wait, 60)
            else:
                own_engine.stop()  # A crash: this kills all its processes.
            await sandbox.ended()
            with pytest.raises(SandboxError, match=cause):
                sandbox.check()
            with pytest.raises(SandboxError, match="No Docker engine runs"):
                await Sandbox.start(backend, storage)
            await own_engine.start()
        sandbox = await Sandbox.start(backend, storage)
        assert await python(sandbox, "import os; print(sorted(os.listdir()))") == "['a', 'b']"
        await sandbox.aclose()
        await backend.remove(storage)
    assert client.containers(all=True) == []
