"""What a newcomer finds on the server. None of it runs the model."""

import functools
import json
import re
from html import escape
from importlib import resources
from string import Template

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from omni.http.core.replies import Json
from omni.http.core.routing import Router
from omni.http.pages.openapi import Schema, document, name_in

router = Router()

_FILES = resources.files("omni.http.pages")
_FRAME = Template(_FILES.joinpath("docs.html").read_text("utf-8"))
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_HOME = """<p>This server runs a model and streams its hidden states.
OpenAI's clients can call it at <code>/v1</code>.</p>
<nav>
<a href="lens"><b>Lens</b> See what each layer would predict, token by token.</a>
<a href="talk"><b>Talk</b> Speak with the model, if this server runs a voice pipeline.</a>
<a href="docs"><b>Routes</b> Look up each route and the fields that it takes.</a>
</nav>"""
_LIMITS = {"minimum": "≥ {}", "maximum": "≤ {}", "minLength": "length ≥ {}", "maxLength": "length ≤ {}"}
_LIMITS |= {"minItems": "length ≥ {}", "maxItems": "length ≤ {}", "contentEncoding": "{}", "format": "{}"}


@router.route("GET", "/")
async def home() -> Response:
    """A page that leads to the other pages."""
    return _page(_FRAME.substitute(title="omni-serve", content=_HOME))


@router.route("GET", "/lens")
async def lens() -> Response:
    """A page that shows what each layer would predict."""
    return _page(_FILES.joinpath("lens.html").read_bytes(), scripts="'unsafe-inline'")


@router.route("GET", "/talk")
async def talk() -> Response:
    """A page for talking to a voice pipeline."""
    return _page(_FILES.joinpath("talk.html").read_bytes(), scripts="'unsafe-inline' blob:")


@router.route("GET", "/docs")
async def docs(request: Request) -> Response:
    """The routes, as a page."""
    return _page(_routes_page(request.app))


@router.route("GET", "/openapi.json")
async def openapi(request: Request) -> Response:
    """The routes, as OpenAPI 3.1."""
    return Json(document(request.app))


def _page(html: str | bytes, scripts: str | None = None) -> Response:
    """`scripts` are the sources of script that the browser is to allow."""
    policy = _POLICY if scripts is None else f"{_POLICY}; script-src {scripts}; connect-src 'self'"
    return HTMLResponse(html, headers={"content-security-policy": policy})


@functools.cache
def _routes_page(app: Starlette) -> str:
    api = document(app)
    parts = [_prose(api["info"]["description"]), '<p>For programs: <a href="openapi.json">openapi.json</a>.</p>']
    for path, operations in api["paths"].items():
        for method, operation in operations.items():
            verb = "WebSocket" if "101" in operation["responses"] else method.upper()
            parts.append(f"<section><h3><small>{verb}</small> {escape(path)}</h3>{_prose(operation['summary'])}")
            for media_type, content in operation.get("requestBody", {}).get("content", {}).items():
                for body in content["schema"].get("oneOf", [content["schema"]]):
                    needs = f", with {escape(' and '.join(body['required']))}" if body["required"] else ""
                    parts.append(f"<details><summary>Body: {media_type}{needs}</summary>{_table(body)}</details>")
            parts.append("</section>")
    parts.append("<h2>Objects in the bodies</h2>")
    for name, schema in sorted(api["components"]["schemas"].items(), key=lambda item: _plain(item[0])):
        about = _prose(schema.get("description", ""))
        parts.append(f'<section id="{escape(name)}"><h3>{_plain(name)}</h3>{about}{_table(schema)}</section>')
    return _FRAME.substitute(title="omni-serve's routes", content="\n".join(parts))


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
