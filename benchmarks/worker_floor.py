"""The least that a tool call over HTTP into a sandbox can cost: `python -m benchmarks.worker_floor PORT COMMAND...`.

uvicorn hands each body to a second process, which stands for the guest and only copies it to the server. Answers go
back in order. Nothing checks a token, reads a message, remaps an id, bounds a size or writes a log.
"""

import asyncio
import os
import sys
from collections import deque
from subprocess import PIPE, Popen

import uvicorn
import uvloop

from plugbox.api.http.protocol import Protocol

COPIER = """
import os, select, subprocess, sys
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
sinks, poller = {0: server.stdin.fileno(), server.stdout.fileno(): 1}, select.epoll()
for source in sinks:
    poller.register(source, select.EPOLLIN)
while True:
    for source, _ in poller.poll():
        os.write(sinks[source], os.read(source, 1 << 17) or sys.exit())
"""


async def serve(port: int, guest: Popen[bytes]) -> None:
    loop, waiting, unended = asyncio.get_running_loop(), deque(), b""
    feed, output = guest.stdin.fileno(), guest.stdout.fileno()

    def answer() -> None:
        nonlocal unended
        *lines, unended = (unended + os.read(output, 1 << 17)).split(b"\n")
        for line in lines:
            waiting.popleft().set_result(line)

    async def app(scope, receive, send) -> None:
        body, reply, message = b"", b"", {"more_body": True}
        while message["more_body"]:
            body += (message := await receive())["body"]
        os.write(feed, body + b"\n")
        if b'"id"' in body:
            waiting.append(answered := loop.create_future())
            reply = await answered
        headers = [(b"mcp-session-id", b"1"), (b"content-length", b"%d" % len(reply))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": reply})

    loop.add_reader(output, answer)
    nothing = dict.fromkeys(("access_log", "proxy_headers", "server_header", "date_header"), False)
    await uvicorn.Server(uvicorn.Config(app, port=port, http=Protocol, lifespan="off", **nothing)).serve()


if __name__ == "__main__":
    with Popen([sys.executable, "-c", COPIER, *sys.argv[2:]], stdin=PIPE, stdout=PIPE) as copier:
        uvloop.run(serve(int(sys.argv[1]), copier))
