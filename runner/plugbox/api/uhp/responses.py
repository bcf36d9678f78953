"""The routes that start, read, cancel and delete tasks."""

import asyncio
import sys
from contextlib import suppress
from typing import Annotated

from fastapi import Header, Query, Request, Response

from plugbox.agents.model import Model
from plugbox.api import routing
from plugbox.api.http.responses import EVENT_HEADERS, EVENT_STREAM, Streamed, while_connected
from plugbox.api.schemas import Deleted
from plugbox.api.service import service_of, tenant_of
from plugbox.api.uhp.objects import ItemList, ResponseObject
from plugbox.api.uhp.reading import TaskReader
from plugbox.api.uhp.request import Input, TaskRequest
from plugbox.errors import (
    DatabaseAway,
    HarnessMismatch,
    HarnessNotFound,
    InvalidInput,
    ModelUnavailable,
    PlugboxError,
    SessionNotFound,
)
from plugbox.sessions.turns.options import TurnOptions
from plugbox.worker.harness import Harness
from plugbox.worker.tasks.responses import Asked, Responses, Task, first_session_of, response_id_for
from plugbox.worker.tasks.uploads import Uploads
from plugbox.worker.tenant import Tenant

router = routing.router("UHP: tasks", "/v1/responses")
DEFAULT_HARNESS = "chrn_default"
_DELIVERABLES = (
    "The user can download the files in your working directory, and no others. Save each file that you make for them "
    "there, under a name that does not start with a dot. Keep scratch files in /tmp."
)
_HEADERS = EVENT_HEADERS | {"Cache-Control": "no-cache"}
#: The keys of a response's metadata that only the worker sets.
_OWN_METADATA = ("ignored_fields", "warnings", "requested_model", "model_fallback", "model_fallback_reason")


@router.post("", response_model=ResponseObject, responses=routing.gives(EVENT_STREAM))
async def create_response(
    request: Request, asked: TaskRequest, idempotency_key: Annotated[str | None, Header(max_length=255)] = None
) -> ResponseObject | Response:
    """Run a task. Hanging up does not stop it. A repeated `Idempotency-Key` gives the first task again."""
    tenant = tenant_of(request)
    response_id = response_id_for(tenant.name, idempotency_key)
    digest = await asyncio.to_thread(asked.digest) if idempotency_key else ""
    async with tenant.lock(response_id):
        earlier = await Responses(tenant).repeated(response_id, digest) if idempotency_key else None
        task = earlier or await _start(request, asked, response_id, digest)
    reader = TaskReader(tenant.database, task)
    if asked.stream:
        return Streamed(reader.stream(), _HEADERS, EVENT_STREAM)
    if not asked.background:
        await while_connected(request.receive, task.transcript.wait(sys.maxsize))
    return await reader.response()


async def _start(request: Request, asked: TaskRequest, response_id: str, digest: str) -> Task:
    tenant = tenant_of(request)
    previous = None
    if asked.previous_response_id:
        previous = await Responses(tenant).get(asked.previous_response_id, to_continue=True)
    harness = await _harness(tenant, (asked.metadata or {}).get("harness_id"), previous)
    given = Input(response_id, Uploads(tenant), tenant.settings.worker.upload_bytes)
    await given.read(asked.input)
    metadata = {key: value for key, value in (asked.metadata or {}).items() if key not in _OWN_METADATA}
    if ignored := asked.ignored + given.ignored:
        metadata["ignored_fields"] = ignored
    kept = Asked(
        harness.id,
        previous and previous.id,
        given.text,
        asked.instructions,
        bool(asked.background),
        metadata,
        given.items,
    )
    options = _options(tenant, asked, given, harness)
    async with tenant.making(previous.session_name if previous else first_session_of(response_id)) as session:
        try:
            return await Responses(tenant).start(session, harness, response_id, digest, kept, given.prompt, options)
        except PlugboxError as error:
            if not (previous or isinstance(error, DatabaseAway)):  # Nobody has its id.
                with suppress(SessionNotFound):
                    await service_of(request).worker.remove(session.id)
            if isinstance(error, InvalidInput) and error.param == "model.key":
                raise ModelUnavailable("The worker has no key for this model's provider.", param="model") from None
            raise


async def _harness(tenant: Tenant, named: str | None, previous: Task | None) -> Harness:
    if previous and named not in (None, previous.asked.harness):
        raise HarnessMismatch("That response's session has another harness.", param="metadata.harness_id")
    harness_id = previous.asked.harness if previous else DEFAULT_HARNESS if named is None else named
    if harness := await tenant.harnesses.find(harness_id):
        return harness
    if previous or named is not None:
        raise HarnessNotFound("The harness does not exist, or has been deleted.", param="metadata.harness_id")
    async with tenant.lock(DEFAULT_HARNESS):
        fields = {"name": "Default", "base": tenant.settings.worker.default_agent}
        return await tenant.harnesses.find(harness_id) or await tenant.harnesses.create(fields, harness_id)


def _options(tenant: Tenant, asked: TaskRequest, given: Input, harness: Harness) -> TurnOptions:
    profile = harness.profile
    instructions = profile.system_prompt, _DELIVERABLES, asked.instructions, *given.instructions
    return TurnOptions(
        agent=profile.base,
        model=Model(asked.model or profile.default_model or next(iter(tenant.settings.worker.models), None)),
        system_prompt="\n\n".join(filter(None, instructions)),
        files=given.files,
        images=given.images,
        max_steps=asked.max_step or profile.max_step,
        timeout_seconds=asked.timeout_seconds or profile.timeout_seconds,
    )


@router.get("/{id}", response_model=ResponseObject, responses=routing.gives(EVENT_STREAM))
async def read_response(
    request: Request,
    id: str,
    stream: bool = False,
    starting_after: Annotated[int, Query(ge=-1, description="The number of the last event not wanted.")] = -1,
    last_event_id: Annotated[int | None, Header(ge=0)] = None,
) -> ResponseObject | Response:
    """The response as it stands or, with `stream`, its events up to its end."""
    reader = TaskReader(tenant_of(request).database, await Responses(tenant_of(request)).get(id))
    if stream:
        return Streamed(
            reader.stream(starting_after if last_event_id is None else last_event_id), _HEADERS, EVENT_STREAM
        )
    return await reader.response()


@router.post("/{id}/cancel")
async def cancel_response(request: Request, id: str) -> ResponseObject:
    """Stop a task. This waits half a second for it to end, and does nothing to one that has ended."""
    tenant = tenant_of(request)
    task = await Responses(tenant).get(id)
    await tenant.turns.cancel_and_linger(task.transcript)
    return await TaskReader(tenant.database, task).response()


@router.get("/{id}/input_items")
async def list_input_items(request: Request, id: str) -> ItemList:
    """The task's input, in order, without the content of its files."""
    return ItemList(data=(await Responses(tenant_of(request)).get(id)).asked.input_items)


@router.delete("/{id}")
async def delete_response(request: Request, id: str) -> Deleted:
    """Delete the response. A running task goes on, and the session keeps its conversation and files."""
    await Responses(tenant_of(request)).delete(id)
    return Deleted(id=id)
