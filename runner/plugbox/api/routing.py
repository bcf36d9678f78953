"""Makes the routers of the API, so that FastAPI validates only bodies that were read within the worker's limits."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response, Security
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer

from plugbox.api.service import service_of, tenant_of

JSON, BYTES, GZIP = "application/json", "application/octet-stream", "application/gzip"
#: It only describes the token. `Middleware` has checked that before any route runs.
_TOKEN = Security(HTTPBearer(scheme_name="token", auto_error=False))


def router(tag: str, prefix: str = "", *, public: bool = False) -> APIRouter:
    return APIRouter(prefix=prefix, tags=[tag], route_class=_BoundedRoute, dependencies=[] if public else [_TOKEN])


def takes(media_type: str, schema: dict[str, Any] | None = None) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its body itself."""
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema or {}}}}}


def gives(media_type: str) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that streams its answer."""
    return {200: {"content": {media_type: {}}}}


class _BoundedRoute(APIRoute):
    """A route whose JSON body is read by `Bodies`, not by FastAPI."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def load_and_handle(request: Request) -> Response:
            async with service_of(request).bodies.json(request, tenant_of(request).name) as value:
                return await handle(_LoadedRequest(request, value))

        return load_and_handle if self.body_field else handle


class _LoadedRequest(Request):
    """A request whose body has been decoded as JSON, whatever type it declared: `curl -d` declares a form."""

    def __init__(self, request: Request, value: object) -> None:
        request.scope["headers"] = [(b"content-type", JSON.encode()), *request.scope["headers"]]
        super().__init__(request.scope, request.receive)
        self._value = value

    async def body(self) -> bytes:
        return b"{}"  # FastAPI only asks whether there is one.

    async def json(self) -> object:
        return self._value
