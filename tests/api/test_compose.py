"""compose.yaml on a real engine, with the worker image that `scripts/prepare-docker` builds."""

import json
import os
import subprocess

import pytest

from plugbox.sandbox.docker import recipes
from tests.api.conftest import S
from tests.support.docker import containers, volumes
from tests.support.messages import rpc
from tests.support.needs import ROOT, lacking, tool
from tests.support.sessions import text_of


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture
def project():
    return f"plugbox-test-{os.urandom(4).hex()}"


@pytest.fixture
def compose(docker_client, engine_socket, project):
    if not docker_client.images("localhost/plugbox-worker:latest"):
        lacking("the worker's image (scripts/prepare-docker builds it)")
    plugin = not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    program = ["docker", "compose"] if plugin else [tool("cluster-clients/conda/bin/docker-compose")]
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("PLUGBOX_", "OPENAI_", "ANTHROPIC_"))
    }
    env |= {"PLUGBOX_PORT": "0", "PLUGBOX_ENGINE_SOCKET": str(engine_socket)}

    def compose(*arguments):
        return run(*program, "--project-name", project, *arguments, cwd=ROOT, env=env)

    yield compose
    print(compose("logs"))
    compose("down", "--volumes")
    for volume in volumes(docker_client, f"/var/lib/plugbox/{project}"):
        docker_client.remove_volume(volume, force=True)


def test_the_stack_comes_up_healthy_on_loopback_and_keeps_plugin_data_through_down_and_up(
    compose, docker_client, project
):
    def up():
        compose("up", "--detach", "--wait", "--no-build")
        return compose("port", "worker", "8080")

    def request(method, path, body):
        """From the engine's own network, which a test engine does not share with this process."""
        curl = ["curl", "-sS", "--noproxy", "*", "-X", method, "-H", f"Authorization: Bearer {token}", "--json", "@-"]
        docker = ["docker", "run", "--rm", "-i", "--network", "host", recipes.agents().tag]
        return json.loads(run(*docker, *curl, f"http://{address}{S}{path}", input=body))

    def call(tool, **arguments):
        return text_of(
            request("POST", "/mcp/notes", json.dumps(rpc("tools/call", name=tool, arguments=arguments)))["result"]
        )

    address, home = up(), f"/var/lib/plugbox/{project}"
    assert address.startswith("127.0.0.1:")
    token = compose("exec", "worker", "cat", "token")
    assert request("PUT", "", (ROOT / "examples/notes.json").read_text())["servers"][0]["state"] == "ready"
    assert call("add", text="still here") == "Saved note 1."
    assert request("POST", "/exec", '{"command": ["id", "-u"]}')["stdout"] == "65123\n"
    assert containers(docker_client, home)

    compose("down")
    assert not [each for each in containers(docker_client, home) if each["State"] == "running"]
    address = up()
    assert call("list") == "still here"
