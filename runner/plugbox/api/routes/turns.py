"""The routes for turns and their events."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Header, Query, Request, Response

from plugbox.agents.model import Model
from plugbox.api import routing
from plugbox.api.http.decoding import file_content
from plugbox.api.http.responses import (
    EVENT_HEADERS,
    EVENT_STREAM,
    KEEP_ALIVE,
    KEEP_ALIVE_SECONDS,
    Streamed,
    json_response,
)
from plugbox.api.middleware import SESSIONS
from plugbox.api.schemas import Library, ModelChoice, TurnEvent, TurnList, TurnRequest
from plugbox.api.service import tenant_of
from plugbox.errors import HarnessNotFound, InvalidInput
from plugbox.sessions.session import Session
from plugbox.sessions.turns.options import TurnOptions
from plugbox.worker.harness import Profile
from plugbox.worker.recorder import turn_id_for
from plugbox.worker.tenant import Tenant
from plugbox.worker.transcript import Transcript, TurnSummary

router = routing.router("Turns", SESSIONS + "/{id}/turns")


class _EventStream(Response):
    """Gives a route's schema the media type of server-sent events."""

    media_type = EVENT_STREAM


@router.post("", status_code=202, response_model=Library[TurnSummary])
async def start_turn(
    request: Request, id: str, asked: TurnRequest, idempotency_key: Annotated[str | None, Header()] = None
) -> Response:
    """Start a turn, and make the session if it is new. With `Accept: text/event-stream` the answer is its events.

    A key that has started a turn in this session gives that turn again, with 200.
    """
    tenant = tenant_of(request)
    turn_id = turn_id_for(session_id := tenant.id_of(id), idempotency_key)
    transcript, new = await tenant.turns.find(session_id, turn_id) if idempotency_key else None, False
    if not transcript:
        async with tenant.making(id) as session:
            transcript, new = await _start(tenant, session, turn_id, asked)
    headers = {"Location": f"{SESSIONS}/{id}/turns/{transcript.id}"}
    if EVENT_STREAM in request.headers.get("accept", ""):
        return Streamed(_events(transcript, 0), EVENT_HEADERS | headers, EVENT_STREAM)
    return json_response(transcript.summary, 202 if new else 200, headers)


async def _start(tenant: Tenant, session: Session, turn_id: str, asked: TurnRequest) -> tuple[Transcript, bool]:
    if asked.configuration and asked.harness is not None:
        raise InvalidInput("Give a turn a configuration or a harness, not both.", param="harness")
    configurations, effective, named, profile = tenant.configurations, None, asked.harness, Profile()
    if asked.configuration:
        effective = await configurations.parse(asked.configuration.given())
        named = effective.stored.harness
    elif not named:
        if (known := await configurations.recall(session)).lost:
            raise known.lost
        named = known.effective.stored.harness
    if named:  # A harness is read anew for every turn (UHP Plugins §4).
        if not (harness := await tenant.harnesses.find(named)):
            advice = "give the turn or the session a configuration, or another harness"
            raise HarnessNotFound(f"The harness `{named[:100]}` does not exist, or has been deleted; {advice}.")
        effective, profile = await configurations.load(harness.configuration, session), harness.profile
    options = await asyncio.to_thread(_options, asked, profile)
    return await tenant.start_turn(session, turn_id, asked.prompt, options, effective)


def _options(asked: TurnRequest, harness: Profile) -> TurnOptions:
    if not (agent := asked.agent or harness.base):
        raise InvalidInput("Name the agent that should take the turn, or a harness.", param="agent")
    model = asked.model if isinstance(asked.model, ModelChoice) else ModelChoice(name=asked.model)
    return TurnOptions(
        agent=agent,
        model=Model(model.name or harness.default_model or None, model.api, model.base_url, model.key),
        system_prompt="\n\n".join(filter(None, (harness.system_prompt, asked.system_prompt))),
        files={path: file_content(path, text) for path, text in (asked.files or {}).items()},
        run_as=asked.run_as,
        images=asked.images,
        env=asked.env,
        secret_env=asked.secret_env,
        resume=asked.resume,
        max_steps=harness.max_step if asked.max_steps is None else asked.max_steps,
        timeout_seconds=asked.timeout_seconds or harness.timeout_seconds,
    )


@router.get("")
async def list_turns(request: Request, id: str) -> TurnList:
    """The session's turns, oldest first."""
    tenant = tenant_of(request)
    session = await tenant.runner.get(tenant.id_of(id))
    return TurnList(turns=await tenant.turns.summaries(session.id))


@router.get("/{turn}")
async def read_turn(request: Request, id: str, turn: str) -> Library[TurnSummary]:
    return (await tenant_of(request).turn(id, turn)).summary


@router.get("/{turn}/events", response_class=_EventStream, responses={200: {"model": TurnEvent}})
async def follow_turn(
    request: Request,
    id: str,
    turn: str,
    since: Annotated[int, Query(ge=0, description="The number of the first event wanted.")] = 0,
    last_event_id: Annotated[int | None, Header(ge=0)] = None,
) -> Response:
    """Each event as it comes, up to `finished`. An event's `id` is its number. With nothing left to send, 204."""
    transcript = await tenant_of(request).turn(id, turn)
    since = since if last_event_id is None else last_event_id + 1
    if transcript.done and since >= transcript.count:
        return Response(status_code=204)  # It stops an EventSource from connecting again.
    return Streamed(_events(transcript, since), EVENT_HEADERS, EVENT_STREAM)


async def _events(transcript: Transcript, since: int) -> AsyncIterator[bytes]:
    while not transcript.done or since < transcript.count:
        await transcript.wait(since, KEEP_ALIVE_SECONDS)
        lines = await transcript.lines(since)
        yield b"".join(b"id: %d\ndata: %b\n\n" % each for each in enumerate(lines, since)) or KEEP_ALIVE
        since += len(lines)


@router.post("/{turn}/cancel")
async def cancel_turn(request: Request, id: str, turn: str) -> Library[TurnSummary]:
    """Stop a turn. This waits half a second for it to end, and does nothing to one that has ended."""
    transcript = await tenant_of(request).turn(id, turn)
    await tenant_of(request).turns.cancel_and_linger(transcript)
    return transcript.summary
