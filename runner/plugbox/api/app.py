"""The worker's ASGI application."""

from collections.abc import Callable
from importlib.metadata import version
from typing import NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from plugbox.api import operation
from plugbox.api.access import Access
from plugbox.api.front import Front
from plugbox.api.gateway import routes as gateway
from plugbox.api.worker import Worker
from plugbox.errors import InvalidInput

Middleware = Callable[[ASGIApp], ASGIApp]


def build_app(worker: Worker, token: str, *, harnesses: bool = True, middleware: Middleware | None = None) -> ASGIApp:
    """`middleware` sees only requests that passed the access check, and what it raises becomes an error envelope."""
    api = FastAPI(title="Plugbox", version=version("plugbox"), docs_url=None, redoc_url=None, redirect_slashes=False)
    api.state.worker = worker
    api.include_router(operation.router)
    api.include_router(gateway.router)
    for failure in Exception, HTTPException, RequestValidationError:
        api.add_exception_handler(failure, _pass_on)
    routes: ASGIApp = api
    return Front(middleware(routes) if middleware else routes, Access(worker.settings, token), worker.metrics)


async def _pass_on(_: Request, error: Exception) -> NoReturn:
    """`Front` answers for every failure, so FastAPI must not."""
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"][1:]))
        raise InvalidInput(f"In the {first['loc'][0]}, `{name}` is not valid: {first['msg']}.", param=name)
    raise error
