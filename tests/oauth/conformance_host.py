"""The client under test in the official suite's `auth/` scenarios: `plugbox-bridge`, with a user's settings."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

COMMAND, URL = str(Path(sys.executable).with_name("plugbox-bridge")), sys.argv[-1]
SCENARIO, CONTEXT = os.environ["MCP_CONFORMANCE_SCENARIO"], json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def configure(**options):
    os.environ["PLUGBOX_BRIDGE_OAUTH"] = json.dumps(options)


if "cimd" in SCENARIO:
    document = "https://conformance-test.local/client-metadata.json"
    configure(client_metadata_url=document, redirect_uri="http://127.0.0.1:0/callback")
elif "client_id" in CONTEXT:
    client = {"client_id": CONTEXT["client_id"], "client_credentials": "client-credentials" in SCENARIO}
    if "client_secret" in CONTEXT:
        os.environ["SECRET"] = CONTEXT["client_secret"]
        client |= {"client_secret_variable": "SECRET"}
    else:
        Path("key.pem").write_text(CONTEXT["private_key_pem"])
        client |= {"private_key_file": "key.pem", "private_key_algorithm": CONTEXT["signing_algorithm"]}
    configure(**client)
    # A client with credentials needs its issuer named. The error says which the server uses.
    refusal = subprocess.run([COMMAND, "--login", URL], capture_output=True, text=True).stderr
    configure(**client, issuer=re.search(r"set `issuer` to '(.*)'", refusal)[1])

with subprocess.Popen([COMMAND, URL], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as bridge:

    def send(method, **rest):
        print(json.dumps({"jsonrpc": "2.0", "method": method} | rest), file=bridge.stdin, flush=True)
        answer = json.loads(bridge.stdout.readline()) if "id" in rest else {}
        return sys.exit(answer["error"]["message"]) if "error" in answer else answer.get("result")

    send("initialize", id=1, params=HELLO)
    send("notifications/initialized")
    for tool in send("tools/list", id=2)["tools"]:
        send("tools/call", id=3, params={"name": tool["name"], "arguments": {}})
