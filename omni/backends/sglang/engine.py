"""SGLang's engine, as the relay drives it. It imports SGLang only when it is called."""

import argparse
import os
from collections.abc import AsyncIterator
from importlib import metadata
from typing import Any

from omni.backends.sglang.relay_messages import Adapter, Hold, Limits, Release, StartRequest, as_text
from omni.errors import LaunchError, needs_extra

VERSIONS = ("1.0.1",)
_PLUGIN_GROUP = "sglang.srt.plugins"
# SGLang aborts by prefix, so without this an abort of request 1 would end request 10 too.
ID_END = "."
WORK_KEY, LAST_ROW_KEY, RPC_METHOD = "work", "needs_last_row", "omni"
_RPC_CHARS = 1 << 26  # of one call. A longer message takes several


def check_installation() -> None:
    try:
        version = metadata.version("sglang")
    except metadata.PackageNotFoundError:
        raise LaunchError(needs_extra("--backend sglang", "sglang")) from None
    if version.partition("+")[0] not in VERSIONS:
        raise LaunchError(
            f"SGLang {version} is installed, but the plugin works with {', '.join(VERSIONS)}: "
            f"run `pip install sglang=={VERSIONS[-1]}`"
        )
    if not metadata.entry_points(group=_PLUGIN_GROUP, name="omni"):
        raise LaunchError(needs_extra("SGLang finds only an installed plugin, so --backend sglang", "sglang"))


def prepare_environment(on_cpu: bool, rendezvous_file: str | None) -> None:
    """Call before SGLang is imported. `rendezvous_file` is for ranks that share a machine, and so need no network."""
    os.environ["SGLANG_RETURN_ORIGINAL_LOGPROB"] = "1"  # before temperature
    os.environ["SGLANG_BLOCK_NONZERO_RANK_CHILDREN"] = "0"  # or `Engine` never returns on the other nodes
    # A guide that allows no token leaves a row of minus infinity, on which the sampler raises and ends the scheduler.
    # Made finite, the row gives some token, which the grammar then rejects for that request alone. This hides the
    # model's own NaN too, so the plugin looks for that first.
    os.environ["SGLANG_SANITIZE_NAN_LOGITS"] = "1"
    os.environ["SGLANG_VLM_CACHE_SIZE_MB"] = "0"  # its cache of encoded images knows neither salts nor updates
    if on_cpu:
        os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
    if rendezvous_file is not None:
        os.environ.setdefault("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{rendezvous_file}")
        os.environ.setdefault("SGLANG_HOST_IP", "127.0.0.1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def launcher_flags() -> dict[str, argparse.Action]:
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser._option_string_actions


class Runtime:
    """A running SGLang. On a node other than the first it takes no requests, and `is_head` is false."""

    def __init__(self, argv: list[str]) -> None:
        from sglang.srt.entrypoints.engine import Engine
        from sglang.srt.server_args import prepare_server_args

        self._engine = Engine(server_args=prepare_server_args(argv))
        self._manager = self._engine.tokenizer_manager
        self.is_head = self._manager is not None
        self.loop = self._engine.loop
        self._adapters: set[str] = set()

    def limits(self, device: str) -> Limits:
        from sglang.srt.runtime_context import get_schedule

        model, tokenizer = self._manager.model_config, self._manager.tokenizer
        stops = set(model.hf_eos_token_id or ())
        if tokenizer is not None:
            stops |= {tokenizer.eos_token_id, *(tokenizer.additional_stop_token_ids or ())}
        pool_tokens = self._engine._scheduler_init_result.scheduler_infos[0]["max_total_num_tokens"]
        return Limits(
            num_layers=model.num_hidden_layers,
            hidden_size=model.hidden_size,
            vocab_size=model.vocab_size,
            context_length=model.context_len,
            # It pads a prompt to whole pages and keeps some free. A longer request is cut short, or waits for ever.
            kv_cache_tokens=pool_tokens - 3 * get_schedule().page_size,
            max_prompt_tokens=self._manager.max_req_input_len,
            max_step_tokens=max(get_schedule().chunked_prefill_size or 0, 0) or model.context_len,
            stop_token_ids=sorted(stops - {None}),
            dtype=str(model.dtype).removeprefix("torch."),
            device=device,
        )

    async def generate(self, order: StartRequest) -> AsyncIterator[dict[str, Any]]:
        import torch

        images = {name: torch.from_numpy(each) for name, each in order.images.items()}
        params = order.sampling_params | {"custom_params": {WORK_KEY: order.work, LAST_ROW_KEY: order.needs_last_row}}
        top_counts = [count for count in (order.logprobs, order.prompt_logprobs) if count is not None]
        return await self._engine.async_generate(
            input_ids=order.token_ids,
            image_data=[images | {"format": "processor_output"}] if images else None,
            sampling_params=params,
            rid=order.request_id + ID_END,
            lora_path=order.adapter,
            cache_salt=order.cache_salt,
            priority=int(order.goes_first),
            return_logprob=bool(top_counts),
            logprob_start_len=-1 if order.prompt_logprobs is None else 0,
            top_logprobs_num=max(top_counts, default=0),
            token_ids_logprob=order.logprob_token_ids or None,
            stream=True,
        )

    def abort(self, request_id: str) -> None:
        self._manager.abort_request(request_id + ID_END)

    async def tell_ranks(self, command: Hold | Release) -> str | None:
        """Gives why any of them refused it."""
        from sglang.srt.lora.lora_registry import LoRARef
        from sglang.srt.managers.io_struct import RpcReqInput

        text, name = as_text(command), str(command.number)
        for start in range(0, len(text), _RPC_CHARS):
            part = {"text": text[start : start + _RPC_CHARS], "is_last": start + _RPC_CHARS >= len(text)}
            reply = await self._manager.collective_rpc(RpcReqInput(method=RPC_METHOD, parameters=part))
            if not reply.success:
                return str(reply.message)
        if isinstance(command, Hold) and isinstance(command.thing, Adapter):
            await self._manager.lora_registry.register(
                LoRARef(lora_id=name, lora_name=name, lora_path=name, pinned=False)
            )
            self._adapters.add(name)
        elif name in self._adapters:
            await self._manager.lora_registry.wait_for_unload(await self._manager.lora_registry.unregister(name))
            self._adapters.remove(name)
        return None
