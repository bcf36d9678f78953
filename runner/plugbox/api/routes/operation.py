"""Health and metrics."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from plugbox.api.http.openapi import described
from plugbox.api.http.responses import json_response
from plugbox.api.worker import worker_of
from plugbox.errors import ShuttingDown

router = APIRouter(tags=["Operation"])


@router.get("/healthz", **described(answer=dict[str, bool]))
async def health(request: Request) -> Response:
    """200 while the worker takes work, and 503 once it drains. It needs no token."""
    if worker_of(request).turns.draining:
        raise ShuttingDown
    return json_response({"ok": True})


@router.get("/metrics", **described(answer=str, gives="text/plain"))
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    return Response(generate_latest(worker_of(request).metrics.registry), media_type=CONTENT_TYPE_LATEST)
