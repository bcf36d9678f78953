"""Turns and their events."""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response

from plugbox.agents.events import Event
from plugbox.agents.model import Model
from plugbox.api.http.decoding import decode
from plugbox.api.http.middleware import SESSIONS
from plugbox.api.http.openapi import described
from plugbox.api.http.responses import (
    EVENT_HEADERS,
    EVENT_STREAM,
    KEEP_ALIVE,
    KEEP_ALIVE_SECONDS,
    Streamed,
    json_response,
)
from plugbox.api.schemas import TurnList, TurnRequest
from plugbox.api.worker import Worker, worker_of
from plugbox.errors import HarnessNotFound, InvalidInput
from plugbox.sessions.turns.options import TurnOptions
from plugbox.worker.configurations import Effective
from plugbox.worker.harness import Profile
from plugbox.worker.transcript import Transcript, TurnSummary

router = APIRouter(prefix=SESSIONS + "/{id}/turns", tags=["Turns"])


@router.post("", **described(body=TurnRequest, answer=TurnSummary, status=202))
async def start_turn(request: Request, id: str, idempotency_key: Annotated[str | None, Header()] = None) -> Response:
    """Start a turn, and make the session if it is new. With `Accept: text/event-stream` the answer is its events.

    A key that has started a turn in this session gives that turn again, with 200.
    """
    worker = worker_of(request)
    transcript, new = await worker.turns.repeated(id, idempotency_key), False
    if not transcript:
        transcript, new = await _start(request, worker, id, idempotency_key)
    headers = {"Location": f"{SESSIONS}/{id}/turns/{transcript.id}"}
    if EVENT_STREAM in request.headers.get("accept", ""):
        return Streamed(_events(transcript, 0), EVENT_HEADERS | headers, EVENT_STREAM)
    return json_response(transcript.summary, 202 if new else 200, headers)


async def _start(request: Request, worker: Worker, id: str, key: str | None) -> tuple[Transcript, bool]:
    def parse(body: bytes) -> tuple[TurnRequest, Effective | None]:
        asked = _decoded(body)
        value, asked.configuration = asked.configuration, None
        if value is not None and asked.harness is not None:
            raise InvalidInput("Give a turn a configuration or a harness, not both.", param="harness")
        return asked, None if value is None else worker.effective(value)

    asked, effective = await worker.bodies.load(request, parse)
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
    options = _options(asked, profile)
    if not effective:
        return await worker.turns.start(session, asked.prompt, key=key, **options)
    with worker.configurations.applying(session, effective) as composition:
        options["configuration"] = composition
        return await worker.turns.start(session, asked.prompt, key=key, **options)


def _decoded(body: bytes) -> TurnRequest:
    try:
        return decode(body, TurnRequest)
    except InvalidInput as error:
        if (error.param or "").startswith("files."):  # msgspec does not say which key.
            for path, content in decode(body, dict)["files"].items():
                try:
                    msgspec.convert(content, bytes)
                except msgspec.ValidationError:
                    raise InvalidInput(f"The file `{path[:200]}` is not given as Base64.", param="files") from None
        raise


def _options(asked: TurnRequest, harness: Profile) -> TurnOptions:
    if not (agent := asked.agent or harness.base):
        raise InvalidInput("Name the agent that should take the turn, or a harness.", param="agent")
    model = asked.model if isinstance(asked.model, Model) else Model(asked.model)
    return TurnOptions(
        agent=agent,
        model=Model(model.name or harness.default_model or None, model.api, model.base_url, model.key),
        system_prompt="\n\n".join(filter(None, (harness.system_prompt, asked.system_prompt))),
        files=asked.files,
        env=asked.env,
        secret_env=asked.secret_env,
        resume=asked.resume,
        max_steps=harness.max_step if asked.max_steps is None else asked.max_steps,
        timeout_seconds=asked.timeout_seconds or harness.timeout_seconds,
    )


@router.get("", **described(answer=TurnList))
async def list_turns(request: Request, id: str) -> Response:
    """The session's turns, oldest first."""
    worker = worker_of(request)
    await worker.runner.get(id)
    return json_response(TurnList(await worker.turns.summaries(id)))


@router.get("/{turn}", **described(answer=TurnSummary))
async def read_turn(request: Request, id: str, turn: str) -> Response:
    return json_response((await worker_of(request).turns.get(id, turn)).summary)


@router.get("/{turn}/events", **described(answer=Event, gives=EVENT_STREAM))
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


@router.post("/{turn}/cancel", **described(answer=TurnSummary))
async def cancel_turn(request: Request, id: str, turn: str) -> Response:
    """Stop a turn. This waits half a second for it to end, and does nothing to one that has ended."""
    turns = worker_of(request).turns
    transcript = await turns.get(id, turn)
    if turns.cancel(id, turn):
        await transcript.wait(sys.maxsize, 0.5)
    return json_response(transcript.summary)
