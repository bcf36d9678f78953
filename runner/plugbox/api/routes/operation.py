"""The routes for health checks and metrics."""

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from plugbox.api.http import routing
from plugbox.api.http.routing import gives
from plugbox.api.worker import worker_of
from plugbox.errors import ShuttingDown

router, public = routing.router("Operation"), routing.router("Operation", public=True)


@public.get("/healthz")
async def health(request: Request) -> dict[str, bool]:
    """200 while the worker takes work, and 503 once it drains. It needs no token."""
    if worker_of(request).turns.draining:
        raise ShuttingDown
    return {"ok": True}


@router.get("/metrics", response_class=Response, responses=gives("text/plain"))
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    return Response(generate_latest(worker_of(request).metrics.registry), media_type=CONTENT_TYPE_LATEST)
