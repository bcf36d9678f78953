"""The routes for health checks, metrics and usage."""

from fastapi import HTTPException, Request, Response
from msgspec.structs import asdict
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from plugbox.api import routing
from plugbox.api.routing import gives
from plugbox.api.schemas import UsageReport
from plugbox.api.service import service_of, tenant_of
from plugbox.errors import ShuttingDown
from plugbox.worker.usage import read_usage

router, public = routing.router("Operation"), routing.router("Operation", public=True)


@public.get("/healthz")
async def health(request: Request) -> dict[str, bool]:
    """200 while the worker takes work, and 503 once it drains. It needs no token."""
    if service_of(request).worker.turns.draining:
        raise ShuttingDown
    return {"ok": True}


@router.get("/metrics", response_class=Response, responses=gives("text/plain"))
async def metrics(request: Request) -> Response:
    """Prometheus metrics. They count the work of all principals, so they are the operator's alone."""
    if tenant_of(request).name:
        raise HTTPException(404)
    return Response(generate_latest(service_of(request).metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/runner/v1/usage")
async def usage(request: Request) -> UsageReport:
    """The caller's limits, and its turns and model tokens by month and model."""
    tenant = tenant_of(request)
    limits = {name: value for name, value in asdict(tenant.principal).items() if name not in ("name", "model_keys")}
    return UsageReport(
        principal=tenant.name or None, limits=limits, usage=await read_usage(tenant.database, tenant.name)
    )
