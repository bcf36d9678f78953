"""What a server said of itself and listed, kept so that clients need not wait for its next start."""

from typing import Literal

from msgspec import Raw, Struct

from plugbox.relay.upstream import Greeting, Upstream
from plugbox_bridge import jsonrpc

#: The lists beside the tools: each one's method, its capability, and the member that holds its entries.
OTHER_LISTS = {
    "prompts/list": ("prompts", "prompts"),
    "resources/list": ("resources", "resources"),
    "resources/templates/list": ("resources", "resourceTemplates"),
}
MAX_PAGE_BYTES = 256 << 10


class Snapshot(Struct):
    """The stored form. A value of another `format` counts as none."""

    format: Literal[1]
    greeting: Greeting
    tools: list[Raw]
    #: The first page of each of `OTHER_LISTS` that the server gave.
    pages: dict[str, Raw]


async def first_pages(server: Upstream) -> dict[str, Raw]:
    pages = {}
    for method, (capability, member) in OTHER_LISTS.items():
        if capability in server.greeting.capabilities:
            answer = await server.ask(method, {})
            if answer.error and jsonrpc.problem(answer).code == jsonrpc.METHOD_NOT_FOUND:
                pages[method] = jsonrpc.raw({member: []})
            elif 0 < len(answer.result) <= MAX_PAGE_BYTES:
                pages[method] = answer.result.copy()
    return pages
