"""The routes for sessions, and for commands in them."""

import asyncio

from fastapi import Request
from msgspec.structs import asdict

from plugbox.api.http import routing
from plugbox.api.http.middleware import SESSIONS
from plugbox.api.http.responses import while_connected
from plugbox.api.schemas import (
    Deleted,
    ExecRequest,
    ExecResult,
    Library,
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

router = routing.router("Sessions", SESSIONS)


def _report(session: Session, stored: Stored, lost: ConfigurationLost | None = None) -> SessionReport:
    report = asdict(session.report())
    if lost:
        report["warnings"].append(Finding("configuration", lost.message))
    return SessionReport(
        **report,
        id=session.id,
        running=session.running,
        harness=stored.harness,
        blobs={"plugins": stored.plugins, "skills": stored.skills},
    )


@router.put("/{id}")
async def configure_session(request: Request, id: str, asked: SessionRequest) -> Library[SessionReport]:
    """Make or continue a session with this configuration. The answer comes once each server is ready or has failed."""
    worker = worker_of(request)
    check_id(id)
    effective = await asyncio.to_thread(worker.effective, asked.given())
    session = worker.runner.session(id)
    if session.claimed:
        await worker.configurations.recall(session)
    with session.lifecycle.in_use():
        await worker.configurations.apply(session, effective)
        await session.settled()
        return _report(session, effective.stored)


@router.get("")
async def list_sessions(request: Request) -> SessionList:
    runner = worker_of(request).runner
    elsewhere = await runner.registry.running_elsewhere()
    entries = [
        SessionEntry(
            id=it.id, running=it.storage in elsewhere or runner.session(it.id).running, created=it.created, used=it.used
        )
        for it in await runner.sessions()
    ]
    return SessionList(sessions=entries)


@router.get("/{id}")
async def read_session(request: Request, id: str) -> Library[SessionReport]:
    """The report as it stands. This starts nothing."""
    worker = worker_of(request)
    session = await worker.runner.get(id)
    return _report(session, await worker.configurations.recall(session), worker.configurations.loss(session))


@router.delete("/{id}")
async def delete_session(request: Request, id: str) -> Deleted:
    """Cancel the session's turn, and delete its workspace, PLUGIN_DATA, transcripts and logs."""
    await worker_of(request).remove(id)
    return Deleted(id=id)


@router.post("/{id}/exec")
async def run_command(request: Request, id: str, asked: ExecRequest) -> ExecResult:
    """Run a command to its end. It is killed if the caller hangs up."""
    worker = worker_of(request)
    session = await worker.session(id)
    if lost := worker.configurations.loss(session):  # It may have narrowed the network.
        raise lost
    running = session.exec(
        asked.command, stdin=asked.stdin.encode(), env=asked.env, cwd=asked.cwd, seconds=asked.timeout_seconds
    )
    done = await while_connected(request.receive, running)
    stdout, stderr = (output.decode(errors="replace") for output in (done.stdout, done.stderr))
    return ExecResult(
        status=done.status, stdout=stdout, stderr=stderr, timed_out=done.timed_out, truncated=done.truncated
    )
