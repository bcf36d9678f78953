"""Images that are missing, foreign or unfit."""

import json
import random
from contextlib import aclosing

import pytest

from plugbox.sandbox.backend import open_backend
from plugbox.sandbox.docker import recipes
from plugbox.sandbox.docker.recipes import ImageRecipe
from tests.sandbox.docker.conftest import build, with_docker
from tests.support.docker import containers, refusal, started
from tests.support.sandboxes import eventually, python, run

WRITES = """
import os, pwd, socket
for folder in ("/workspace", "/plugbox", "/tmp"):
    open(f"{folder}/new", "w").close()
print(os.listdir("/workspace"), pwd.getpwuid(os.getuid()).pw_name, os.environ["HOME"], os.environ.get("FROM_IMAGE"))
"""

# Serves an image of one empty file on the loopback of the engine's host, and prints its port.
REGISTRY = """
import gzip, hashlib, http.server, io, json, socketserver, sys, tarfile
digest = lambda data: "sha256:" + hashlib.sha256(data).hexdigest()
part = lambda kind, data: {"mediaType": "application/vnd.docker." + kind, "size": len(data), "digest": digest(data)}
with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as archive:
    archive.addfile(tarfile.TarInfo(sys.argv[2]))
layer, root = gzip.compress(tar.getvalue()), {"type": "layers", "diff_ids": [digest(tar.getvalue())]}
config = json.dumps({"architecture": sys.argv[1], "os": "linux", "config": {}, "rootfs": root}).encode()
kind = "application/vnd.docker.distribution.manifest.v2+json"
manifest = json.dumps({"schemaVersion": 2, "mediaType": kind, "config": part("container.image.v1+json", config),
                       "layers": [part("image.rootfs.diff.tar.gzip", layer)]}).encode()
files = {digest(data): data for data in (layer, config, manifest)} | {"": b"{}", "1": manifest}

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = files.get(self.path.rpartition("/")[2])
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", len(body or b""))
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)
    do_HEAD = do_GET

server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
print(server.server_address[1], flush=True)
server.serve_forever()
"""


@pytest.fixture
async def registry(docker_client):
    command = ["python3", "-c", REGISTRY, docker_client.version()["Arch"], f"file{random.random()}"]
    options = docker_client.create_host_config(network_mode="host")
    container = docker_client.create_container(recipes.sandbox().tag, command, host_config=options)
    docker_client.start(container)
    yield f"127.0.0.1:{int(await eventually(lambda: docker_client.logs(container)))}"
    docker_client.remove_container(container, force=True)


async def test_an_image_of_python_alone_holds_a_sandbox(settings, docker_client, image_name, bare_root):
    docker_client.import_image_from_data(bare_root, *image_name.split(":"))
    async with started(with_docker(settings, image=image_name)) as sandbox:
        assert await python(sandbox, WRITES) == "['new'] plugbox /plugbox/home None"


async def test_an_images_own_entry_point_user_and_folders_do_no_harm(settings, docker_client, image_name):
    dockerfile = f"""
        FROM {recipes.sandbox().tag}
        USER root
        RUN chown root /workspace /plugbox && touch /workspace/theirs
        VOLUME /plugbox
        ENV HOME=/root FROM_IMAGE="a=b c"
        HEALTHCHECK --interval=1s CMD sleep 1000
        ENTRYPOINT ["false"]
        WORKDIR /workspace
        USER nobody
    """
    build(docker_client, image_name, dockerfile)
    async with started(with_docker(settings, image=image_name)) as sandbox:
        assert await python(sandbox, WRITES) == "['new'] plugbox /plugbox/home a=b c"
        assert "Health" not in docker_client.inspect_container(sandbox.instance.name)["State"]


async def test_a_missing_image_is_pulled_with_progress(settings, docker_client, registry, capsys):
    message = await refusal(with_docker(settings, image=f"{registry}/empty:1"))
    docker_client.remove_image(f"{registry}/empty:1")
    assert "Pull complete" in capsys.readouterr().err
    assert "needs `python3`, 3.9 or later" in message and "not found" in message
    message = await refusal(with_docker(settings, image=f"{registry}/empty:2"))
    assert f"could not pull the image {registry}/empty:2" in message
    assert containers(docker_client, settings.home) == []


async def test_a_name_that_no_image_can_have_is_refused(settings):
    assert "invalid reference format" in await refusal(with_docker(settings, image="Not An Image"))


async def test_a_missing_default_image_is_built_with_progress(settings, docker_client, image_name, monkeypatch, capsys):
    def use(step):
        dockerfile = f"ARG BASE\nFROM $BASE\nUSER 0\nRUN {json.dumps(['sh', '-c', step])}\n# {image_name}"
        recipe = ImageRecipe("test", {"Dockerfile": dockerfile.encode()}, recipes.sandbox())
        monkeypatch.setattr(recipes, "agents", lambda: recipe)
        return recipe

    use("echo the mirror is down >&2; exit 3")
    message = await refusal(settings)
    assert "could not build" in message and "the mirror is down" in message and "code: 3" in message
    recipe = use("touch /built")
    async with aclosing(open_backend(settings)) as backend:
        assert any("to be built" in check.detail for check in await backend.diagnose())
    async with started(settings) as sandbox:
        docker_client.tag(recipe.tag, *image_name.split(":"))
        docker_client.remove_image(recipe.tag)
        assert (await run(sandbox, "ls", "/built")).status == 0
    assert "Step 4/4" in capsys.readouterr().err


async def test_plugboxs_two_images_share_their_installs(settings):
    async def toolchain(agents):
        async with aclosing(open_backend(with_docker(settings, agents=agents))) as backend:
            return await backend.toolchain()

    assert await toolchain(True) == await toolchain(False)
