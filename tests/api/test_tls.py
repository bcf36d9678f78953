"""TLS for the listener, and between workers."""

import asyncio
import ssl
from contextlib import aclosing

import httpx
import pytest
import trustme

from plugbox.api.cluster.forwarding import Forwarder, NotDelivered
from plugbox.api.http.tls import load_tls
from plugbox.errors import InvalidInput
from plugbox.settings import Worker
from tests.support.worker import ok


@pytest.fixture
def certified(tmp_path):
    """Gives the settings of a worker whose certificate has these names. One authority issues them all."""
    (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "authority")

    def settings(*names):
        authority.issue_cert(*names).private_key_and_cert_chain_pem.write_to_path(tmp_path / names[0])
        return Worker(tls_certificate=str(tmp_path / names[0]), tls_authority=str(tmp_path / "authority"))

    return settings


async def forward(settings, url):
    """The status with which a worker that has these settings gets `/healthz` from another."""
    scope, sent = {"method": "GET", "headers": [], "raw_path": b"/healthz", "query_string": b""}, asyncio.Queue()
    async with aclosing(Forwarder(load_tls(settings))) as forwarder:
        await forwarder.forward(url, scope, asyncio.Queue().get, sent.put)
    return sent.get_nowait()["status"]


async def test_a_worker_speaks_only_tls_and_trusts_only_peers_with_its_own_name(start_worker, certified):
    worker = start_worker(worker=(own := certified("plugbox.example", "127.0.0.1")))
    trust, plain = ssl.create_default_context(cafile=own.tls_authority), worker.url.replace("https:", "http:")
    assert ok(httpx.get(f"{worker.url}/healthz", verify=trust, trust_env=False))
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{plain}/healthz", trust_env=False)

    assert await forward(own, worker.url) == 200
    without_authority = Worker(tls_certificate=own.tls_certificate)
    for settings, url in (certified("other.example"), worker.url), (without_authority, worker.url), (own, plain):
        with pytest.raises(NotDelivered):
            await forward(settings, url)


def test_files_that_are_missing_or_do_not_fit_are_named(certified):
    first, second = certified("a.example").tls_certificate, certified("b.example").tls_certificate
    for fields in {"tls_key": first}, {"tls_certificate": "/absent"}, {"tls_certificate": first, "tls_key": second}:
        with pytest.raises(InvalidInput, match="tls_certificate"):
            load_tls(Worker(**fields))
