"""`/health`, `/v1/models` and `/metrics`."""

import asyncio
import time
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from omni.http.core.errors import HttpError
from omni.http.core.replies import Json
from omni.http.core.routing import Router
from omni.http.core.service import Service
from omni.transport.caller import current_caller

router = Router()

_STARTED = int(time.time())


@router.route("GET", "/health")
async def health(service: Service) -> Response:
    """Answers 200 while the model's server does."""
    await service.client.stats()
    return Json({"status": "ok"})


@router.route("GET", "/v1/models")
async def list_models(service: Service) -> Response:
    """The model and its adapters, with their layers and sites."""
    return Json({"object": "list", "data": list((await _cards(service)).values())})


@router.route("GET", "/v1/models/{name:path}")
async def retrieve_model(service: Service, name: str) -> Response:
    """One model or adapter."""
    if name not in (cards := await _cards(service)):
        known = ", ".join(map(repr, cards))
        raise HttpError(404, f"there is no model {name!r}: this server has {known}", "model_not_found")
    return Json(cards[name])


@router.route("GET", "/metrics")
async def metrics(service: Service) -> Response:
    """Metrics, in Prometheus's format."""
    stats, totals = await asyncio.gather(service.client.stats(), service.client.totals())
    text = service.metrics.render(service.info, stats, totals, current_caller.get())
    return Response(text, media_type=CONTENT_TYPE_LATEST)


async def _cards(service: Service) -> dict[str, dict[str, Any]]:
    info = service.info
    own = {"id": info.model, "object": "model", "created": _STARTED, "owned_by": "omni"}
    own |= {name: getattr(info, name) for name in ("max_model_len", "num_layers", "hidden_size", "sites", "heads")}
    return {info.model: own} | {name: own | {"id": name, "parent": info.model} for name in await service.adapters()}
