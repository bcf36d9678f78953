import os

import pytest

from tests.support.remote_mcp import RemoteServer


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("SSL_CERT_", "PLUGBOX_BRIDGE_")) or "CA_BUNDLE" in name:
            monkeypatch.delenv(name)


@pytest.fixture(params=["http", "sse"])
def transport(request):
    return request.param


@pytest.fixture
def server():
    with RemoteServer() as server:
        yield server
