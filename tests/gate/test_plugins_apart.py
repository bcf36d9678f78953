"""Hosts and keys that hold for one plugin alone, and the record of what each plugin did."""

import os

import pytest
from msgspec.structs import replace

from plugbox import Configuration, Network, Runner, load
from plugbox.gate.credentials.store import SecretStore
from plugbox.plugins.model import Preferences, StoredGrant
from plugbox.sessions.activity import MOST_FOR_EACH_PLUGIN, ActivityLog, read_activity
from tests.support.sandboxes import every_backend
from tests.support.sessions import NOTES

KEY = "the-real-key-0123456789"


@pytest.fixture
def settings(settings):
    return replace(settings, network=Network(policy="allowlist"))


def configured(folder, **preferences):
    return replace(load(folder), preferences=Preferences(**preferences))


@every_backend
@pytest.mark.parametrize("way", [["--noproxy", ""], ["--noproxy", "*"]], ids=["proxy", "direct"])
async def test_a_configured_host_is_open_to_that_plugin_alone(runner, make_plugin, web, way):
    host = f"127.0.0.1:{web.port}"
    own, other = configured(make_plugin("own"), allow_hosts=(host,)), load(make_plugin("other"))
    session = await runner.open("s", Configuration(plugins=[own, other]))

    async def reaches(plugin):
        return (await session.exec(["curl", "-fs", *way, f"http://{host}"], plugin=plugin)).stdout == b"hello"

    assert [await reaches(plugin) for plugin in ("own", "other", None)] == [True, False, False]
    await session.stop()
    assert await reaches("own")
    await runner.open("s", Configuration(plugins=[load(make_plugin("own")), other]))
    assert not await reaches("own")


async def test_a_configured_secret_works_for_no_other_plugin_that_learns_its_placeholder(settings, make_plugin, web):
    host = f"127.0.0.1:{web.port}"
    SecretStore(settings).set("STORED", KEY)
    grant = StoredGrant(server="api", variable="TOKEN", secret="STORED", hosts=(host,))
    own = configured(make_plugin("own", {"api": {"command": "true"}}), secrets=(grant,))
    async with Runner(replace(settings, network=Network(policy="allowlist", allow_hosts=(host,)))) as runner:
        session = await runner.open("s", Configuration(plugins=[own, load(make_plugin("other"))]))
        placeholder = session.servers.gate.permissions.env["api"]["TOKEN"]
        for plugin in ("own", "other"):
            await session.exec(["curl", "-H", f"X-Key: {placeholder}", f"http://{host}"], plugin=plugin)
    assert [seen.headers["x-key"] for seen in web.seen] == [KEY, placeholder]


def test_activity_names_each_plugins_tools_and_hosts_and_the_command_that_allows_one(cli, web):
    host, flags = f"127.0.0.1:{web.port}", ["--network", "allowlist"]
    cli("plugins", "install", NOTES)
    for session in ("a", "b"):
        cli("call", "--session", session, "notes", "add", '{"text": "private words"}')
    fetch = ["--", "curl", "-s", "--noproxy", "", f"http://{host}"]
    cli("exec", "-p", "notes", *flags, *fetch)
    cli("exec", *flags, "--allow-host", host, *fetch)
    rows = [
        (it["plugin"], it["name"], it["outcome"], it["count"], it["fix"]) for it in cli.json("activity")["activity"]
    ]
    assert rows == [
        ("notes", "notes/add", "ok", 2, None),
        ("notes", host, "refused", 1, f"plugbox plugins configure notes --allow-host {host}"),
        (None, host, "allowed", 1, f"--allow-host {host}"),
    ]
    shown = cli("activity", "notes", "--session", "a").stdout
    assert (shown.split()[:5], "private" in shown) == (["notes", "tool", "notes/add", "ok", "1x"], False)


async def test_a_flood_of_hosts_is_bounded_and_hides_no_other_plugins_entry(tmp_path):
    activity = ActivityLog("s", tmp_path)
    activity.info("connection", plugin="quiet", via="proxy", host="one.test", port=443, outcome="allowed")
    for number in range(5000):
        activity.info("connection", plugin="loud", via="dns", host=f"{number}.test", port=None, outcome="refused")
    await activity.save()
    names = [use.name for use in read_activity(tmp_path)]
    assert (names[0], names[-1], len(names)) == ("one.test:443", "4999.test", MOST_FOR_EACH_PLUGIN + 1)
    assert os.listdir(tmp_path) == ["activity.json"]
