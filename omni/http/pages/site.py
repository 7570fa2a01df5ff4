"""What a newcomer finds on the server. None of it runs the model."""

from importlib import resources
from pathlib import PurePath
from string import Template

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from omni.http.core.errors import HttpError
from omni.http.core.replies import Json
from omni.http.core.routing import Router
from omni.http.pages.openapi import document
from omni.http.pages.reference import reference

router = Router()

_FILES = resources.files("omni.http.pages")
_FRAME = Template(_FILES.joinpath("docs.html").read_text("utf-8"))
_STATIC = {file.name: file for file in _FILES.joinpath("static").iterdir()}
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript"}
_POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:"
_HOME = """<p>This server runs a model and streams its hidden states.
OpenAI's clients can call it at <code>/v1</code>.</p>
<nav>
<a href="lens"><b>Lens</b> See what each layer would predict, token by token.</a>
<a href="talk"><b>Talk</b> Speak with the model, if this server runs a voice pipeline.</a>
<a href="docs"><b>Routes</b> Look up each route and the fields that it takes.</a>
</nav>"""


@router.route("GET", "/")
async def home() -> Response:
    """A page that leads to the other pages."""
    return _page(_FRAME.substitute(title="omni-serve", content=_HOME))


@router.route("GET", "/lens")
async def lens() -> Response:
    """A page that shows what each layer would predict."""
    return _page(_FILES.joinpath("lens.html").read_bytes())


@router.route("GET", "/talk")
async def talk() -> Response:
    """A page for talking to a voice pipeline."""
    return _page(_FILES.joinpath("talk.html").read_bytes())


@router.route("GET", "/docs")
async def docs(request: Request) -> Response:
    """The routes, as a page."""
    content = reference(request.app, str(request.base_url).removesuffix("/"))
    return _page(_FRAME.substitute(title="omni-serve's routes", content=content))


@router.route("GET", "/openapi.json")
async def openapi(request: Request) -> Response:
    """The routes, as OpenAPI 3.1."""
    return Json(document(request.app))


@router.route("GET", "/static/{name}")
async def static(name: str) -> Response:
    """A script or a style sheet of the pages."""
    if name not in _STATIC:
        raise HttpError(404, f"the pages have no file {name!r:.200}")
    return Response(_STATIC[name].read_bytes(), media_type=_MEDIA_TYPES[PurePath(name).suffix])


def _page(html: str | bytes) -> Response:
    return HTMLResponse(html, headers={"content-security-policy": _POLICY})
