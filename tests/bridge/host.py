"""Plays the MCP client of a `Bridge`."""

import asyncio
import itertools
import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from plugbox_bridge import Bridge, Remote

COMMAND = str(Path(sys.executable).with_name("plugbox-bridge"))
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


class Host:
    def __init__(self, bridge):
        self.bridge, self.ids = bridge, itertools.count(1)

    def send(self, **message):
        self.bridge.send(json.dumps({"jsonrpc": "2.0", **message}).encode())

    def start(self, tool, **arguments):
        self.send(id=(key := next(self.ids)), method="tools/call", params={"name": tool, "arguments": arguments})
        return key

    async def next(self):
        return json.loads(await asyncio.wait_for(self.bridge.receive(), 30))

    async def answer_to(self, key):
        """The very next message must be that answer: the bridge's own traffic is not for the client to see."""
        answer = await self.next()
        assert answer.get("id") == key and "method" not in answer, answer
        return answer

    async def request(self, method, params=None):
        self.send(id=(key := next(self.ids)), method=method, params=params or {})
        return await self.answer_to(key)

    async def call(self, tool, **arguments):
        return await self.answer_to(self.start(tool, **arguments))

    async def works(self):
        return text(await self.call("echo", text="héllo")) == "héllo"


def text(answer):
    assert "result" in answer, answer
    return answer["result"]["content"][0]["text"]


async def until(server, condition):
    await asyncio.to_thread(server.wait_until, condition)


@asynccontextmanager
async def bridged(url, transport="http", **options):
    async with Bridge(Remote(url, transport, **options)) as bridge:
        yield Host(bridge)


@asynccontextmanager
async def session(server, transport="http", url=None, **options):
    async with bridged(url or server.url(transport), transport, **options) as host:
        answer = await host.request("initialize", HELLO)
        assert "result" in answer, answer
        host.send(method="notifications/initialized")
        await host.request("ping")
        await until(server, lambda: server.streams)
        yield host


async def first_error(url, transport="http", **options):
    async with bridged(url, transport, **options) as host:
        return (await host.request("initialize", HELLO))["error"]
