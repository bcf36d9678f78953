"""A token stays in the worker, even when the server echoes it."""

import gzip
import json

from msgspec.structs import replace

from plugbox import Runner
from plugbox.log import configure
from plugbox.servers.logins import Logins
from plugbox.settings import Network
from tests.oauth.test_sessions import configuration, found_in, log_in
from tests.support.agents import take_turn
from tests.support.model import Call, Say

#: Prints every file in the folders that a sandbox can write, and each process's environment and command line.
DUMP = (
    "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; find /workspace /plugbox /plugbox-tmp /tmp -type f -exec cat {} +"
)


async def test_no_token_is_in_the_sandbox_its_checkpoint_the_logs_or_the_models_requests(
    settings, provider, clients_on_path, model, capfd
):
    network = Network(policy="allowlist", allow_hosts=provider.hosts)
    settings, config = replace(settings, network=network, log_level="debug"), configuration(provider)
    try:
        async with Runner(settings) as runner:
            await log_in(Logins(settings), config)
            session = await runner.open("s", config)
            provider.access.clear()
            model.script(Call("mirror", server="far"), Say("Done."))
            events = await take_turn(session, "Go on.", agent="pi", model="mock")
            async with session.checkpoint() as checkpoint:
                archive = gzip.decompress(b"".join([chunk async for chunk in checkpoint]))
            places = {
                "sandbox": (await session.exec(["sh", "-c", DUMP])).stdout,
                "checkpoint": archive,
                "model": json.dumps([request.body for request in model.requests]).encode(),
                "events": repr(events).encode(),
            }
    finally:
        configure("warning")
    assert all(b"You sent Bearer [redacted]" in content for content in places.values())
    places["log"] = capfd.readouterr().err.encode()
    assert b"mirror" in places["log"] and len(provider.issued) == 4
    assert [name for name, content in places.items() for token in provider.issued if token.encode() in content] == []
    assert {path.relative_to(settings.home).parts[0] for path in found_in(settings.home, provider.issued)} == {"logins"}
