"""The routes for uploads, and for the files that tasks have made."""

import asyncio
import io
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, aclosing, suppress
from urllib.parse import quote
from zipfile import ZipFile, ZipInfo

from fastapi import Request, Response
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, create_form_parser

from plugbox.api import routing
from plugbox.api.http.bodies import stream
from plugbox.api.http.responses import Streamed, download_headers
from plugbox.api.schemas import Deleted
from plugbox.api.service import tenant_of
from plugbox.api.uhp.objects import ArtifactList, FileObject, UploadList, session_in
from plugbox.api.uhp.sessions import task_session
from plugbox.errors import (
    FileNotFound,
    FileTooLarge,
    InvalidInput,
    OutsideWorkspace,
    PreviewUnavailable,
    SessionNotFound,
)
from plugbox.sessions.data.files import checked_path
from plugbox.sessions.session import Session
from plugbox.state import using_state
from plugbox.worker.tasks.artifacts import Artifact, read_artifacts
from plugbox.worker.tasks.uploads import Upload, Uploads

router = routing.router("UHP: files", "/v1")
_FORM_BYTES, _MOST_FIELDS = 64 << 10, 20
_PIECE_BYTES = 64 << 10
_ZIP, _FORM = "application/zip", "multipart/form-data"
_FORM_SCHEMA = {
    "type": "object",
    "required": ["file"],
    "properties": {"file": {"type": "string", "format": "binary"}, "purpose": {"type": "string"}},
}


def _object(it: Upload) -> FileObject:
    return FileObject(id=it.id, filename=it.filename, bytes=it.size, created_at=int(it.created), purpose=it.purpose)


def _attachment(path: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(path.rpartition('/')[2], safe='')}"}


@router.post("/files", openapi_extra=routing.takes(_FORM, _FORM_SCHEMA))
async def upload_file(request: Request) -> FileObject:
    """Keep a file that tasks can then name by its id."""
    tenant = tenant_of(request)
    limit = tenant.settings.worker.upload_bytes
    with ExitStack() as stack:
        try:
            file, purpose = await _read_form(request, limit + _FORM_BYTES, stack)
            if file.size > limit:
                raise FileTooLarge("")
        except FileTooLarge:
            raise FileTooLarge(f"A file may have {limit} bytes.", max_bytes=limit) from None
        name = checked_path((file.file_name or b"").decode(errors="replace").rpartition("/")[2])
        file.file_object.seek(0)
        return _object(await Uploads(tenant).add(name, purpose, file.file_object, file.size))


async def _read_form(request: Request, limit: int, stack: ExitStack) -> tuple[File, str]:
    """The part `file`, which waits in the state folder until `stack` is left, and the `purpose`."""
    files: list[File] = []
    fields: list[Field] = []

    def keep(part: File | Field) -> None:
        if isinstance(part, File):
            stack.callback(part.close)
            files.append(part)
        else:
            fields.append(part)
        if len(files) > 1 or len(fields) > _MOST_FIELDS:
            raise InvalidInput("Send one file, in a form of a few fields.", param="file")

    if not (kind := request.headers.get("content-type", "")).lower().startswith(_FORM):
        raise InvalidInput(f"Send the file as {_FORM}, in the part `file`.", param="file")
    try:
        config = {"UPLOAD_DIR": str(tenant_of(request).settings.home)}
        parser = create_form_parser({"Content-Type": kind.encode("latin-1")}, keep, keep, config=config)
        async with aclosing(stream(request, limit)) as body:
            async for data in body:
                with using_state():
                    await asyncio.to_thread(parser.write, data)
        parser.finalize()
    except (FormParserError, UnicodeError) as error:
        raise InvalidInput(f"The form cannot be read: {str(error)[:200]}.", param="file") from None
    if not files or files[0].field_name != b"file":
        raise InvalidInput("The form has no whole file in the part `file`.", param="file")
    purpose = next((it.value for it in fields if it.field_name == b"purpose"), None) or b"user_data"
    return files[0], purpose[:100].decode(errors="replace")


@router.get("/files")
async def list_uploads(request: Request, purpose: str = "") -> UploadList:
    """Newest first."""
    found = await Uploads(tenant_of(request)).all(**({"purpose": purpose} if purpose else {}))
    return UploadList(data=list(map(_object, found)))


@router.get("/files/{id}")
async def read_upload(request: Request, id: str) -> FileObject:
    return _object(await Uploads(tenant_of(request)).get(id))


@router.get("/files/{id}/content", response_class=Response, responses=routing.gives("*/*"))
async def download_upload(request: Request, id: str) -> Response:
    upload = await (uploads := Uploads(tenant_of(request))).get(id)
    headers = download_headers(upload.filename, upload.size) | _attachment(upload.filename)
    return Streamed(uploads.content(upload), headers)


@router.delete("/files/{id}")
async def delete_upload(request: Request, id: str) -> Deleted:
    """The sessions that were given the file keep their copies."""
    await Uploads(tenant_of(request)).delete(id)
    return Deleted(id=id)


@router.get("/sessions/{id}/files")
async def list_artifacts(request: Request, id: str) -> ArtifactList:
    """The files that the session's tasks have made, and not deleted."""
    found = await read_artifacts(tenant_of(request).database, (await task_session(request, id)).id)
    return ArtifactList(files=[FileObject.of(file, id) for file in found])


@router.get("/sessions/{id}/files/archive", response_class=Response, responses=routing.gives(_ZIP))
async def download_artifacts(request: Request, id: str) -> Response:
    """Those files as one zip."""
    found = await read_artifacts(tenant_of(request).database, (await task_session(request, id)).id)
    return Streamed(_zipped(await tenant_of(request).session(id), found), _attachment(f"{id}.zip"), _ZIP)


class _Pipe(io.RawIOBase):
    """Holds what is written until it is taken. It cannot seek, so `ZipFile` writes each size after its file."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self.size = 0

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._pieces.append(bytes(data))
        self.size += len(data)
        return len(data)

    def take(self) -> bytes:
        pieces, self._pieces, self.size = self._pieces, [], 0
        return b"".join(pieces)


async def _zipped(session: Session, files: Sequence[Artifact]) -> AsyncIterator[bytes]:
    """A file that a running task has removed is left out."""
    with ZipFile(pipe := _Pipe(), "w") as archive:
        async with aclosing(session.files.open_each([file.path for file in files])) as contents:
            async for content in contents:
                # On Windows a backslash would let a name leave the folder that the zip is unpacked in.
                entry = ZipInfo(content.path.replace("\\", "_"), time.gmtime()[:6])
                entry.file_size, entry.external_attr = content.size, 0o644 << 16
                with archive.open(entry, "w") as member:
                    async for data in content:
                        member.write(data)
                        if pipe.size >= _PIECE_BYTES:
                            yield pipe.take()
    yield pipe.take()


async def _artifact(request: Request, container: str, file_id: str) -> Artifact:
    with suppress(SessionNotFound):
        session = await task_session(request, session_in(container))
        for file in await read_artifacts(tenant_of(request).database, session.id, id=file_id):
            return file
    raise FileNotFound("There is no such file.")


@router.get("/containers/{container}/files/{id}/content", response_class=Response, responses=routing.gives("*/*"))
async def download_artifact(request: Request, container: str, id: str) -> Response:
    """The file as it is now."""
    path = (await _artifact(request, container, id)).path
    session, holding = await tenant_of(request).session(session_in(container)), AsyncExitStack()
    try:
        file = await holding.enter_async_context(session.files.open(path))
    except OutsideWorkspace:
        raise FileNotFound("There is no such file.") from None
    return Streamed(file, download_headers(path, file.size) | _attachment(path), holding=holding)


@router.get("/containers/{container}/files/{id}/pdf", include_in_schema=False)
async def preview_artifact(request: Request, container: str, id: str) -> Response:
    await _artifact(request, container, id)
    raise PreviewUnavailable("This worker makes no previews; download the file itself.")
