"""Whatever either side says, each request gets one answer and nothing raises."""

import asyncio
import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from plugbox_bridge.metadata import REVISION_KEY
from tests.bridge.host import bridged

odd = st.sampled_from([None, True, 0, -32020, 1.5, 10**30, "", "é\r\n", "\ud83d", [], {}, [[]], {"a": "\udc00"}])
marked = st.builds(
    lambda mark, kind: {"properties": {"a": {"x-mcp-header": mark, "type": kind}}},
    odd | st.just("A"),
    odd | st.just("string"),
)
tools = st.lists(odd | st.fixed_dictionaries({"name": odd | st.just("t"), "inputSchema": odd | marked}), max_size=2)
results = odd | st.fixed_dictionaries({}, optional={"protocolVersion": odd, "tools": odd | tools, "nextCursor": odd})
errors = odd | st.fixed_dictionaries(
    {"code": odd, "message": odd, "data": odd | st.fixed_dictionaries({"supported": odd})}
)
replies = st.fixed_dictionaries({}, optional={"id": odd, "result": results, "error": errors})
params = odd | st.fixed_dictionaries(
    {"_meta": odd | st.fixed_dictionaries({REVISION_KEY: odd | st.just("2026-07-28")})},
    optional={"name": odd | st.just("t"), "uri": odd, "arguments": st.fixed_dictionaries({"a": odd})},
)
methods = st.sampled_from(["initialize", "tools/list", "tools/call", "resources/subscribe", "é\r\n\ud83d"])
keys = st.sampled_from([0, -1, 10**30, 1.5, "", "é😀"])
exchanges = st.tuples(keys, methods, params, st.sampled_from([200, 200, 400, 404]), replies)


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(st.lists(exchanges, min_size=1, max_size=3))
def test_odd_values_in_any_member_still_bring_one_answer(server, script):
    async def play():
        raised = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: raised.append(context))
        async with bridged(server.url()) as host:
            for key, method, sent, status, reply in script:
                server.intercept = lambda r, x, status=status, reply=reply: x.reply(
                    status, {"id": r.message.get("id")} | reply
                )
                host.send(id=key, method=method, params=sent)
                answer = await asyncio.wait_for(host.bridge.receive(), 10)
                assert (json.loads(answer)["id"], raised) == (key, [])
        assert await host.bridge.receive() is None

    asyncio.run(play())
