"""Sessions, and commands in them."""

from fastapi import APIRouter, Request, Response
from msgspec.structs import asdict

from plugbox.api.http.decoding import decode
from plugbox.api.http.middleware import SESSIONS
from plugbox.api.http.openapi import described
from plugbox.api.http.responses import json_response, while_connected
from plugbox.api.schemas import (
    Blobs,
    Deleted,
    ExecRequest,
    ExecResult,
    SessionEntry,
    SessionList,
    SessionReport,
    SessionRequest,
)
from plugbox.api.worker import worker_of
from plugbox.errors import ConfigurationLost
from plugbox.plugins.model import Finding
from plugbox.sessions.records import check_id
from plugbox.sessions.session import Session
from plugbox.worker.configurations import Stored

router = APIRouter(prefix=SESSIONS, tags=["Sessions"])


def _report(session: Session, stored: Stored, lost: ConfigurationLost | None = None) -> Response:
    blobs, report = Blobs(stored.plugins, stored.skills), asdict(session.report())
    if lost:
        report["warnings"].append(Finding("configuration", lost.message))
    return json_response(
        SessionReport(**report, id=session.id, running=session.running, harness=stored.harness, blobs=blobs)
    )


@router.put("/{id}", **described(body=SessionRequest, answer=SessionReport))
async def configure_session(request: Request, id: str) -> Response:
    """Make or continue a session with this configuration. The answer comes once each server is ready or has failed."""
    worker = worker_of(request)
    check_id(id)
    effective = await worker.bodies.load(request, lambda body: worker.effective(decode(body, dict)))
    session = worker.runner.session(id)
    if session.claimed:
        await worker.configurations.recall(session)
    with session.lifecycle.in_use():
        await worker.configurations.apply(session, effective)
        await session.settled()
        return _report(session, effective.stored)


@router.get("", **described(answer=SessionList))
async def list_sessions(request: Request) -> Response:
    runner = worker_of(request).runner
    elsewhere = await runner.registry.running_elsewhere()
    entries = [
        SessionEntry(it.id, it.storage in elsewhere or runner.session(it.id).running, it.created, it.used)
        for it in await runner.sessions()
    ]
    return json_response(SessionList(entries))


@router.get("/{id}", **described(answer=SessionReport))
async def read_session(request: Request, id: str) -> Response:
    """The report as it stands. This starts nothing."""
    worker = worker_of(request)
    session = await worker.runner.get(id)
    return _report(session, await worker.configurations.recall(session), worker.configurations.loss(session))


@router.delete("/{id}", **described(answer=Deleted))
async def delete_session(request: Request, id: str) -> Response:
    """Cancel the session's turn, and delete its workspace, PLUGIN_DATA, transcripts and logs."""
    await worker_of(request).remove(id)
    return json_response(Deleted(id))


@router.post("/{id}/exec", **described(body=ExecRequest, answer=ExecResult))
async def run_command(request: Request, id: str) -> Response:
    """Run a command to its end. It is killed if the caller hangs up."""
    worker = worker_of(request)
    asked = await worker.bodies.load(request, lambda body: decode(body, ExecRequest))
    session = await worker.session(id)
    if lost := worker.configurations.loss(session):  # It may have narrowed the network.
        raise lost
    running = session.exec(
        asked.command, stdin=asked.stdin.encode(), env=asked.env, cwd=asked.cwd, seconds=asked.timeout_seconds
    )
    done = await while_connected(request.receive, running)
    stdout, stderr = (output.decode(errors="replace") for output in (done.stdout, done.stderr))
    return json_response(ExecResult(done.status, stdout, stderr, done.timed_out, done.truncated))
