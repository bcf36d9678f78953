"""compose.yaml on a real engine, with the worker image that `scripts/prepare-docker` builds."""

import json
import os
import shlex
import shutil
import subprocess

import pytest

from plugbox.sandbox.docker import recipes
from tests.api.conftest import S
from tests.support.docker import containers, volumes
from tests.support.messages import rpc
from tests.support.needs import ROOT, documented, tool
from tests.support.sessions import text_of


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture
def project():
    return f"plugbox-test-{os.urandom(4).hex()}"


@pytest.fixture
def shell(docker_client, engine_socket, project, postgres_image, tmp_path):
    """Runs an operator's commands, beside a compose.yaml whose images need no registry."""
    shutil.copy(ROOT / "compose.yaml", tmp_path)
    services = {"worker": {"pull_policy": "never"}, "postgres": {"image": postgres_image}}
    (tmp_path / "compose.override.yaml").write_text(json.dumps({"services": services}))
    plugin = not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    program = "docker compose" if plugin else shlex.quote(str(tool("cluster-clients/conda/bin/docker-compose")))
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("PLUGBOX_", "OPENAI_", "ANTHROPIC_"))
    }
    env |= {"PLUGBOX_PORT": "0", "PLUGBOX_ENGINE_SOCKET": str(engine_socket), "COMPOSE_PROJECT_NAME": project}

    def shell(script):
        return run("sh", "-ec", script.replace("docker compose", program), cwd=tmp_path, env=env)

    yield shell
    print(shell("docker compose logs"))
    destroy(shell, docker_client, project)


def destroy(shell, docker_client, project):
    shell("docker compose down --volumes")
    for volume in volumes(docker_client, f"/var/lib/plugbox/{project}"):
        docker_client.remove_volume(volume, force=True)


@pytest.mark.timeout(400)
def test_plugin_data_outlasts_down_and_up_the_move_to_postgresql_and_the_loss_of_every_volume(
    shell, docker_client, project
):
    def address_after(script):
        shell(script)
        return shell("docker compose port worker 8080")

    def request(method, path, body):
        """From the engine's own network, which a test engine does not share with this process."""
        curl = ["curl", "-sS", "--noproxy", "*", "-X", method, "-H", f"Authorization: Bearer {token}", "--json", "@-"]
        docker = ["docker", "run", "--rm", "-i", "--network", "host", recipes.agents().tag]
        return json.loads(run(*docker, *curl, f"http://{address}{S}{path}", input=body))

    def call(tool, **arguments):
        return text_of(
            request("POST", "/mcp/notes", json.dumps(rpc("tools/call", name=tool, arguments=arguments)))["result"]
        )

    address, home = address_after(up := "docker compose up --detach --wait"), f"/var/lib/plugbox/{project}"
    assert address.startswith("127.0.0.1:")
    token = shell("docker compose exec worker cat token")
    assert request("PUT", "", (ROOT / "examples/notes.json").read_text())["servers"][0]["state"] == "ready"
    assert call("add", text="still here") == "Saved note 1."
    assert request("POST", "/exec", '{"command": ["id", "-u"]}')["stdout"] == "65123\n"
    assert containers(docker_client, home)

    shell("docker compose down")
    assert not [each for each in containers(docker_client, home) if each["State"] == "running"]
    address = address_after(documented("docs/store.md", "COMPOSE_PROFILES"))
    assert call("list") == "still here"
    assert shell("docker compose exec postgres psql -U plugbox -Atc 'SELECT id FROM sessions'") == "s"

    shell(documented("docs/store.md", "docker compose", "backup save") + "mv backup-*.zip backup.zip")
    destroy(shell, docker_client, project)
    address = address_after(f"{up}\n{documented('docs/store.md', 'docker compose', 'backup restore')}")
    assert call("list") == "still here"
