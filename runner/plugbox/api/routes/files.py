"""A session's files and checkpoints."""

from contextlib import AsyncExitStack

from fastapi import Request, Response
from starlette.convertors import PathConvertor, register_url_convertor

from plugbox.api import routing
from plugbox.api.http.bodies import stream
from plugbox.api.http.responses import Streamed, download_headers
from plugbox.api.middleware import SESSIONS
from plugbox.api.routing import BYTES, GZIP, gives, takes
from plugbox.api.schemas import Deleted, FileList, FileWritten, Library
from plugbox.api.service import tenant_of
from plugbox.sessions.data.checkpoints import Restored, max_archive_bytes
from plugbox.sessions.data.files import checked_path
from plugbox.sessions.session import Session


class _FilePath(PathConvertor):
    """Matches any rest of a path, as a file's name."""

    regex = "(?s:.*)"  # Starlette's own refuses a line break, or at the end drops it, which names another file.


register_url_convertor("file", _FilePath())
router = routing.router("Files and checkpoints", SESSIONS + "/{id}")


@router.get("/files")
@router.get("/files/", include_in_schema=False)
async def list_files(request: Request, id: str, folder: str = "", recursive: bool = True) -> FileList:
    """What is in the workspace, or in one folder of it."""
    session = await tenant_of(request).session(id)
    return FileList(files=list(await session.files.list(folder, recursive=recursive)))


@router.get("/files/{path:file}", response_class=Response, responses=gives("*/*"))
async def download_file(request: Request, id: str, path: str) -> Response:
    session = await tenant_of(request).session(id)
    holding = AsyncExitStack()
    file = await holding.enter_async_context(session.files.open(path))
    return Streamed(file, download_headers(path, file.size), holding=holding)


@router.put("/files/{path:file}", openapi_extra=takes(BYTES))
async def upload_file(request: Request, id: str, path: str) -> FileWritten:
    """Write a file, whole or not at all. Its folders are made, and so is the session if it is new."""
    tenant, path = tenant_of(request), checked_path(path)
    content = stream(request, tenant.settings.limits.disk_bytes)
    async with tenant.making(id) as session:
        return FileWritten(path=path, size=await session.files.write(path, content))


@router.delete("/files/{path:file}")
async def delete_file(request: Request, id: str, path: str) -> Deleted:
    """Delete a file, or a folder with all that is in it."""
    await (await tenant_of(request).session(id)).files.delete(path)
    return Deleted(id=path)


@router.get("/checkpoint", response_class=Response, responses=gives(GZIP))
async def make_checkpoint(request: Request, id: str) -> Response:
    """The workspace, the conversations and all PLUGIN_DATA, as a gzip tar. Its `ETag` is its SHA-256."""
    return await checkpoint_of(await tenant_of(request).session(id))


async def checkpoint_of(session: Session) -> Response:
    holding = AsyncExitStack()
    archive = await holding.enter_async_context(session.checkpoint())
    return Streamed(archive, {"Content-Length": str(archive.size), "ETag": f'"{archive.sha256}"'}, GZIP, holding)


@router.put("/checkpoint", openapi_extra=takes(GZIP))
async def restore_checkpoint(request: Request, id: str) -> Library[Restored]:
    """Replace the session's data, or make the session. An archive that is bad or cut off changes nothing."""
    tenant = tenant_of(request)
    archive = stream(request, max_archive_bytes(tenant.settings.limits))
    async with tenant.making(id) as session:
        return await session.restore(archive)
