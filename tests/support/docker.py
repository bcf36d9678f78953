"""Fixtures for the Docker back end. They use the engine that the `docker` command would."""

import asyncio
from contextlib import aclosing, asynccontextmanager, closing, suppress

import pytest

from plugbox.errors import SandboxError
from plugbox.sandbox.backend import Mounts, new_storage, open_backend
from plugbox.sandbox.docker import recipes
from plugbox.sandbox.docker.container import HOME_LABEL
from plugbox.sandbox.docker.engine import Engine
from plugbox.sandbox.sandbox import Sandbox
from plugbox.settings import Docker, Settings
from tests.support.needs import lacking

#: The image with the agents is the sandbox image and more, so it serves every test.
DOCKER = Docker(agents=True)


def containers(client, home):
    return client.containers(all=True, filters={"label": f"{HOME_LABEL}={home}"})


def volumes(client, home):
    return [each["Name"] for each in client.volumes({"label": f"{HOME_LABEL}={home}"})["Volumes"] or []]


def _in_a_loop(work):
    """Unlike `asyncio.run`, this leaves the current test's loop in place."""
    with closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(work)


@pytest.fixture(scope="session")
def docker_client():
    """The SDK's client, on an engine that has the images."""
    with closing(Engine()) as engine:
        try:
            client = _in_a_loop(engine.client())
        except SandboxError as error:
            lacking(f"a Docker engine (scripts/prepare-docker starts one): {error}")
        # A first sandbox would build them, from the internet.
        if not all(client.images(recipe.tag) for recipe in (recipes.sandbox(), recipes.agents())):
            lacking("the images (scripts/prepare-docker builds them)")
        yield client


@pytest.fixture
async def engine_socket(docker_client):
    with closing(Engine()) as engine:
        await engine.client()
        return engine.socket or lacking("a Docker engine on a unix socket")


@pytest.fixture
def docker_settings(docker_client, home):
    from docker.errors import APIError

    yield Settings(home=home, sandbox="docker", docker=DOCKER)
    for container in containers(docker_client, home):
        with suppress(APIError):  # It may be removing itself.
            docker_client.remove_container(container["Id"], v=True, force=True)
        with suppress(APIError):
            docker_client.wait(container["Id"], condition="removed")
    for volume in volumes(docker_client, home):
        docker_client.remove_volume(volume, force=True)


@asynccontextmanager
async def started(settings, storage=None, workspace=None):
    """A sandbox on a back end of its own. Its storage stays."""
    async with aclosing(open_backend(settings)) as backend:
        sandbox = await Sandbox.start(backend, storage or new_storage(), Mounts(workspace))
        async with aclosing(sandbox):
            yield sandbox


async def refusal(settings):
    """Why a sandbox with these settings does not start."""
    with pytest.raises(SandboxError) as raised:
        async with started(settings):
            pass
    return raised.value.message
