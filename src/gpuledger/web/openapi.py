"""Builds the OpenAPI document. FastAPI describes the parameters, and msgspec the results."""

from collections.abc import Iterable
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from gpuledger import __version__
from gpuledger.web.responses import Problem

_REFERENCE = "#/components/schemas/{name}"
_shapes: dict[str, type] = {}


def describe_responses(
    shape: type | None, files: Iterable[str] = (), refused: type | None = None
) -> dict[int | str, Any]:
    """Describes a route's responses: JSON of this shape or else files of these media types, and the errors."""

    def json(description: str, own: type) -> dict[str, Any]:
        _shapes[own.__name__] = own
        schema = {"$ref": _REFERENCE.format(name=own.__name__)}
        return {"description": description, "content": {"application/json": {"schema": schema}}}

    file = {"description": "A file.", "content": {media_type.partition(";")[0]: {} for media_type in sorted(files)}}
    return {
        200: json("The result.", shape) if shape else file,
        **({409: json("Refused, with the reasons.", refused)} if refused else {}),
        "4XX": json("What is wrong with the request.", Problem),
        503: json("The service is busy or stopping, or the ledger cannot be read.", Problem),
    }


def describe_list(shape: type) -> dict[int | str, Any]:
    """Describes the responses of a route that also takes `format=csv`."""
    responses = describe_responses(shape)
    responses[200]["content"]["text/csv"] = {}
    return responses


def build_document(app: FastAPI, prefix: str) -> dict[str, Any]:
    description = "Money is a decimal string, hours are numbers, and unknown is null."
    found = get_openapi(title="gpuledger", version=__version__, description=description, routes=app.routes)
    components = found.setdefault("components", {})
    schemas = msgspec.json.schema_components(list(_shapes.values()), ref_template=_REFERENCE)[1]
    components["schemas"] = components.get("schemas", {}) | schemas
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return found | {"servers": [{"url": prefix or "/"}], "security": [{"token": []}]}
