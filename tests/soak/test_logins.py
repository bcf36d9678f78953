"""A login's refresh is killed at a random moment, or its authorization server fails half-way."""

import asyncio
import io
import signal
import subprocess
import threading
import time

import pytest

from plugbox.errors import LoginFailed, ServerFailed
from plugbox.servers.logins import Logins
from tests.oauth.conftest import provider
from tests.oauth.test_sessions import configuration, flags, log_in, opened, settings, whoami
from tests.soak.conftest import times

__all__ = ["flags", "provider", "settings"]

#: What becomes of an answer on its way.
FAULTS = {
    "no answer": lambda answer: b"",
    "half a head": lambda answer: answer[:20],
    "half a body": lambda answer: answer[:-9],
    "an error": lambda answer: b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n",
    "a login page": lambda answer: b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: 6\r\n\r\n<html>",
    "an empty object": lambda answer: (
        b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n{}"
    ),
}


def fail_once(provider, path, fault):
    """The server does its work for the next such request, and then its answer is damaged."""

    def intercept(request, exchange):
        if path not in request.path:
            return usual(request, exchange)
        provider.auth.intercept, wire, exchange.wfile = usual, exchange.wfile, io.BytesIO()
        usual(request, exchange)
        wire.write(FAULTS[fault](exchange.wfile.getvalue()))
        exchange.wfile, exchange.close_connection = wire, True
        return True

    usual, provider.auth.intercept = provider.auth.intercept, intercept


async def test_a_refresh_that_fails_half_way_is_named_and_loses_no_login(
    settings, provider, monkeypatch, chance, counts
):
    monkeypatch.setattr("mcp.client.oauth._backoff._BACKOFF_SECONDS", [0])
    # The SDK gives a login up when token after token is rejected within this time of its issue.
    monkeypatch.setattr("mcp.client.oauth._token_state._REJECTION_INTERVAL_SECONDS", 0)
    provider.detects_reuse = False
    await log_in(Logins(settings), config := configuration(provider))
    async with opened(settings, config) as session:
        for fault in chance.sample(list(FAULTS) * times(1, 5), len(FAULTS) * times(1, 5)):
            provider.access.clear()
            fail_once(provider, "/token", fault)
            try:
                assert await whoami(session) == "1"
            except ServerFailed as error:
                assert "token" in error.message.lower() or provider.issuer in error.message
                assert not any(token[:16] in error.message for token in provider.issued)
                counts["calls that failed"] += 1
            assert await whoami(session) == "1"
            counts["refreshes that failed half-way"] += 1


async def test_a_login_that_fails_half_way_leaves_the_last_one_and_can_be_repeated(settings, provider, chance, counts):
    plans = [(path, fault) for path in ("/.well-known/", "/new", "/token") for fault in FAULTS]
    config = configuration(provider)
    for number, (path, fault) in enumerate(chance.sample(plans, times(2, len(plans)))):
        logins, before = Logins(settings, owner := f"user{number}"), None
        if path == "/token":
            await log_in(logins, config)
            before = str(len(provider.exchanges))
        fail_once(provider, path, fault)
        try:
            await log_in(logins, config)
        except LoginFailed as error:
            assert not any(token[:16] in error.message for token in provider.issued)
            counts["logins that failed"] += 1
            async with opened(settings, config, owners=(owner,)) as session:
                if before:
                    assert await whoami(session) == before
                else:
                    assert session.report().servers[0].state == "needs_login"
            await log_in(logins, config)
        async with opened(settings, config, owners=(owner,)) as session:
            assert await whoami(session) == str(len(provider.exchanges))
        counts["logins that met a fault"] += 1


@pytest.mark.parametrize("how", ["SIGKILL", "SIGTERM"])
async def test_a_command_that_is_ended_in_a_refresh_holds_up_no_other_and_loses_no_login(
    cli, settings, provider, flags, how, chance, counts
):
    """A kill can lose the server's answer, which no client can help. Only then may the old token be used again."""

    def intercept(request, exchange):
        asked.set()
        time.sleep(delay)
        try:
            return usual(request, exchange)
        finally:
            done.set()

    usual, config = provider.auth.intercept, configuration(provider)
    provider.detects_reuse, delay = how == "SIGTERM", 0.1
    for pause in times([0], [chance.uniform(0, 1.5 * delay) for _ in range(times(1, 12))]):
        await log_in(Logins(settings), config)
        asked, done, provider.auth.intercept = threading.Event(), threading.Event(), intercept
        provider.access.clear()
        with cli.start("call", *flags, "far", "whoami", stderr=subprocess.PIPE) as command:
            assert await asyncio.to_thread(asked.wait, 60)
            await asyncio.sleep(pause)
            command.send_signal(signal.Signals[how])
            assert "Traceback" not in command.communicate(timeout=60)[1]
        counts[f"commands that got {how}"] += 1
        assert await asyncio.to_thread(done.wait, 60)
        provider.auth.intercept = usual
        # The SDK's own lock on a refresh lasts 75 s.
        async with asyncio.timeout(40), opened(settings, config) as session:
            assert await whoami(session) == str(len(provider.exchanges))
    counts["refresh tokens that were sent twice"] = len(provider.refreshes) - len(set(provider.refreshes))
