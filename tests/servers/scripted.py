"""Variants of the mock server."""

from tests.servers.conftest import MOCK

OBJECT = {"type": "object"}


def patched(code):
    """The files of a mock that runs `code` before it serves."""
    return {"mock.py": MOCK.removesuffix("main()\n") + code + "\nmain()\n"}


def answering(method, expression):
    """The files of a mock that answers one method with `expression`: a message's members, or None for silence."""
    return patched(
        f"""
usual = serve
def serve(request):
    params = request.get("params", {{}})
    if request["method"] != {method!r}:
        usual(request)
    elif members := {expression}:
        send(id=request["id"], **members)
"""
    )


def listing(*tools):
    return answering("tools/list", repr({"result": {"tools": list(tools)}}))


def named(*names):
    return [{"name": name, "inputSchema": OBJECT} for name in names]
