"""The routes for a session's data: archives and files."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing

from fastapi import Request, Response

from plugbox.api import routing
from plugbox.api.gateway.dialects import dialect_of, remove_old_instructions
from plugbox.api.http.bodies import stream
from plugbox.api.http.responses import Streamed, download_headers, json_response, while_connected
from plugbox.api.routing import BYTES, GZIP, gives, takes
from plugbox.api.service import service_of, tenant_of
from plugbox.errors import BranchUnavailable, FileNotFound, OutsideWorkspace, SessionNotFound
from plugbox.sandbox import layout
from plugbox.sessions.data import checkpoints
from plugbox.sessions.session import Session

router = routing.router("HarnessRouter's runner protocol")


async def _existing(request: Request, identifier: str) -> Session | None:
    try:
        return await tenant_of(request).session(identifier)
    except SessionNotFound:
        return None


@router.post("/hydrate", openapi_extra=takes(GZIP))
async def hydrate(
    request: Request, identifier: str, probe: str | None = None, branch_commit: str | None = None
) -> Response:
    """Replace the session's data with the archive in the body, or with nothing. A `probe` only asks."""
    known = await _existing(request, identifier)
    if branch_commit:
        raise BranchUnavailable("This runner's checkpoints hold no git history to branch from.")
    if probe is not None:
        held = known is not None and checkpoints.holds(known, probe)
        return json_response({"ok": True, "skipped": held, "restored": False})
    tenant, size, files = tenant_of(request), 0, 0
    limit = checkpoints.max_archive_bytes(tenant.settings.limits)
    async with tenant.making(identifier) as session, aclosing(stream(request, limit)) as body:
        if first := await anext(body, None):
            restored = await session.restore(_joined(first, body))
            size, files = restored.bytes, restored.files
            await remove_old_instructions(session)
        elif known:
            await session.restore(checkpoints.EMPTY)
        else:
            await session.settled()  # A new session is empty as it is.
    answer = {"restored": bool(size), "bytes_in": size, "files": files, "workspace": layout.WORKSPACE}
    return json_response({"ok": True} | answer)


async def _joined(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    async for data in rest:
        yield data


@router.get("/checkpoint", response_class=Response, responses=gives(GZIP))
async def checkpoint(request: Request, identifier: str) -> Response:
    """The session's data, as a gzip tar."""
    session = await tenant_of(request).session(identifier)
    await dialect_of(request).before_checkpoint(session)
    async with AsyncExitStack() as stack:
        archive = await while_connected(request.receive, stack.enter_async_context(session.checkpoint()))
        headers = dict.fromkeys(("Content-Length", "X-Checkpoint-Bytes"), str(archive.size))
        return Streamed(archive, headers, GZIP, holding=stack.pop_all())


@router.delete("/workspace")
async def remove(request: Request, identifier: str) -> Response:
    """End the session, and delete all its data."""
    try:
        await service_of(request).worker.remove(tenant_of(request).id_of(identifier))
    except SessionNotFound as error:
        return json_response({"identifier": identifier, "removed": False, "reason": error.message})
    return json_response({"identifier": identifier, "removed": True})


@router.get("/produced")
async def produced(request: Request, identifier: str) -> Response:
    """Files that are new or changed since the last acknowledgement, newest first."""
    session = await _existing(request, identifier)
    files = [
        {"path": file.path, "status": "??" if file.new else "M", "size": file.size, "mtime": file.modified}
        for file in (await session.files.produced() if session else ())
    ]
    if session:
        dialect_of(request).listed.add(session)
    return json_response({"files": files, "count": len(files)})


@router.post("/produced/ack")
async def acknowledge(request: Request, identifier: str) -> Response:
    """From now on, `/produced` lists only what changes."""
    dialect_of(request).is_later = True
    if session := await _existing(request, identifier):
        await session.files.acknowledge()
    return json_response({"ok": True})


@router.get("/file", response_class=Response, responses=gives("*/*"))
async def read_file(request: Request, identifier: str, path: str) -> Response:
    """A regular file of the workspace."""
    session = await tenant_of(request).session(identifier)
    async with AsyncExitStack() as stack:
        try:
            file = await stack.enter_async_context(session.files.open(path))
        except OutsideWorkspace as error:
            raise FileNotFound(error.message, param="path") from None
        return Streamed(file, download_headers(path, file.size), holding=stack.pop_all())


@router.put("/file", openapi_extra=takes(BYTES))
async def write_file(request: Request, identifier: str, path: str) -> Response:
    """Make or replace a file with the body, whole or not at all."""
    tenant = tenant_of(request)
    async with (
        tenant.making(identifier) as session,
        aclosing(stream(request, tenant.settings.limits.disk_bytes)) as body,
    ):
        return json_response({"ok": True, "path": path, "bytes": await session.files.write(path, body)})


@router.delete("/file")
async def delete_file(request: Request, identifier: str, path: str) -> Response:
    """Delete a file, or a folder with all that is in it."""
    await (await tenant_of(request).session(identifier)).files.delete(path)
    return json_response({"ok": True, "path": path})


@router.post("/file/mkdir")
async def make_folder(request: Request, identifier: str, path: str) -> Response:
    """Make a folder, and those above it."""
    async with tenant_of(request).making(identifier) as session:
        created = await session.files.make_folder(path)
    return json_response({"ok": True, "path": path, "created": created})


@router.post("/file/move")
async def move_file(request: Request, identifier: str, path: str, to: str) -> Response:
    """Rename a file or folder. Nothing at `to` is replaced."""
    await (await tenant_of(request).session(identifier)).files.move(path, to)
    return json_response({"ok": True, "path": path, "to": to})
