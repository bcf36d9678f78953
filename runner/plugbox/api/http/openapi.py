"""Puts the schemas of msgspec's models into FastAPI's OpenAPI document."""

from typing import Any

import msgspec
from fastapi import FastAPI

from plugbox.api.http.access import OPEN_PATHS
from plugbox.api.schemas import Configuration, Envelope

JSON = "application/json"
BYTES = "application/octet-stream"
_SHAPE = "x-shape"
#: A route's description names a model by its place here, since the schemas of all must be made at once.
_shapes: list[object] = [Envelope, Configuration]


def described(
    *, body: object = None, answer: object = None, status: int = 200, sends: str = JSON, gives: str = JSON
) -> dict[str, Any]:
    """Arguments for a route's decorator. `body` and `answer` are models, or `bytes`."""
    extra: dict[str, Any] = {"responses": {str(status): {"content": _content(gives, answer)} if answer else {}}}
    if body:
        extra["requestBody"] = {"required": True, "content": _content(sends, body)}
    return {"status_code": status, "openapi_extra": extra}


def _content(media_type: str, shape: object) -> dict[str, Any]:
    if shape is bytes:
        return {media_type: {"schema": {"type": "string", "format": "binary"}}}
    _shapes.append(shape)
    return {media_type: {"schema": {_SHAPE: len(_shapes) - 1}}}


def document(api: FastAPI) -> dict[str, Any]:
    schemas, components = msgspec.json.schema_components(_shapes, ref_template="#/components/schemas/{name}")

    def resolved(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return schemas[value[_SHAPE]] if _SHAPE in value else {key: resolved(each) for key, each in value.items()}

    whole: dict[str, Any] = resolved(api.openapi())
    for path, methods in whole["paths"].items():
        for operation in methods.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "A refusal", "content": {JSON: {"schema": schemas[0]}}}
            if path in OPEN_PATHS:
                operation["security"] = []
    schemes = {"token": {"type": "http", "scheme": "bearer", "description": "The worker's PLUGBOX_TOKEN."}}
    return whole | {"components": {"schemas": components, "securitySchemes": schemes}, "security": [{"token": []}]}
