"""The routes as an OpenAPI document, with schemas made from the structs that read the requests."""

import functools
import re
from typing import Any

import msgspec

from omni import __version__
from omni.http.access import OPEN_PATHS
from omni.http.arrays import ARRAY_FORMS
from omni.http.route_list import ROUTES, Form, Route

Schema = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_DESCRIPTION = (
    "In any field of a body, null means the default. A field that is not listed is refused by name, unless it can't "
    "change the result: a hint such as `user`, or another server's feature that is switched off. "
    "If the server has an API key, send the header `Authorization: Bearer KEY`."
)


@functools.cache
def document() -> dict[str, Any]:
    paths: dict[str, Schema] = {}
    structs = list(dict.fromkeys(struct for route in ROUTES.values() for form in route.forms for struct in form))
    arrays, components = msgspec.json.schema_components(ARRAY_FORMS, ref_template=_REFERENCE)
    # An array is the only type in a body that msgspec doesn't know.
    references, named = msgspec.json.schema_components(
        structs, schema_hook=lambda _: {"anyOf": list(arrays)}, ref_template=_REFERENCE
    )
    schemas = {struct: named.pop(name_in(each)) for struct, each in zip(structs, references, strict=True)}
    for name, route in ROUTES.items():
        method, path = name.split()
        paths.setdefault(path, {})[method.lower()] = _operation(path, route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "omni-serve", "version": __version__, "description": _DESCRIPTION},
        "paths": paths,
        "components": {"schemas": named | components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def name_in(reference: Schema) -> str:
    return str(reference["$ref"]).rpartition("/")[2]


def _operation(path: str, route: Route, schemas: dict[type[msgspec.Struct], Schema]) -> Schema:
    operation: Schema = {
        "summary": route.summary,
        "security": [] if path in OPEN_PATHS else [{"key": []}],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", path)
        ],
        "responses": {
            "101" if route.is_socket else "200": {"description": "Success."},
            "default": {"description": "An error, in OpenAI's shape."},
        },
    }
    if route.forms:
        bodies = [_body(form, schemas, route.is_upload) for form in route.forms]
        media_type = "multipart/form-data" if route.is_upload else "application/json"
        schema = bodies[0] if len(bodies) == 1 else {"oneOf": bodies}
        operation["requestBody"] = {"required": True, "content": {media_type: {"schema": schema}}}
    return operation


def _body(form: Form, schemas: dict[type[msgspec.Struct], Schema], is_upload: bool) -> Schema:
    fields = {name: field for struct in form for name, field in schemas[struct]["properties"].items()}
    required = list(dict.fromkeys(name for struct in form for name in schemas[struct].get("required", ())))
    if is_upload:  # a form names a list with brackets, once for each item
        fields = {name + "[]" * (field.get("type") == "array"): field for name, field in fields.items()}
        fields["file"] = {"type": "string", "format": "binary"}
        required.append("file")
    return {"type": "object", "properties": {name: fields[name] for name in required} | fields, "required": required}
