"""A server of a format-1 session finds what it stored in its own download, from its very first start."""

import pytest

from plugbox import Configuration, load
from tests.installs.test_installs import NPX, READ, UVX, WRITE, run
from tests.sessions.archives import shell

BACK_TO_FORMAT_1 = "cp -a /plugbox/caches/p/. /plugbox/cache; rm -r /plugbox/homes /plugbox/caches"


@pytest.mark.parametrize("command", [NPX, UVX])
async def test_the_first_start_after_an_upgrade_has_the_servers_data(runner, make_plugin, settings, command):
    def configured(folder, program, *arguments):
        plugin = make_plugin("p", {"memo": {"command": program, "args": arguments}}, None, folder)
        return Configuration(plugins=[load(plugin, settings=settings)])

    session = await runner.open("old", configured("unprepared", "sh", "-c", command))
    await run(session, WRITE[command])
    await shell(session, BACK_TO_FORMAT_1)
    await session.stop()
    assert await run(await runner.open("old", configured("plain", *command.split())), READ[command]) == "kept"
