"""The routes as an OpenAPI document, with schemas made from the structs that read the requests."""

import functools
import json
from importlib import resources
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.routing import WebSocketRoute

from omni import __version__
from omni.http.core.access import needs_no_key
from omni.http.core.bodies import ARRAY_FORMS
from omni.http.core.routing import Body, Endpoint
from omni.program.steer import MODES
from scheduling.capture import POOLS, POSITION_NAMES, ROW_DTYPES

Schema = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_DESCRIPTION = (
    "In any field of a body, null means the default. A field that is not listed is refused by name, unless it can't "
    "change the result: a hint such as `user`, or another server's feature that is switched off. "
    "If the server has an API key, send the header `Authorization: Bearer KEY`."
)
# A body and its reply, by method and path. `...` stands for what was cut.
_EXAMPLES: Schema = json.loads(resources.files("omni.http.pages").joinpath("examples.json").read_bytes())
_ERROR = {"message": "...", "type": "invalid_request_error", "param": None, "code": None}
# These fields are typed as plain text, so that the server's own check can explain a wrong value.
_NAMES: dict[str, dict[str, tuple[str, ...]]] = {
    "Capture": {"positions": POSITION_NAMES, "pool": POOLS, "dtype": ROW_DTYPES},
    "Steer": {"positions": POSITION_NAMES, "mode": MODES},
    "Program": {"positions": POSITION_NAMES},
}
_LAYER = (
    'a number from 0, the embeddings, to `num_layers`; `"final"`; or one of the `sites`. `GET /v1/models` gives both'
)


@functools.cache
def document(app: Starlette) -> Schema:
    routes = [route for route in app.routes if isinstance(route, Endpoint | WebSocketRoute)]
    bodies = [body for route in routes if isinstance(route, Endpoint) for body in route.bodies]
    structs = list(dict.fromkeys(struct for body in bodies for struct in (*body.parts, body)))
    arrays, components = msgspec.json.schema_components(ARRAY_FORMS, ref_template=_REFERENCE)
    # An array is the only type in a body that msgspec doesn't know.
    references, named = msgspec.json.schema_components(
        structs, schema_hook=lambda _: {"anyOf": list(arrays)}, ref_template=_REFERENCE
    )
    schemas = {struct: named.pop(name_in(each)) for struct, each in zip(structs, references, strict=True)}
    _add_allowed_values(named)
    paths: dict[str, Schema] = {}
    for route in routes:
        method = route.method if isinstance(route, Endpoint) else "GET"
        paths.setdefault(route.path_format, {})[method.lower()] = _operation(
            route, schemas, _EXAMPLES.get(f"{method} {route.path}", {})
        )
    return {
        "openapi": "3.1.0",
        "info": {"title": "omni-serve", "version": __version__, "description": _DESCRIPTION},
        "paths": paths,
        "components": {"schemas": named | components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def name_in(reference: Schema) -> str:
    return str(reference["$ref"]).rpartition("/")[2]


def _add_allowed_values(schemas: dict[str, Schema]) -> None:
    for struct, fields in _NAMES.items():
        for name, values in fields.items():
            field = schemas[struct]["properties"][name]
            [text] = (each for each in field.get("anyOf", [field]) if each["type"] == "string")
            text["enum"] = list(values)
    schemas["Capture"]["properties"]["layers"]["description"] = f'`"all"`, or layers. Each is {_LAYER}.'
    schemas["Steer"]["properties"]["layer"]["description"] = f"It is {_LAYER}."


def _response(description: str, example: Schema | None) -> Schema:
    return {"description": description} | ({"content": {"application/json": {"example": example}}} if example else {})


def _operation(
    route: Endpoint | WebSocketRoute, schemas: dict[type[msgspec.Struct], Schema], example: Schema
) -> Schema:
    handler, success = (route.handler, "200") if isinstance(route, Endpoint) else (route.endpoint, "101")
    in_path = {"in": "path", "required": True, "schema": {"type": "string"}}
    operation: Schema = {
        "summary": handler.__doc__ or "",
        "security": [] if needs_no_key(route.path) else [{"key": []}],
        "parameters": [{"name": name, **in_path} for name in route.param_convertors],
        "responses": {
            success: _response("Success.", example.get("reply")),
            "default": _response("An error, in OpenAI's shape.", {"error": _ERROR}),
        },
    }
    if isinstance(route, Endpoint) and route.bodies:
        forms = [_body(body, schemas) for body in route.bodies]
        schema = forms[0] if len(forms) == 1 else {"oneOf": forms}
        content = {"schema": schema} | ({"example": example["body"]} if example else {})
        operation["requestBody"] = {"required": True, "content": {route.bodies[0].media_type: content}}
    return operation


def _body(body: type[Body], schemas: dict[type[msgspec.Struct], Schema]) -> Schema:
    parts = [schemas[struct] for struct in (body, *body.parts)]
    fields = {name: field for part in parts for name, field in part["properties"].items()}
    required = [name for part in parts for name in part.get("required", ())]
    if body.media_type == "multipart/form-data":  # a form names a list with brackets, once for each item
        fields = {name + "[]" * (field.get("type") == "array"): field for name, field in fields.items()}
    return {"type": "object", "properties": {name: fields[name] for name in required} | fields, "required": required}
