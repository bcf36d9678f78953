"""The worker's ASGI application."""

import re
from collections.abc import Callable
from importlib.metadata import version
from typing import NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.routing import Match
from starlette.types import ASGIApp

from plugbox.api.gateway import turns as gateway_turns
from plugbox.api.gateway import workspace as gateway_workspace
from plugbox.api.http.access import Access
from plugbox.api.middleware import Middleware
from plugbox.api.routes import backup, files, logins, mcp, operation, sessions, turns
from plugbox.api.schemas import Envelope
from plugbox.api.service import Service
from plugbox.api.uhp import discovery, harnesses, responses
from plugbox.api.uhp import files as uhp_files
from plugbox.api.uhp import sessions as uhp_sessions
from plugbox.errors import InvalidInput

#: pydantic puts the name of a union's member into an error's path.
_TYPE_NAME = re.compile(r"(?:str|bool|int|float)$|[\w-]+\[")
Wrapper = Callable[[ASGIApp], ASGIApp]


def build_app(service: Service, token: str, middleware: Wrapper | None = None) -> ASGIApp:
    """`middleware` sees only requests that passed the access check, and what it raises becomes an error envelope."""
    api = FastAPI(
        title="Plugbox",
        summary="A sandboxed runner for agent plugins.",
        version=version("plugbox"),
        docs_url=None,
        redoc_url=None,
        responses={"default": {"model": Envelope, "description": "A refusal"}},
        redirect_slashes=False,
        generate_unique_id_function=_operation_id,
    )
    api.state.dialects = {}
    routers = [it.router for it in (sessions, turns, files, mcp, logins, operation, backup)]
    routers += [it.public for it in (logins, operation, discovery)]
    if service.serves_uhp:
        routers += [it.router for it in (responses, uhp_sessions, uhp_files, harnesses, discovery)]
        routers.append(uhp_sessions.public)
    for router in *routers, gateway_turns.router, gateway_workspace.router:
        api.include_router(router)
    for failure in Exception, HTTPException, RequestValidationError:
        api.add_exception_handler(failure, _pass_on)
    routes = mcp.Shortcut(api)
    return Middleware(middleware(routes) if middleware else routes, Access(service.worker, token), service)


async def _pass_on(request: Request, error: Exception) -> NoReturn:
    """`Middleware` answers for every failure, so FastAPI must not."""
    if isinstance(error, RequestValidationError):
        # A value that fits no member of a union has an error for each, and the deepest says the most.
        fault = max(error.errors(), key=lambda it: len(it["loc"]))
        place, *path = (str(part)[:200] for part in fault["loc"] if not _TYPE_NAME.match(str(part)))
        subject = f"In the {place}, `{'.'.join(path)}`" if path else f"The {place}"
        raise InvalidInput(f"{subject} is not valid: {fault['msg'][:300]}.", param=".".join(path) or None)
    if isinstance(error, HTTPException) and error.status_code == 405:  # It names the methods of one route only.
        asked = {method: {**request.scope, "method": method} for method in ("GET", "POST", "PUT", "DELETE")}
        routes = request.app.routes
        allowed = [name for name, scope in asked.items() if any(it.matches(scope)[0] is Match.FULL for it in routes)]
        raise HTTPException(405, headers={"Allow": ", ".join(allowed)})
    raise error


def _operation_id(route: APIRoute) -> str:
    group = route.endpoint.__module__.removeprefix("plugbox.api.").removeprefix("routes.").partition(".")[0]
    return f"{group}_{route.name}"
