import io
import os
import subprocess
from contextlib import suppress

import pytest
from msgspec.structs import replace

from plugbox.sandbox.docker import recipes

# Python, the libraries that it loads, and nothing else: no shell, no /etc/passwd, no /tmp.
_BARE = r"""
set -e
python=$(realpath /usr/bin/python3) library=$(python3 -c 'import os; print(os.path.dirname(os.__file__))')
tar --create --dereference --file - --exclude test --exclude 'config-*' --transform "s,^${python#/},usr/bin/python3," \
  "$python" "$library" $(ldd "$python" "$library"/lib-dynload/_ctypes.* | grep -o '/[^ ]* (' | tr -d '(' | sort -u)
"""


@pytest.fixture
def backend_name():
    return "docker"


@pytest.fixture(scope="session")
def bare_root(docker_client):
    """The files of the least image that can hold a sandbox, as a tar."""
    command = ["docker", "run", "--rm", "--network=none", "--log-driver=none", recipes.sandbox().tag, "sh", "-c", _BARE]
    return subprocess.run(command, capture_output=True, check=True).stdout


@pytest.fixture
def image_name(docker_client):
    """A name for an image. Whatever has it at the end is removed, with all that was built on it."""
    from docker.errors import APIError

    yield (name := f"localhost/plugbox-test:{os.urandom(6).hex()}")
    with suppress(APIError):
        own = docker_client.inspect_image(name)["Id"]
        for image in docker_client.images("localhost/plugbox-fitted"):
            if own in [layer["Id"] for layer in docker_client.history(image["Id"])]:
                docker_client.remove_image(image["Id"], force=True)
        docker_client.remove_image(name, force=True)


def with_docker(settings, **changes):
    return replace(settings, docker=replace(settings.docker, **changes))


def build(client, name, dockerfile):
    for message in client.build(fileobj=io.BytesIO(dockerfile.encode()), tag=name, forcerm=True, decode=True):
        assert "error" not in message, message
