"""The image that holds the agents' clients."""

import json

import pytest
from msgspec.structs import replace

from plugbox.settings import Docker
from tests.support.docker import started
from tests.support.needs import ROOT
from tests.support.sandboxes import run

PINS = json.loads((ROOT / "scripts/tools/agents/package.json").read_text())
CLIENTS = {
    "codex": PINS["dependencies"]["@openai/codex"],
    "pi": PINS["dependencies"]["@earendil-works/pi-coding-agent"],
    "goose": PINS["optionalDependencies"]["@aaif/goose-binary-linux-x64"],
}


@pytest.mark.parametrize("agents", [True, False])
async def test_the_pinned_clients_are_in_the_larger_image_alone(docker_settings, agents):
    async with started(replace(docker_settings, docker=Docker(agents=agents))) as sandbox:
        for client, version in CLIENTS.items():
            ran = await run(sandbox, "sh", "-c", f"{client} --version")
            assert version in ran.stdout if agents else ran.status == 127, ran
