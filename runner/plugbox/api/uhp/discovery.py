"""The routes that say what this worker can do: the discovery document, and the models."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from fastapi import Request

from plugbox.agents import catalogue
from plugbox.agents.model import PROVIDERS, Model, resolve
from plugbox.api import routing
from plugbox.api.service import service_of, tenant_of
from plugbox.api.uhp.objects import AgentModels, HarnessModels, ModelList, ModelObject
from plugbox.api.uhp.versions import VERSIONS
from plugbox.errors import InvalidInput, ModelNotFound
from plugbox.plugins.formats.manifest import PLUGIN_SCHEMAS
from plugbox.worker.tenant import Tenant

public, router = routing.router("UHP", "/v1", public=True), routing.router("UHP: models", "/v1")
_SERVED = (
    *("streaming", "sessions", "cancellation", "files_input", "files_output", "session_listing"),
    *("harness_management", "session_sharing", "idempotency", "plugins"),
)
_NOT_SERVED = (
    *("environments", "memories", "harness_retirement", "harness_idempotency"),
    *("input_history", "input_requests", "resume", "session_branching"),
)


@public.get("/uhp")
async def discover(request: Request) -> dict[str, Any]:
    """UHP's discovery document. It needs no token. Workers that share no database claim no class."""
    served = service_of(request).serves_uhp
    return {
        "object": "uhp.discovery",
        "protocol": "uhp",
        "versions": VERSIONS,
        "default_version": VERSIONS[0],
        **({"conformance_class": "full"} if served else {}),
        "capabilities": dict.fromkeys(_SERVED, served) | dict.fromkeys(_NOT_SERVED, False),
        "plugin_schemas": PLUGIN_SCHEMAS,
        "implementation": {"name": "plugbox", "version": request.app.version},
    }


@router.get("/models")
async def list_models(request: Request) -> ModelList:
    """Each agent's models in `backends`, and in `data` those that can run now, as OpenAI's clients read them."""
    installed = await service_of(request).worker.agents.names()
    backends = {agent: _backend(tenant_of(request), agent, "", installed) for agent in catalogue.names()}
    usable = {it.id: it for backend in reversed(backends.values()) for it in backend.models if it.available}
    return ModelList(backends=backends, data=sorted(usable.values(), key=lambda it: it.id))


@router.get("/models/{id:path}")
async def read_model(request: Request, id: str) -> ModelObject:
    for model in (await list_models(request)).data:
        if model.id == id:
            return model
    raise ModelNotFound("No such model is listed; a task may still name any that the provider has.")


@router.get("/harnesses/{id}/models")
async def list_harness_models(request: Request, id: str) -> HarnessModels:
    profile = (await tenant_of(request).harnesses.get(id)).profile
    installed = await service_of(request).worker.agents.names()
    backend = _backend(tenant_of(request), profile.base, profile.default_model, installed)
    return HarnessModels(harness_id=id, backend=profile.base, default=backend.default, models=backend.models)


def _backend(tenant: Tenant, agent: str, default: str, installed: Collection[str]) -> AgentModels:
    """A model is available if its agent is installed, and the principal has a key for its provider."""
    apis, keys, listed = catalogue.find(agent).apis, tenant.model_keys(), tenant.settings.worker.models

    def resolved(name: str | None) -> str | None:
        with suppress(InvalidInput):
            return resolve(Model(name), apis, keys).name
        return None

    default = default or next(iter(listed), None) or resolved(None) or PROVIDERS[apis[0]].model
    models = [
        ModelObject(
            id=name, backend=agent, default=name == default, available=agent in installed and bool(resolved(name))
        )
        for name in dict.fromkeys([default, *(listed or (PROVIDERS[api].model for api in apis))])
    ]
    return AgentModels(default=default, models=models)
