"""The page `/docs`, written from the OpenAPI document."""

import functools
import json
import re
import shlex
from html import escape

from starlette.applications import Starlette

from omni.http.pages.openapi import Schema, document, name_in

_LIMITS = {"minimum": "≥ {}", "maximum": "≤ {}", "minLength": "length ≥ {}", "maxLength": "length ≤ {}"}
_LIMITS |= {"minItems": "length ≥ {}", "maxItems": "length ≤ {}", "contentEncoding": "{}", "format": "{}"}
_LINKS = '<p><a href="./">Home</a> · For programs: <a href="openapi.json">openapi.json</a></p>'
_CAPTURE = """<section><h2>Capture a layer</h2>
<p>Add <a href="#Capture"><code>capture</code></a> to a request that generates.</p>
{example}
<p><code>hidden_states</code> has a row for each of its <code>positions</code>. An array's <code>data</code> is base64
of its little-endian values, in row order. numpy knows bfloat16 only after <code>import ml_dtypes</code>.</p>
<pre>array = reply["choices"][0]["hidden_states"]["layers"]["1"]
rows = np.frombuffer(base64.b64decode(array["data"]), array["dtype"]).reshape(array["shape"])</pre></section>"""


@functools.lru_cache(4)  # bounded, since the caller chooses the host in `url`
def reference(app: Starlette, url: str) -> str:
    """The page's content, with commands that call the server at `url`."""
    api = document(app)
    completions = api["paths"]["/v1/completions"]["post"]
    return "\n".join(
        [
            _LINKS,
            _prose(api["info"]["description"]),
            _CAPTURE.format(example=_example(url + "/v1/completions", completions)),
            "<h2>Routes</h2><p>A request that is refused gets a status of 400 or more, and this reply:</p>",
            _json(_reply(completions, "default")),
            *(
                _route(url, method, path, operation)
                for path, operations in api["paths"].items()
                for method, operation in operations.items()
            ),
            _objects(api),
        ]
    )


def _route(url: str, method: str, path: str, operation: Schema) -> str:
    verb = "WebSocket" if "101" in operation["responses"] else method.upper()
    parts = [f"<h3><small>{verb}</small> {escape(path)}</h3>", _prose(operation["summary"])]
    for media_type, content in operation.get("requestBody", {}).get("content", {}).items():
        for body in content["schema"].get("oneOf", [content["schema"]]):
            needs = f", with {escape(' and '.join(body['required']))}" if body["required"] else ""
            parts.append(f"<details><summary>Body: {media_type}{needs}</summary>{_table(body)}</details>")
    if _reply(operation):
        parts.append(f"<details><summary>Example</summary>{_example(url + path, operation)}</details>")
    return f"<section>{''.join(parts)}</section>"


def _objects(api: Schema) -> str:
    parts = ["<h2>Objects in the bodies</h2>"]
    for name, schema in sorted(api["components"]["schemas"].items(), key=lambda item: _plain(item[0])):
        about = _prose(schema.get("description", ""))
        parts.append(f'<section id="{escape(name)}"><h3>{_plain(name)}</h3>{about}{_table(schema)}</section>')
    return "\n".join(parts)


def _example(url: str, operation: Schema) -> str:
    command = ["curl", url]
    if "requestBody" in operation:
        command += ["-d", json.dumps(operation["requestBody"]["content"]["application/json"]["example"])]
    return f"<pre>{escape(shlex.join(command))}</pre><p>A reply, from one model:</p>{_json(_reply(operation))}"


def _reply(operation: Schema, status: str = "200") -> Schema | None:
    example: Schema | None = (
        operation["responses"].get(status, {}).get("content", {}).get("application/json", {}).get("example")
    )
    return example


def _json(value: Schema | None) -> str:
    return f"<pre>{escape(json.dumps(value, ensure_ascii=False))}</pre>"


def _prose(text: str) -> str:
    return "<p>" + re.sub(r"`(.+?)`", r"<code>\1</code>", escape(text)) + "</p>"


def _plain(name: str) -> str:
    return escape(name.lstrip("_"))


def _table(schema: Schema) -> str:
    rows = []
    for name, field in schema.get("properties", {}).items():
        default = "" if field.get("default") is None else escape(json.dumps(field["default"]))
        default = "<b>required</b>" if name in schema.get("required", ()) else default
        about = _prose(field["description"]) if "description" in field else ""
        rows.append(f"<tr><td>{escape(name)}<td>{_type(field)}{about}<td>{default}")
    return f"<table><tr><th>Field<th>Type<th>Default{''.join(rows)}</table>"


def _type(schema: Schema) -> str:
    if "$ref" in schema:
        return f'<a href="#{escape(name_in(schema))}">{_plain(name_in(schema))}</a>'
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(_type(each) for each in choices if each.get("type") != "null")
    if "enum" in schema:
        return " | ".join(escape(json.dumps(each)) for each in schema["enum"])
    text: str = schema.get("type", "any")
    if "prefixItems" in schema:
        return f"[{', '.join(map(_type, schema['prefixItems']))}]"
    if inner := schema.get("items") or schema.get("additionalProperties"):
        text += f"&lt;{_type(inner)}&gt;"
    limits = ", ".join(words.format(schema[key]) for key, words in _LIMITS.items() if key in schema)
    return f"{text} ({limits})" if limits else text
