"""The routes for turns and their events."""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Header, Query, Request, Response

from plugbox.agents.model import Model
from plugbox.api.http import routing
from plugbox.api.http.decoding import file_content
from plugbox.api.http.middleware import SESSIONS
from plugbox.api.http.responses import (
    EVENT_HEADERS,
    EVENT_STREAM,
    KEEP_ALIVE,
    KEEP_ALIVE_SECONDS,
    Streamed,
    json_response,
)
from plugbox.api.schemas import Library, ModelChoice, TurnEvent, TurnList, TurnRequest
from plugbox.api.worker import Worker, worker_of
from plugbox.errors import HarnessNotFound, InvalidInput
from plugbox.sessions.turns.options import TurnOptions
from plugbox.worker.harness import Profile
from plugbox.worker.transcript import Transcript, TurnSummary

router = routing.router("Turns", SESSIONS + "/{id}/turns")


class _EventStream(Response):
    media_type = EVENT_STREAM


@router.post("", status_code=202, response_model=Library[TurnSummary])
async def start_turn(
    request: Request, id: str, asked: TurnRequest, idempotency_key: Annotated[str | None, Header()] = None
) -> Response:
    """Start a turn, and make the session if it is new. With `Accept: text/event-stream` the answer is its events.

    A key that has started a turn in this session gives that turn again, with 200.
    """
    worker = worker_of(request)
    transcript, new = await worker.turns.repeated(id, idempotency_key), False
    if not transcript:
        transcript, new = await _start(worker, id, asked, idempotency_key)
    headers = {"Location": f"{SESSIONS}/{id}/turns/{transcript.id}"}
    if EVENT_STREAM in request.headers.get("accept", ""):
        return Streamed(_events(transcript, 0), EVENT_HEADERS | headers, EVENT_STREAM)
    return json_response(transcript.summary, 202 if new else 200, headers)


async def _start(worker: Worker, id: str, asked: TurnRequest, key: str | None) -> tuple[Transcript, bool]:
    if asked.configuration and asked.harness is not None:
        raise InvalidInput("Give a turn a configuration or a harness, not both.", param="harness")
    effective = await asyncio.to_thread(worker.effective, asked.configuration.given()) if asked.configuration else None
    session, profile = worker.runner.session(id), Profile()
    if not (effective or asked.harness) and (lost := worker.configurations.loss(session)):
        raise lost
    stored = effective.stored if effective else None if asked.harness else await worker.configurations.recall(session)
    # A harness is read anew for every turn (UHP Plugins §4).
    if named := stored.harness if stored else asked.harness:
        try:
            harness = await asyncio.to_thread(worker.harnesses.get, named)
        except HarnessNotFound:
            if asked.harness:
                raise
            advice = "give the turn or the session a configuration, or another harness"
            raise HarnessNotFound(f"The session's harness `{named}` has been deleted; {advice}.") from None
        effective, profile = await asyncio.to_thread(worker.configurations.load, harness.configuration), harness.profile
    options = await asyncio.to_thread(_options, asked, profile)
    if not effective:
        return await worker.turns.start(session, asked.prompt, key=key, **options)
    with worker.configurations.applying(session, effective) as composition:
        options["configuration"] = composition
        return await worker.turns.start(session, asked.prompt, key=key, **options)


def _options(asked: TurnRequest, harness: Profile) -> TurnOptions:
    if not (agent := asked.agent or harness.base):
        raise InvalidInput("Name the agent that should take the turn, or a harness.", param="agent")
    model = asked.model if isinstance(asked.model, ModelChoice) else ModelChoice(name=asked.model)
    return TurnOptions(
        agent=agent,
        model=Model(model.name or harness.default_model or None, model.api, model.base_url, model.key),
        system_prompt="\n\n".join(filter(None, (harness.system_prompt, asked.system_prompt))),
        files={path: file_content(path, text) for path, text in (asked.files or {}).items()},
        env=asked.env,
        secret_env=asked.secret_env,
        resume=asked.resume,
        max_steps=harness.max_step if asked.max_steps is None else asked.max_steps,
        timeout_seconds=asked.timeout_seconds or harness.timeout_seconds,
    )


@router.get("")
async def list_turns(request: Request, id: str) -> TurnList:
    """The session's turns, oldest first."""
    worker = worker_of(request)
    await worker.runner.get(id)
    return TurnList(turns=await worker.turns.summaries(id))


@router.get("/{turn}")
async def read_turn(request: Request, id: str, turn: str) -> Library[TurnSummary]:
    return (await worker_of(request).turns.get(id, turn)).summary


@router.get("/{turn}/events", response_class=_EventStream, responses={200: {"model": TurnEvent}})
async def follow_turn(
    request: Request,
    id: str,
    turn: str,
    since: Annotated[int, Query(ge=0, description="The number of the first event wanted.")] = 0,
    last_event_id: Annotated[int | None, Header(ge=0)] = None,
) -> Response:
    """Each event as it comes, up to `finished`. An event's `id` is its number. With nothing left to send, 204."""
    transcript = await worker_of(request).turns.get(id, turn)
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
    turns = worker_of(request).turns
    transcript = await turns.get(id, turn)
    if turns.cancel(id, turn):
        await transcript.wait(sys.maxsize, 0.5)
    return transcript.summary
