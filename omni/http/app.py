"""The web application."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from omni.http import llama_cpp, status, tokens
from omni.http.anthropic import messages
from omni.http.core.errors import HttpError, report
from omni.http.core.service import Service
from omni.http.middleware import REQUEST_ID_HEADER, Middleware, refusal
from omni.http.openai import chat, completions, embeddings, responses, speech, transcriptions, voices
from omni.http.openai.realtime import route as realtime
from omni.http.pages import lens, site, talk
from omni.http.vllm import control, generate, scoring

_OPENAI_MODULES = (chat, completions, responses, embeddings, transcriptions, speech, voices, realtime)
_MODULES = (*_OPENAI_MODULES, messages, status, llama_cpp, tokens, generate, control, scoring, lens, talk, site)


def create_app(service: Service) -> Starlette:
    routes = [route for module in _MODULES for route in module.router]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refuse})
    app.state.service = service
    app.add_middleware(Middleware, service=service)
    if origins := service.access.origins:
        # Outermost: a browser's preflight carries no key, and a page must be able to read a refusal.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID_HEADER, "retry-after"],
        )
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    """The framework's own refusals."""
    assert isinstance(error, HTTPException)
    refused = HttpError(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}")
    return refusal(request.scope, report(refused), error.headers)
