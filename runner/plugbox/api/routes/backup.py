"""The route by which `plugbox backup` reaches a session that a worker is running."""

from fastapi import HTTPException, Request, Response

from plugbox.api import routing
from plugbox.api.routes.files import checkpoint_of
from plugbox.api.routing import GZIP, gives
from plugbox.api.service import service_of, tenant_of
from plugbox.sessions.records import principal_of

BACKUP = "/runner/v1/backup"
router = routing.router("Operation", BACKUP)


@router.get("/{id}", response_class=Response, responses=gives(GZIP))
async def back_up_session(request: Request, id: str) -> Response:
    """The checkpoint of any principal's session, by its whole id, `NAME@PRINCIPAL`. It is the operator's alone."""
    if tenant_of(request).name:
        raise HTTPException(404)
    tenant = service_of(request).worker.tenant_named(principal_of(id))
    return await checkpoint_of(await tenant.session(id.partition("@")[0]))
