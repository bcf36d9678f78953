"""The client under test in the official conformance suite: the SDK's client, on stdio, behind the bridge."""

import asyncio
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters, types


async def accept_defaults(_context, params):
    fields = params.requested_schema["properties"]
    return types.ElicitResult(action="accept", content={k: v["default"] for k, v in fields.items() if "default" in v})


async def main(url):
    bridge = StdioServerParameters(command=str(Path(sys.executable).with_name("plugbox-bridge")), args=[url])
    async with Client(bridge, mode="legacy", elicitation_callback=accept_defaults) as client:
        for tool in (await client.list_tools()).tools:
            await client.call_tool(tool.name, {"a": 2, "b": 3} if tool.name == "add_numbers" else {})


if __name__ == "__main__":
    asyncio.run(main(sys.argv[-1]))
