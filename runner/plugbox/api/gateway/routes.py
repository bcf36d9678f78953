"""Every route of the protocol. Each takes its session's id as `?identifier=`."""

from fastapi import APIRouter

from plugbox.api.gateway import turns, workspace

router = APIRouter(tags=["HarnessRouter's runner protocol"])
router.include_router(turns.router)
router.include_router(workspace.router)
