"""A session's files and checkpoints."""

from contextlib import AsyncExitStack

from fastapi import APIRouter, Request, Response
from starlette.convertors import PathConvertor, register_url_convertor

from plugbox.api.http.bodies import stream
from plugbox.api.http.middleware import SESSIONS
from plugbox.api.http.openapi import BYTES, described
from plugbox.api.http.responses import Streamed, download_headers, json_response
from plugbox.api.schemas import Deleted, FileList, FileWritten
from plugbox.api.worker import worker_of
from plugbox.sessions.data.checkpoints import Restored, max_archive_bytes
from plugbox.sessions.data.files import checked_path


class _FilePath(PathConvertor):
    regex = "(?s:.*)"  # Starlette's own refuses a line break, or at the end drops it, which names another file.


register_url_convertor("file", _FilePath())
GZIP = "application/gzip"
router = APIRouter(prefix=SESSIONS + "/{id}", tags=["Files and checkpoints"])


@router.get("/files", **described(answer=FileList))
@router.get("/files/", include_in_schema=False)
async def list_files(request: Request, id: str, folder: str = "", recursive: bool = True) -> Response:
    """What is in the workspace, or in one folder of it."""
    session = await worker_of(request).session(id)
    return json_response(FileList(list(await session.files.list(folder, recursive=recursive))))


@router.get("/files/{path:file}", **described(answer=bytes, gives="*/*"))
async def download_file(request: Request, id: str, path: str) -> Response:
    session = await worker_of(request).session(id)
    holding = AsyncExitStack()
    file = await holding.enter_async_context(session.files.open(path))
    return Streamed(file, download_headers(path, file.size), holding=holding)


@router.put("/files/{path:file}", **described(body=bytes, sends=BYTES, answer=FileWritten))
async def upload_file(request: Request, id: str, path: str) -> Response:
    """Write a file, whole or not at all. Its folders are made, and so is the session if it is new."""
    worker, path = worker_of(request), checked_path(path)
    content = stream(request, worker.settings.limits.disk_bytes)
    session = await worker.session(id, create=True)
    return json_response(FileWritten(path, await session.files.write(path, content)))


@router.delete("/files/{path:file}", **described(answer=Deleted))
async def delete_file(request: Request, id: str, path: str) -> Response:
    """Delete a file, or a folder with all that is in it."""
    await (await worker_of(request).session(id)).files.delete(path)
    return json_response(Deleted(path))


@router.get("/checkpoint", **described(answer=bytes, gives=GZIP))
async def make_checkpoint(request: Request, id: str) -> Response:
    """The workspace, the conversations and all PLUGIN_DATA, as a gzip tar. Its `ETag` is its SHA-256."""
    session = await worker_of(request).session(id)
    holding = AsyncExitStack()
    archive = await holding.enter_async_context(session.checkpoint())
    return Streamed(archive, {"Content-Length": str(archive.size), "ETag": f'"{archive.sha256}"'}, GZIP, holding)


@router.put("/checkpoint", **described(body=bytes, sends=GZIP, answer=Restored))
async def restore_checkpoint(request: Request, id: str) -> Response:
    """Replace the session's data, or make the session. An archive that is bad or cut off changes nothing."""
    worker = worker_of(request)
    archive = stream(request, max_archive_bytes(worker.settings.limits))
    return json_response(await (await worker.session(id, create=True)).restore(archive))
