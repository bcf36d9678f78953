"""The worker's ASGI application."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import NoReturn

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.routing import Match
from starlette.types import ASGIApp

from plugbox.api.gateway import routes as gateway
from plugbox.api.http import openapi
from plugbox.api.http.access import Access
from plugbox.api.http.middleware import Middleware
from plugbox.api.http.responses import json_response
from plugbox.api.mcp import route as mcp
from plugbox.api.routes import files, operation, sessions, turns
from plugbox.api.routes import harnesses as uhp
from plugbox.api.worker import Worker
from plugbox.errors import InvalidInput

Wrapper = Callable[[ASGIApp], ASGIApp]


def build_app(worker: Worker, token: str, *, harnesses: bool = True, middleware: Wrapper | None = None) -> ASGIApp:
    """`middleware` sees only requests that passed the access check, and what it raises becomes an error envelope."""
    api = FastAPI(
        title="Plugbox",
        summary="A sandboxed runner for agent plugins.",
        version=version("plugbox"),
        openapi_url=None,
        redirect_slashes=False,
        default_response_class=Response,
        generate_unique_id_function=_operation_id,
    )
    document = cache(lambda: json_response(openapi.document(api)).body)
    api.add_route("/openapi.json", lambda _: Response(document(), media_type=openapi.JSON), include_in_schema=False)
    api.state.worker, api.state.serves_harnesses = worker, harnesses
    for router in sessions.router, turns.router, files.router, mcp.router, operation.router, uhp.discovery:
        api.include_router(router)
    if harnesses:
        api.include_router(uhp.router)
    api.include_router(gateway.router)
    for failure in Exception, HTTPException, RequestValidationError:
        api.add_exception_handler(failure, _pass_on)
    routes = mcp.Shortcut(api, worker)
    return Middleware(middleware(routes) if middleware else routes, Access(worker.settings, token), worker.metrics)


async def _pass_on(request: Request, error: Exception) -> NoReturn:
    """`Middleware` answers for every failure, so FastAPI must not."""
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"][1:]))
        raise InvalidInput(f"In the {first['loc'][0]}, `{name}` is not valid: {first['msg']}.", param=name)
    if isinstance(error, HTTPException) and error.status_code == 405:  # It names the methods of one route only.
        asked = {method: {**request.scope, "method": method} for method in ("GET", "POST", "PUT", "DELETE")}
        routes = request.app.routes
        allowed = [name for name, scope in asked.items() if any(it.matches(scope)[0] is Match.FULL for it in routes)]
        raise HTTPException(405, headers={"Allow": ", ".join(allowed)})
    raise error


def _operation_id(route: APIRoute) -> str:
    group = route.endpoint.__module__.removeprefix("plugbox.api.").removeprefix("routes.").partition(".")[0]
    return f"{group}_{route.name}"
