"""The routes for sessions, and for commands in them."""

import asyncio

from fastapi import Request
from msgspec.structs import asdict

from plugbox.api import routing
from plugbox.api.http.responses import while_connected
from plugbox.api.middleware import SESSIONS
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
from plugbox.api.service import service_of, tenant_of
from plugbox.errors import ConfigurationLost
from plugbox.plugins.model import Finding
from plugbox.sessions.records import Record
from plugbox.sessions.session import Session
from plugbox.worker.stored import Stored

router = routing.router("Sessions", SESSIONS)


def _report(session: Session, stored: Stored, lost: ConfigurationLost | None = None) -> SessionReport:
    report = asdict(session.report())
    if lost:
        report["warnings"].append(Finding("configuration", lost.message))
    return SessionReport(
        **report,
        id=session.id.partition("@")[0],
        running=session.running,
        harness=stored.harness,
        blobs={"plugins": stored.plugins, "skills": stored.skills},
    )


@router.put("/{id}")
async def configure_session(request: Request, id: str, asked: SessionRequest) -> Library[SessionReport]:
    """Make or continue a session with this configuration. The answer comes once each server is ready or has failed."""
    tenant = tenant_of(request)
    async with tenant.making(id) as session:
        effective = await tenant.configurations.parse(asked.given())
        with session.in_use():
            await tenant.configurations.apply(session, effective)
            await session.settled()
            return _report(session, effective.stored)


@router.get("")
async def list_sessions(request: Request) -> SessionList:
    runner, principal = tenant_of(request).runner, tenant_of(request).name
    records, elsewhere = await runner.sessions(principal), await runner.registry.running_elsewhere()
    here = runner.running_ids

    def entry(it: Record) -> SessionEntry:
        running = it.id in here or it.storage in elsewhere
        return SessionEntry(id=it.id.partition("@")[0], running=running, created=it.created, used=it.used)

    return SessionList(sessions=await asyncio.to_thread(lambda: list(map(entry, records))))


@router.get("/{id}")
async def read_session(request: Request, id: str) -> Library[SessionReport]:
    """The report as it stands. This starts nothing."""
    tenant = tenant_of(request)
    known = await tenant.configurations.recall(session := await tenant.session(id))
    return _report(session, known.effective.stored, known.lost)


@router.delete("/{id}")
async def delete_session(request: Request, id: str) -> Deleted:
    """Cancel the session's turn, and delete its workspace, PLUGIN_DATA, transcripts and logs."""
    await service_of(request).worker.remove(tenant_of(request).id_of(id))
    return Deleted(id=id)


@router.post("/{id}/exec")
async def run_command(request: Request, id: str, asked: ExecRequest) -> ExecResult:
    """Run a command to its end. It is killed if the caller hangs up."""
    tenant = tenant_of(request)
    await tenant.configurations.enforce(session := await tenant.session(id))
    running = session.exec(
        asked.command,
        stdin=asked.stdin.encode(),
        env=asked.env,
        cwd=asked.cwd,
        seconds=asked.timeout_seconds,
        plugin=asked.plugin,
    )
    done = await while_connected(request.receive, running)
    stdout, stderr = (output.decode(errors="replace") for output in (done.stdout, done.stderr))
    return ExecResult(
        status=done.status, stdout=stdout, stderr=stderr, timed_out=done.timed_out, truncated=done.truncated
    )
