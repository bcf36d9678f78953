"""Gates on real sandboxes, with a resolver of the test's own, so that no test asks the machine's."""

import os

import msgspec
import pytest

from plugbox.gate.gate import Gate
from plugbox.settings import Grants, Network
from tests.gate.servers import Web
from tests.support.logs import Recorded


class Names(dict):
    """Every name under `.test` is the host's loopback."""

    def __init__(self):
        self.asked = []

    def __call__(self, name):
        self.asked.append(name)
        if name in self or name.endswith(".test"):
            return self.get(name, ["127.0.0.1"])
        raise OSError("no such name")


@pytest.fixture(autouse=True)
def _operator_without_proxy_or_index(monkeypatch):
    for name in os.environ:
        if name.lower().endswith(("_proxy", "_index", "_index_url", "_registry")):
            monkeypatch.delenv(name)


@pytest.fixture
def names():
    return Names()


@pytest.fixture
def audit():
    return Recorded()


@pytest.fixture
async def make_gate(settings, names, audit):
    gates = []

    def make(*hosts, grants=None, **network):
        network = Network(allow_hosts=hosts, **network)
        changed = msgspec.structs.replace(settings, network=network, grants=grants or Grants())
        gates.append(Gate(changed, audit, lookup=names))
        return gates[-1]

    yield make
    for gate in gates:
        gate.detach()


@pytest.fixture
def open_gate(make_gate, sandbox):
    async def attach(*hosts, **network):
        gate = make_gate(*hosts, **network)
        await gate.attach(sandbox)
        return gate

    return attach


@pytest.fixture
def web():
    with Web() as server:
        yield server
