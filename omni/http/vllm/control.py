"""The routes by which a trainer learns what it talks to, pauses it, and gives it new weights."""

import asyncio
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from omni.errors import RequestError
from omni.http.core.bodies import Fields
from omni.http.core.errors import HttpError
from omni.http.core.replies import Json
from omni.http.core.routing import Body, Router
from omni.http.core.service import Service
from omni.http.vllm.load_dir import read_folder
from omni.loadables.lora import Lora
from omni.transport.caller import current_caller
from omni.transport.messages import PauseMode

router = Router()

Name = Annotated[str, msgspec.Meta(min_length=1)]

_UNLIMITED = 2**31 - 1
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class _Switches(Body):
    """vLLM takes these in the query. A body is read too, or its fields would be passed over."""

    @classmethod
    async def read_fields(cls, service: Service, request: Request) -> Fields:
        query = {name: _BOOLEANS.get(value.lower(), value) for name, value in request.query_params.items()}
        return query | (await super().read_fields(service, request) if await request.body() else {})


class PauseRequest(_Switches):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class ResetRequest(_Switches):
    switched_off = {"reset_running_requests": False}

    reset_external: bool = False  # there is no other cache


class LoadAdapterRequest(Body):
    switched_off = {"is_3d_lora_weight": False}

    lora_name: Name
    lora_path: Name
    load_inplace: bool = False


class UnloadAdapterRequest(Body):
    lora_name: Name


class UpdateRequest(Body):
    switched_off = dict.fromkeys(("abort_all_requests", "is_async", "keep_pause"), False)

    model_path: Name
    flush_cache: bool = True  # new weights never find the old ones' prefixes


@router.route("GET", "/server_info")
async def server_info(service: Service, request: Request) -> Response:
    """The parts of vLLM's config that trainers read."""
    info, config = service.info, service.config
    settings: dict[str, Any] = {
        "model_config": {
            "served_model_name": info.model,
            "dtype": f"torch.{info.dtype}",
            "max_model_len": info.max_model_len,
            "quantization": info.quantization,
            "logprobs_mode": f"{info.logprobs_mode}_logprobs",
            "return_sampling_mask": config.return_sampling_mask,
            "enable_return_routed_experts": config.enable_return_routed_experts,
        },
        # Even without --load-dir, so that a trainer goes on to the refusal that names that flag.
        "lora_config": {"max_lora_rank": _UNLIMITED, "max_loras": _UNLIMITED},
        "parallel_config": {"tensor_parallel_size": config.tp, "pipeline_parallel_size": 1, "data_parallel_size": 1},
        "weight_transfer_config": None,
    }
    is_json = request.query_params.get("config_format") == "json"
    return Json({"vllm_config": settings if is_json else str(settings)})


@router.route("GET", "/get_world_size")
async def world_size(service: Service) -> Response:
    """The number of ranks that hold the model."""
    return Json({"world_size": service.config.tp})


@router.route("POST", "/pause")
async def pause(service: Service, body: PauseRequest) -> Response:
    """Aborts the running requests, waits for them, or freezes them, until `/resume`."""
    await service.client.pause(body.mode)
    if body.clear_cache:
        await service.client.reset_prefix_cache()
    return Json({"status": "paused"})


@router.route("POST", "/resume")
async def resume(service: Service, body: _Switches) -> Response:
    """Ends a pause."""
    await service.client.resume()
    return Json({"status": "resumed"})


@router.route("GET", "/is_paused")
async def is_paused(service: Service) -> Response:
    """Whether the server is paused."""
    return Json({"is_paused": bool((await service.client.stats()).paused)})


async def reset_caches(service: Service, body: ResetRequest) -> Response:
    """Lets no later request use a prefix or media that is cached now."""
    await service.client.reset_prefix_cache()
    return Json({"success": True})


for _cache in "prefix", "encoder":
    router.route("POST", f"/reset_{_cache}_cache")(reset_caches)


@router.route("POST", "/v1/load_lora_adapter")
async def load_adapter(service: Service, body: LoadAdapterRequest) -> Response:
    """Loads a PEFT adapter from a folder under `--load-dir`. A request then names it as its `model`."""
    current_caller.get().check_admin("load an adapter")  # before any file is read
    adapter = await read_folder(
        service.config, body.lora_path, lambda folder: asyncio.to_thread(Lora.from_peft, folder)
    )
    if not body.load_inplace and body.lora_name in await service.adapters():
        raise RequestError(f"the adapter {body.lora_name!r} has already been loaded: set load_inplace to replace it")
    await service.client.load(body.lora_name, adapter)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


@router.route("POST", "/v1/unload_lora_adapter")
async def unload_adapter(service: Service, body: UnloadAdapterRequest) -> Response:
    """Removes an adapter. Requests that run on it go on."""
    current_caller.get().check_admin("unload an adapter")
    if body.lora_name not in await service.adapters():
        raise HttpError(404, f"no adapter named {body.lora_name!r:.200} is loaded", "model_not_found")
    await service.client.unload(body.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


@router.route("POST", "/update_weights_from_disk")
async def update_weights(service: Service, body: UpdateRequest) -> Response:
    """SGLang's route: takes new weights from a checkpoint's folder under `--load-dir`."""
    current_caller.get().check_admin("update the weights")
    version = await read_folder(service.config, body.model_path, service.client.update_weights)
    outcome = {"success": True, "message": f"the weights are at version {version}", "num_paused_requests": 0}
    return Json(outcome | {"system_fingerprint": (await service.client.info()).weights_id})
