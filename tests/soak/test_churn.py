"""Sessions come and go, and the worker stays the same size."""

import asyncio
import re

import httpx

from tests.soak.census import census, resident_kib
from tests.soak.conftest import times
from tests.support.messages import tool_call
from tests.support.sandboxes import eventually
from tests.support.sessions import NOTES
from tests.support.worker import SESSIONS, inline, ok

AT_ONCE = 4
CALL = tool_call("add", text="hello")
#: In the full form this is about 500 bytes a session.
SLACK_KIB = 4 << 10


async def visit(http, name, configuration, extra):
    url = f"{SESSIONS}/{name}"
    report = ok(await http.put(url, json=configuration if extra else {}))
    if extra:
        assert report["servers"][0]["state"] == "ready"
        assert "Saved note 1." in (await http.post(f"{url}/mcp/notes", json=CALL)).text
    if extra == "exec":
        assert ok(await http.post(f"{url}/exec", json={"command": ["sh", "-c", "sleep 60 & exit 3"]}))["status"] == 3
    elif extra == "file":
        (await http.put(f"{url}/files/a/b", content=b"text")).raise_for_status()
    elif extra == "checkpoint":
        ok(await http.put(f"{url}/checkpoint", content=(await http.get(f"{url}/checkpoint")).content))
    elif extra == "client":
        hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "soak", "version": "1"}}
        ok(await http.post(f"{url}/mcp/notes", json=CALL | {"method": "initialize", "params": hello}))
    ok(await http.delete(url))


async def test_nothing_grows_with_the_sessions_that_have_been(worker, chance, counts):
    configuration = {"plugins": [inline(NOTES)]}
    extras = ["call", "exec", "file", "checkpoint", "client"]

    async def churn(plan):
        async def visitor():
            for extra in plan:
                counts["sessions"] += 1
                counts["of them with a server"] += bool(extra)
                await visit(http, f"s{counts['sessions']}", configuration, extra)

        async with httpx.AsyncClient(base_url=worker.url, headers=worker.headers, timeout=60, trust_env=False) as http:
            await asyncio.gather(*(visitor() for _ in range(AT_ONCE)))

    await churn(iter(extras * times(1, 20)))
    before, memory = census(worker), resident_kib(worker.process.pid)
    for stage in range(1, 5):
        await churn(iter(chance.choices([*extras, None], [4, 1, 1, 1, 1, 24], k=times(6, 2500))))
        counts[f"KiB gained after quarter {stage}"] = resident_kib(worker.process.pid) - memory
    await eventually(lambda: all(now <= before[name] for name, now in census(worker).items()))
    for name, now in census(worker).items():
        counts[name] = f"{before[name]} before, {now} after"
    assert census(worker)["processes"] == census(worker)["cgroups"] == 0
    # The first quarter fills the allocator's arenas, and the garbage collector's allowance.
    assert counts["KiB gained after quarter 4"] - counts["KiB gained after quarter 1"] < SLACK_KIB
    assert not re.search(r'"level": ?"error"', worker.log)
