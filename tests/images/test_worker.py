"""The worker image, as `scripts/build-images` last built it."""

import os
import subprocess

import pytest

from tests.support.needs import lacking
from tests.support.sandboxes import eventually

IMAGE = "localhost/plugbox-worker"

IMPORT_EVERYTHING = """
import importlib, pkgutil, plugbox, plugbox_bridge
for package in (plugbox, plugbox_bridge):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if not module.name.endswith("__main__"):
            print(importlib.import_module(module.name).__name__)
"""

# Imports inside functions are as needed as the others.
IMPORT_THE_LATE_ONES = """
import ast, importlib, pathlib, plugbox, plugbox_bridge
for package in (plugbox, plugbox_bridge):
    for file in pathlib.Path(package.__path__[0]).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            names = [a.name for a in node.names] if isinstance(node, ast.Import) else [getattr(node, "module", None)]
            for name in filter(None, names):
                if name != "_typeshed":
                    print(importlib.import_module(name).__name__)
"""


@pytest.fixture
def worker(docker_client):
    if not docker_client.images(IMAGE):
        lacking("the worker image (build it with scripts/build-images worker)")

    def run(*command, options=()):
        words = ["docker", "run", "--rm", "--network=none", "--read-only", "--cap-drop=ALL", *options, IMAGE, *command]
        return subprocess.run(words, capture_output=True, text=True, timeout=150)

    return run


@pytest.mark.parametrize(("code", "one"), [(IMPORT_EVERYTHING, "plugbox.cli.main"), (IMPORT_THE_LATE_ONES, "docker")])
def test_every_module_imports(worker, code, one):
    ran = worker("-c", code, options=["--entrypoint=python"])
    assert ran.returncode == 0, ran.stderr
    assert one in ran.stdout.split()


def test_an_unprivileged_worker_runs_sandboxes_beside_itself(worker, engine_socket, docker_client, tmp_path):
    home = f"plugbox-test-{os.urandom(6).hex()}"
    outside = [f"--volume={engine_socket}:/var/run/docker.sock", f"--volume={home}:/var/lib/plugbox"]
    member = [*outside, f"--group-add={os.stat(engine_socket).st_gid}"]
    try:
        denied = worker("exec", "--", "true", options=outside)
        assert denied.returncode == 1 and "denies access" in denied.stderr and "usermod" in denied.stderr
        first = worker("exec", "--", "sh", "-c", "id -u; ! ls /var/run/docker.sock", options=member)
        assert (first.returncode, first.stdout) == (0, "10001\n"), first.stderr
        tmp_path.chmod(0o777)
        touch = ["exec", f"--workspace={tmp_path}", "--", "touch", "made"]
        elsewhere = worker(*touch, options=[*member, f"--tmpfs={tmp_path}"])
        assert "needs a local engine" in elsewhere.stderr and not any(tmp_path.iterdir())
        assert worker(*touch, options=[*member, f"--volume={tmp_path}:{tmp_path}"]).returncode == 0
        assert (tmp_path / "made").stat().st_uid == 10001
    finally:
        removed = worker("sessions", "rm", "default", options=member)
        docker_client.remove_volume(home)
    assert removed.returncode == 0, removed.stderr


async def test_the_default_command_serves_and_stops_in_order(worker, engine_socket, docker_client):
    def healthy():
        code = "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz')"
        return not subprocess.run(["docker", "exec", name, "python", "-c", code], capture_output=True).returncode

    access = [f"--volume={engine_socket}:/var/run/docker.sock", f"--group-add={os.stat(engine_socket).st_gid}"]
    options = ["--detach", "--rm=false", f"--env=PLUGBOX_TOKEN={os.urandom(16).hex()}", *access]
    name = worker(options=options).stdout.strip()
    try:
        await eventually(healthy, 90)
    finally:
        docker_client.stop(name, timeout=50)
        status = docker_client.wait(name)["StatusCode"]
        docker_client.remove_container(name, v=True)
    assert status in (0, 143)
