"""Requests that the tests of several workers share."""

from tests.support.messages import tool_call
from tests.support.sessions import NOTES, text_of
from tests.support.worker import inline, ok

CONFIGURATION = {"plugins": [inline(NOTES)]}


def path(session, rest=""):
    return f"/runner/v1/sessions/{session}{rest}"


def call(http, session, tool, **arguments):
    return http.post(
        path(session, "/mcp/notes"), json=tool_call(tool, **arguments), headers={"Accept": "application/json"}
    )


def notes(http, session):
    return text_of(ok(call(http, session, "list"))["result"])


def begin(http, session):
    """Configure a session, and return its report."""
    report = ok(http.put(path(session), json=CONFIGURATION))
    assert [it["state"] for it in report["servers"]] == ["ready"], report
    return report
