"""`offline_editor.py COMMAND…` runs a real client against the mock model, and prints what the model was sent.

Start it in a network namespace of its own, where the client can reach nothing else.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys

from tests.support.model import Call, MockModel, Say

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
with socket.socket() as control:
    fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
with MockModel() as model:
    # Claude Code offers a server's tool only once the model has searched for it.
    search = [Call("ToolSearch", {"query": "select:mcp__plugbox__own__facts"})] * (sys.argv[1] == "claude")
    model.script(*search, Call("facts"), Call("skill", {"name": "tidy"}, server="plugbox"), Say("Done."))
    env = os.environ | {"ANTHROPIC_BASE_URL": model.url.removesuffix("/v1"), "ANTHROPIC_API_KEY": model.key}
    command = [word.replace("MODEL_URL", model.url) for word in sys.argv[1:]]
    subprocess.run(command, env=env, stdin=subprocess.DEVNULL, stdout=sys.stderr, timeout=150, check=True)
    print(json.dumps([request.text for request in model.requests]))
