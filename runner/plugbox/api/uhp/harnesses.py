"""The routes for harnesses, their packages' files, and export."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec
from fastapi import Request, Response

from plugbox.api import routing, schemas
from plugbox.api.http.responses import Streamed, json_response
from plugbox.api.routing import JSON
from plugbox.api.schemas import Deleted, HarnessList, HarnessObject, HarnessRequest, PluginObject
from plugbox.api.service import tenant_of
from plugbox.errors import FileNotFound, PlugboxError, PluginNotFound
from plugbox.plugins.configuration.export import export_plugin
from plugbox.plugins.configuration.objects import plugin_object
from plugbox.plugins.packages.filelist import file_entries
from plugbox.plugins.packages.package import Package
from plugbox.worker.stored import Blob

_PIECE_BYTES = 1 << 20
router = routing.router("UHP: harnesses", "/v1/harnesses")


@router.get("", response_model=HarnessList)
async def list_harnesses(request: Request) -> Response:
    harnesses = await tenant_of(request).harnesses.all()
    return json_response({"harnesses": [harness.as_object() for harness in harnesses]})


@router.post("", response_model=HarnessObject)
async def create_harness(request: Request, asked: HarnessRequest) -> Response:
    harness = await tenant_of(request).harnesses.create(asked.given())
    return json_response(harness.as_object())


@router.get("/{id}", response_model=HarnessObject)
async def read_harness(request: Request, id: str) -> Response:
    return json_response((await tenant_of(request).harnesses.get(id)).as_object())


@router.put("/{id}", response_model=HarnessObject)
async def replace_harness(request: Request, id: str, asked: HarnessRequest) -> Response:
    """Replace all but `id`, `base` and `createdAt`. What was read can be written back, and loses nothing."""
    harness = await tenant_of(request).harnesses.replace(id, asked.given())
    return json_response(harness.as_object())


@router.delete("/{id}")
async def delete_harness(request: Request, id: str) -> Deleted:
    """The sessions that used it stay."""
    await tenant_of(request).harnesses.delete(id)
    return Deleted(id=id)


@router.get("/{id}/plugins/{name}/files", response_model=schemas.Package)
async def read_plugin_files(request: Request, id: str, name: str) -> Response:
    harness = await tenant_of(request).harnesses.get(id)
    return await _files(request, harness.configuration.plugins, name, PluginNotFound("The harness has no such plugin."))


@router.get("/{id}/skills/{name}/files", response_model=schemas.Package)
async def read_skill_files(request: Request, id: str, name: str) -> Response:
    harness = await tenant_of(request).harnesses.get(id)
    return await _files(request, harness.configuration.skills, name, FileNotFound("The harness has no such skill."))


@router.get("/{id}/plugin", response_model=PluginObject)
async def export_harness(request: Request, id: str) -> Response:
    """The harness's own servers and skills as a package, without credentials."""
    tenant = tenant_of(request)
    harness, limits = await tenant.harnesses.get(id), tenant.settings.limits

    def export() -> Response:
        configuration = harness.configuration.load(limits, tenant.store)
        plugin = export_plugin(configuration, name=harness.profile.name, fallback_name=id, limits=limits)
        return Streamed(_with_files(plugin_object(plugin), plugin.package), media_type=JSON)

    return await asyncio.to_thread(export)


async def _files(request: Request, blobs: Sequence[Blob], name: str, missing: PlugboxError) -> Response:
    if not (found := max((it for it in blobs if it.name == name), key=lambda it: it.enabled, default=None)):
        raise missing
    package = await asyncio.to_thread(tenant_of(request).store.get, found.blob)
    return Streamed(_with_files({}, package), media_type=JSON)


async def _with_files(fields: dict[str, Any], package: Package) -> AsyncIterator[bytes]:
    """An object with one more field, `files`. The package is never in memory whole."""
    entries = enumerate(file_entries(package))

    def piece() -> bytes:
        data = bytearray()
        for index, entry in entries:
            data += b"," * (index > 0) + msgspec.json.encode(entry)
            if len(data) > _PIECE_BYTES:
                break
        return bytes(data)

    yield msgspec.json.encode(fields | {"files": []}).removesuffix(b"]}")
    while data := await asyncio.to_thread(piece):
        yield data
    yield b"]}"
