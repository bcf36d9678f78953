"""The routes that start, follow and cancel a turn."""

import asyncio
from importlib.metadata import version
from typing import Annotated

from fastapi import Query, Request, Response

from plugbox.agents import catalogue
from plugbox.agents.model import PROVIDERS
from plugbox.api import routing
from plugbox.api.gateway.dialects import dialect_of
from plugbox.api.gateway.poll import poll, status_of
from plugbox.api.gateway.request import GatewayTurn, providers_of
from plugbox.api.http.responses import json_response
from plugbox.api.service import tenant_of
from plugbox.errors import PlugboxError, RateLimited
from plugbox.sessions.turns.options import TIMEOUT_SECONDS
from plugbox.worker.recorder import turn_id_for

router = routing.router("HarnessRouter's runner protocol")
_HOLD_SECONDS = 10


@router.post("/turn")
async def start_turn(request: Request, identifier: str, asked: GatewayTurn) -> Response:
    """Start a turn. One that can never begin is answered as started, and reads as failed on the first poll."""
    tenant = tenant_of(request)
    dialect_of(request).is_later |= asked.is_from_later_gateway
    turn_id = turn_id_for(session_id := tenant.id_of(identifier), asked.idempotency_key)
    turn, new = await tenant.turns.find(session_id, turn_id) if asked.idempotency_key else None, False
    if not turn:
        async with tenant.making(identifier) as session:
            try:
                options = await asyncio.to_thread(asked.options, tenant.settings.limits, tenant.store)
                turn, new = await tenant.start_turn(session, turn_id, asked.prompt, options)
            except PlugboxError as error:
                if error.status >= 500 or isinstance(error, RateLimited):  # The gateway tries these again.
                    raise
                session.log.warning("turn_refused", code=error.code, reason=error.message)
                turn, new = await tenant.turns.refused(session_id, turn_id, error), True
    answer = {
        "turn_id": turn.id,
        "status": "running" if new else status_of(turn.summary),
        "backend": asked.agent,
        "model": turn.summary.model or asked.model,
        "max_seconds": asked.timeout_seconds or TIMEOUT_SECONDS,
    }
    return json_response(answer if new else answer | {"deduplicated": True})


@router.get("/turn/{turn_id}")
async def poll_turn(
    request: Request,
    identifier: str,
    turn_id: str,
    since: Annotated[int, Query(ge=0)] = 0,
    wait: Annotated[float, Query(ge=0)] = 0,
) -> Response:
    """The turn's events from number `since` on. With `wait`, the answer waits up to 10 s for one."""
    turn = await tenant_of(request).turn(identifier, turn_id)
    if wait:
        await turn.wait(since, min(wait, _HOLD_SECONDS))
    answer = await poll(turn, since, later_gateway=dialect_of(request).is_later)
    return json_response(answer | {"held": True} if wait else answer)


@router.post("/turn/{turn_id}/cancel")
async def cancel_turn(request: Request, identifier: str, turn_id: str) -> Response:
    """Ask the turn to stop. Poll on until it is done."""
    tenant = tenant_of(request)
    cancelled = tenant.turns.cancel(tenant.id_of(identifier), turn_id)
    status = "cancelling" if cancelled else status_of((await tenant.turn(identifier, turn_id)).summary)
    return json_response({"turn_id": turn_id, "status": status, "cancelled": cancelled})


@router.get("/backends")
async def backends() -> Response:
    """Each agent that has an adapter, with its providers."""

    def describe(agent: str) -> dict[str, object]:
        return {"providers": providers_of(agent), "default_model": PROVIDERS[catalogue.find(agent).apis[0]].model}

    return json_response(await asyncio.to_thread(lambda: {agent: describe(agent) for agent in catalogue.names()}))


@router.get("/capabilities")
async def capabilities(request: Request) -> Response:
    """This runner's version, and its kind of sandbox."""
    return json_response({"plugbox": version("plugbox"), "sandbox": tenant_of(request).settings.sandbox})
