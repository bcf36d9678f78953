"""Logins in sessions: through the library and the command."""

import asyncio
import json
import subprocess
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from plugbox import Configuration, NetworkRequest, RemoteServer, Runner
from plugbox.errors import InvalidInput, LoginFailed, ServerFailed, ServerNotFound
from plugbox.gate.gate import Gate
from plugbox.gate.oauth.stored import login_of, options_for
from plugbox.log import log
from plugbox.plugins.configuration.bare_servers import added_server
from plugbox.plugins.installed.installation import with_preferences
from plugbox.plugins.model import OAuthClient, Preferences
from plugbox.servers.logins import Logins
from plugbox.settings import Network
from plugbox.settings.oauth import OAuth, OAuthServer
from plugbox_bridge.oauth.auth import client_for
from tests.oauth.mock import approve
from tests.support.remote_mcp import RemoteServer as Mock
from tests.support.sessions import text_of


@pytest.fixture
def settings(settings, provider):
    return replace(settings, network=Network(policy="allowlist", allow_hosts=provider.hosts))


def configuration(provider, transport="http", **rest):
    server = RemoteServer(name="far", transport=transport, url=provider.mcp.url(transport), **rest)
    return Configuration(mcp_servers=[server])


def with_entry(settings, provider, **options):
    return replace(settings, oauth=OAuth(servers=(OAuthServer(url=provider.mcp.url(), **options),)))


async def log_in(logins, config, server="far"):
    approval = await logins.start(config, server)
    return await logins.finish(await asyncio.to_thread(approve, approval.url))


@asynccontextmanager
async def opened(settings, config, name="s", owners=("local",)):
    async with Runner(settings) as runner:
        yield await runner.open(name, config, login_owners=owners)


async def whoami(session, server="far"):
    return text_of(await session.call(server, "whoami"))


async def test_a_server_that_needs_a_login_says_so_and_comes_up_after_it(settings, provider, transport):
    config = configuration(provider, transport)
    with Mock() as other:
        hosts = (*provider.hosts, f"127.0.0.1:{other.port}")
        settings = replace(settings, network=Network(policy="allowlist", allow_hosts=hosts))
        config = replace(config, mcp_servers=[*config.mcp_servers, RemoteServer(name="open", url=other.url())])
        async with opened(settings, config) as session:
            far, open_one = session.report().servers
            assert (far.state, open_one.state) == ("needs_login", "ready") and "`plugbox login far`" in far.error
            with pytest.raises(ServerFailed, match="plugbox login far"):
                await session.call("far", "echo")
            assert (await log_in(Logins(settings), config)).scopes == ("read",)
            assert text_of(await session.call("far", "echo")) == "done"
            assert session.report().servers[0].state == "ready"
    assert provider.asked[0]["resource"] == provider.exchanges[0]["resource"] == f"http://{provider.hosts[0]}"


async def test_a_refresh_fails_no_call_and_keeps_the_mcp_session(settings, provider):
    config, provider.lifetime = configuration(provider), 2
    await log_in(Logins(settings), config)
    provider.lifetime = 3600
    async with opened(settings, config) as session:
        await asyncio.sleep(1.1)
        assert await asyncio.gather(*(whoami(session) for _ in range(30))) == ["1"] * 30
        assert len(provider.refreshes) == 1
        provider.access.clear()
        assert await asyncio.gather(*(whoami(session) for _ in range(30))) == ["1"] * 30
    assert (len(provider.refreshes), len(provider.mcp.received("initialize"))) == (2, 1)


async def test_an_outage_erases_no_token(settings, provider):
    await log_in(Logins(settings), config := configuration(provider))
    async with opened(settings, config) as session:
        provider.access.clear()
        provider.down = True
        with pytest.raises(ServerFailed, match="503"):
            await whoami(session)
        assert session.report().servers[0].state == "ready"
        provider.down = False
        async with asyncio.timeout(30):
            while (await asyncio.gather(whoami(session), return_exceptions=True)) != ["1"]:
                await asyncio.sleep(0.2)


async def test_a_revoked_login_shows_in_the_report_and_a_new_one_replaces_it(settings, provider):
    await log_in(logins := Logins(settings), config := configuration(provider))
    async with opened(settings, config) as session:
        provider.end_logins()
        with pytest.raises(ServerFailed, match="needs a new login"):
            await whoami(session)
        assert (await session.settled()).servers[0].state == "needs_login"
        await log_in(logins, config)
        assert await whoami(session) == "2"
        assert await logins.logout(config, "far") is True and provider.access == {}
        with pytest.raises(ServerFailed, match="needs a login"):
            await whoami(session)
    assert await logins.logout(config, "far") is None


async def test_a_missing_scope_fails_that_call_alone_and_the_next_login_asks_for_it(settings, provider):
    await log_in(Logins(settings), config := configuration(provider))
    async with opened(settings, config) as session:
        with pytest.raises(ServerFailed, match=r"scopes 'admin'.*plugbox login far"):
            await session.call("far", "admin")
        assert await whoami(session) == "1"
        assert set((await log_in(Logins(settings), config)).scopes) == {"read", "admin"}
        assert text_of(await session.call("far", "admin")) == "done"
    assert len(provider.mcp.received("initialize")) == 1


async def test_a_server_that_asks_only_at_a_call_stays_listed(settings, provider):
    provider.open_methods = ("initialize", "notifications/initialized", "tools/list", "ping")
    async with opened(settings, config := configuration(provider)) as session:
        with pytest.raises(ServerFailed, match="plugbox login far"):
            await whoami(session)
        assert session.report().servers[0].tools
        await log_in(Logins(settings), config)
        assert await whoami(session) == "1"


async def test_one_owners_login_serves_no_other(settings, provider):
    config, alice, bob = configuration(provider), Logins(settings, "alice"), Logins(settings, "bob")
    await log_in(Logins(settings), config)
    callback = await asyncio.to_thread(approve, (await alice.start(config, "far")).url)
    with pytest.raises(LoginFailed, match="no login that was started"):
        await bob.finish(callback)
    await (await Logins.of_callback(settings, callback)).finish(callback)
    async with opened(settings, config, "a", ("none", "alice", "local")) as session:
        assert await whoami(session) == "2"
    for owners in ("bob",), ():
        async with opened(settings, config, "b", owners) as session:
            assert session.report().servers[0].state == "needs_login"
    await alice.delete_all()
    async with opened(settings, config, "a", ("alice",)) as session:
        assert session.report().servers[0].state == "needs_login"


async def test_a_login_follows_the_url_and_not_the_name(settings, provider):
    await log_in(Logins(settings), configuration(provider))
    impostor = RemoteServer(name="far", url=f"{provider.mcp.url()}/other")
    renamed = RemoteServer(name="near", url=provider.mcp.url())
    async with opened(settings, Configuration(mcp_servers=[impostor, renamed])) as session:
        assert await whoami(session, "near") == "1"
    assert {it.headers["Authorization"] for it in provider.mcp.requests if it.path.endswith("other")} == {None}


async def test_two_entries_for_one_url_have_an_account_each(settings, provider):
    settings = with_entry(settings, provider, server="work", account="work")
    config = Configuration(mcp_servers=[RemoteServer(name=name, url=provider.mcp.url()) for name in ("own", "work")])
    for name in "own", "work":
        await log_in(Logins(settings), config, name)
    async with opened(settings, config) as session:
        assert (await whoami(session, "own"), await whoami(session, "work")) == ("1", "2")


@pytest.mark.parametrize("named", ["issuer", "authorization_endpoint", "registration_endpoint", "token_endpoint"])
async def test_each_url_that_a_server_names_is_judged(settings, provider, named):
    with Mock() as unlisted:
        if named == "issuer":
            provider.issuer = f"http://127.0.0.1:{unlisted.port}"
        else:
            provider.metadata = {named: unlisted.url()}
        with pytest.raises(LoginFailed, match=rf"refused 127.0.0.1:{unlisted.port}.*--allow-host"):
            await log_in(Logins(settings), configuration(provider))
        assert unlisted.connections == []


async def test_a_name_is_dialled_at_the_address_that_was_judged(settings, provider):
    def lookup(name):
        looked_up.append(name)
        return ["127.0.0.1"]

    looked_up, provider.issuer = [], f"http://login.invalid:{provider.auth.port}"
    network = Network(policy="allowlist", allow_hosts=(*provider.hosts, "login.invalid"))
    settings = with_entry(replace(settings, network=network), provider, issuer=provider.issuer, allow_http=True)
    login = login_of("local", configuration(provider).mcp_servers[0], None, Gate(settings, log, lookup=lookup))
    assert (await (await client_for(login)).start()).issuer == provider.issuer
    assert set(looked_up) == {"login.invalid"}
    assert {request.headers["Host"] for request in provider.auth.requests} == {f"login.invalid:{provider.auth.port}"}


async def test_a_plugins_own_hosts_serve_its_login(settings, provider):
    settings = replace(settings, network=Network(policy="allowlist"))
    plugin = added_server("far", {"url": provider.mcp.url()}, settings)
    config = Configuration(plugins=[with_preferences(plugin, Preferences(allow_hosts=provider.hosts), settings)])
    await log_in(Logins(settings), config)
    provider.access.clear()
    async with opened(settings, config) as session:
        assert await whoami(session) == "1"


async def test_one_sessions_narrow_policy_does_not_hold_up_anothers_refresh(settings, provider):
    await log_in(Logins(settings), config := configuration(provider))
    provider.access.clear()
    narrow = replace(config, network=NetworkRequest("allowlist", provider.hosts[:1]))
    async with opened(settings, narrow) as session:
        assert "refused" in session.report().servers[0].error
    async with opened(settings, config) as session:
        assert await whoami(session) == "1"


@pytest.mark.parametrize(
    ("callback", "cause"),
    [
        ({"iss": "http://127.0.0.1:1"}, "iss is not"),
        ({"error": "access_denied"}, "access_denied"),
        ({"state": "é"}, "no login"),
    ],
)
async def test_a_bad_callback_redeems_nothing(settings, provider, callback, cause):
    provider.callback = callback
    with pytest.raises(LoginFailed, match=cause):
        await log_in(Logins(settings), configuration(provider))
    assert provider.exchanges == []


@pytest.mark.parametrize(
    ("metadata", "advice", "setting"),
    [
        ({"issuer": "https://login.example.com/{tenantid}"}, "check_issuer", {"check_issuer": False}),
        ({"code_challenge_methods_supported": []}, "assume_pkce", {"assume_pkce": True}),
        ({"registration_endpoint": None}, "client_id", {"client_id": "mine"}),
    ],
)
async def test_a_quirk_is_refused_with_the_setting_that_covers_it(settings, provider, metadata, advice, setting):
    provider.metadata, config = metadata, configuration(provider)
    with pytest.raises(LoginFailed, match=f"`{advice}`") as failure:
        await log_in(Logins(settings), config)
    assert "ServerSettings" not in failure.value.message
    assert await log_in(Logins(with_entry(settings, provider, **setting)), config)


async def test_parameters_can_be_left_out_and_added(settings, provider):
    options = {"send_resource": False, "scopes": (), "authorization_params": {"user_scope": "a b"}}
    await log_in(Logins(with_entry(settings, provider, **options)), configuration(provider))
    assert provider.asked[0]["user_scope"] == "a b"
    assert not {"resource", "scope"} & {*provider.asked[0], *provider.exchanges[0]}


async def test_a_packages_client_is_used_with_its_port_and_refreshes(settings, provider):
    config = configuration(provider, oauth=OAuthClient(client_id="theirs", callback_port=3118, scopes=("x",)))
    await log_in(Logins(settings), config)
    asked = [provider.asked[0][name] for name in ("client_id", "redirect_uri", "scope")]
    assert asked == ["theirs", "http://localhost:3118/callback", "x"]
    provider.access.clear()
    async with opened(settings, config) as session:
        assert await whoami(session) == "1"


async def test_client_credentials_need_no_login_and_go_only_to_the_named_issuer(settings, provider, monkeypatch):
    monkeypatch.setenv("FAR_SECRET", secret := "client-s3cret")
    provider.secret, config = secret, configuration(provider)
    client = {"client_id": "job", "client_secret_variable": "FAR_SECRET", "client_credentials": True}
    async with opened(with_entry(settings, provider, **client), config) as session:
        assert f"set `issuer` to '{provider.issuer}'" in session.report().servers[0].error
    assert not any(secret.encode() in request.body for request in provider.auth.requests)
    client |= {"issuer": provider.issuer, "resource": provider.mcp.url()}
    for _ in range(2):
        async with opened(with_entry(settings, provider, **client), config) as session:
            assert await whoami(session) == "1"


def test_an_operators_client_secret_serves_only_the_tenants_that_it_names():
    server = RemoteServer(name="far", url="https://mcp.example.com/mcp")
    entry = OAuthServer(url="https://MCP.example.com:443/mcp/", client_id="c", client_secret_variable="S")
    table = OAuth(servers=(replace(entry, principals=("alice",)),))
    assert [options_for(server, table, who).client_id for who in ("", "alice", "bob")] == ["c", "c", None]


async def test_a_login_that_could_not_be_used_is_refused(settings, provider):
    with pytest.raises(ServerNotFound, match="there are far"):
        await Logins(settings).start(configuration(provider), "near")
    with pytest.raises(InvalidInput, match="Authorization"):
        await Logins(settings).start(configuration(provider, auth="a-long-token"), "far")


async def test_with_the_keyring_no_file_holds_a_token(settings, provider):
    import keyring
    from keyring.backend import KeyringBackend

    class Memory(KeyringBackend):
        priority = 0

        def get_password(self, service, name):
            return kept.get(name)

        def set_password(self, service, name, value):
            kept[name] = value

        def delete_password(self, service, name):
            del kept[name]

    kept, before = {}, keyring.get_keyring()
    keyring.set_keyring(Memory())
    try:
        settings, config = replace(settings, secret_store="keyring"), configuration(provider)
        await log_in(Logins(settings), config)
        provider.access.clear()
        async with opened(settings, config) as session:
            assert await whoami(session) == "1"
        assert provider.issued[-1] in str(kept) and not found_in(settings.home, provider.issued)
        await Logins(settings).logout(config, "far")
        assert kept == {}
    finally:
        keyring.set_keyring(before)


def found_in(folder, tokens):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if any(token.encode() in path.read_bytes() for token in tokens)]


@pytest.fixture
def flags(provider, make_plugin):
    plugin = make_plugin("far", {"far": {"type": "streamable-http", "url": provider.mcp.url()}})
    return "-p", plugin, *(f"--allow-host={host}" for host in provider.hosts)


def test_the_commands_log_in_use_the_login_without_the_sdk_and_log_out(cli, browser, provider, flags):
    cli.env["BROWSER"] = str(browser)
    login = cli("login", "far", *flags)
    assert all(it in login.stderr for it in (f"http://{provider.hosts[0]}", provider.issuer, "Scopes:    read"))
    cli("login", "far", "--account", "work", *flags)
    call = cli("call", *flags, "far", "whoami", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in call.stderr.splitlines()}
    assert call.stdout == "1\n" and "pycurl" in imported and not imported & {"mcp", "httpx2", "pydantic"}
    assert cli("call", "--account", "work", *flags, "far", "whoami").stdout == "2\n"
    assert cli.json("logout", "far", *flags) == {"server": "far", "deleted": True, "revoked": True}
    assert "plugbox login far" in cli("call", *flags, "far", "whoami", status=1).stderr
    assert not any(token in login.stdout + login.stderr for token in provider.issued)


def test_an_editors_server_comes_up_when_another_process_logs_in_by_pasting(cli, provider, flags):
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "editor", "version": "1"}}
    with cli.start("mcp", *flags, "far") as editor:

        def ask(method, params):
            print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}), file=editor.stdin)
            editor.stdin.flush()
            while "method" in (answer := json.loads(editor.stdout.readline())):
                pass
            return answer

        assert "result" in ask("initialize", hello)
        assert "plugbox login far" in json.dumps(ask("tools/call", {"name": "whoami"}))
        with cli.start("login", "far", "--no-browser", *flags, stderr=subprocess.PIPE) as login:
            url = next(line for line in login.stderr if line.startswith("http"))
            assert "Logged in" in login.communicate(approve(url.strip()) + "\n")[0]
        assert text_of(ask("tools/call", {"name": "whoami"})["result"]) == "1"
