"""Everything that is known about SGLang's insides. No other module imports it, and this one only when called."""

import argparse
import inspect
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from importlib import metadata
from typing import Any

from omni.backends.sglang.architectures import Architecture
from omni.backends.sglang.relay_messages import Computed, Limits, StartRequest, Wanted
from omni.errors import LaunchError

VERSIONS = ("1.0.1",)
_PLUGIN_GROUP = "sglang.srt.plugins"
_WORKER = "sglang.srt.managers.tp_worker.TpModelWorker"
_SAMPLE = "sglang.srt.model_executor.model_runner.ModelRunner.sample"
_SCORE_PROMPTS = "sglang.srt.layers.logprob_processor.InputLogprobProcessor.forward"
_FINAL_NORM = "sglang.srt.layers.layer_boundary.residual.batch.final_norm"
_KEEP = "omni_keep"  # on a final norm: what to call with its input
# SGLang aborts by prefix, so without this an abort of request 1 would end request 10 too.
_ID_END = "."


def check_installation() -> None:
    try:
        version = metadata.version("sglang")
    except metadata.PackageNotFoundError:
        raise LaunchError("--backend sglang needs SGLang: in this project, run `pip install '.[sglang]'`") from None
    if version.partition("+")[0] not in VERSIONS:
        raise LaunchError(
            f"SGLang {version} is installed, but the plugin works with {', '.join(VERSIONS)}: "
            f"run `pip install sglang=={VERSIONS[-1]}`"
        )
    if not metadata.entry_points(group=_PLUGIN_GROUP, name="omni"):
        raise LaunchError("SGLang finds the plugin only in an installed omni-serve: run `pip install '.[sglang]'`")


# In the relay's process.


def prepare_environment(on_cpu: bool, rendezvous_file: str | None) -> None:
    """Call before SGLang is imported. `rendezvous_file` is for ranks that share a machine, and so need no network."""
    os.environ["SGLANG_RETURN_ORIGINAL_LOGPROB"] = "1"  # before temperature
    os.environ["SGLANG_BLOCK_NONZERO_RANK_CHILDREN"] = "0"  # or `Engine` never returns on the other nodes
    # A guide that allows no token leaves a row of minus infinity, on which the sampler raises and ends the scheduler.
    # Made finite, the row gives some token, which the grammar then rejects for that request alone. This hides the
    # model's own NaN too, so the plugin looks for that first.
    os.environ["SGLANG_SANITIZE_NAN_LOGITS"] = "1"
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
            stop_token_ids=sorted(stops - {None}),
            dtype=str(model.dtype).removeprefix("torch."),
            device=device,
        )

    async def generate(self, order: StartRequest) -> AsyncIterator[dict[str, Any]]:
        params, wanted = order.sampling_params, order.wanted
        if wanted is not None:
            params = params | {"custom_params": {"layers": list(wanted.layers), "rows": [wanted.start, wanted.stop]}}
        top_counts = [count for count in (order.logprobs, order.prompt_logprobs) if count is not None]
        return await self._engine.async_generate(
            input_ids=order.token_ids,
            sampling_params=params,
            rid=order.request_id + _ID_END,
            cache_salt=order.cache_salt,
            return_logprob=bool(top_counts),
            logprob_start_len=-1 if order.prompt_logprobs is None else 0,
            top_logprobs_num=max(top_counts, default=0),
            token_ids_logprob=order.logprob_token_ids or None,
            stream=True,
        )

    def abort(self, request_id: str) -> None:
        self._manager.abort_request(request_id + _ID_END)


# In each scheduler's process.


def register_hooks(
    before_graphs: Callable[[Any], None],
    before_sampling: Callable[[Any], None],
    after_ranking: Callable[[Any, Sequence[int]], None],
    after_step: Callable[[Any, Any], None],
) -> None:
    """`before_sampling` gets a row of logits for each span.

    `after_ranking` gets the rank of the token that follows each scored row, and how many rows of each span those are.
    They are a span's last.
    """
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def on_attention_setup(_result: None, worker: Any) -> None:
        before_graphs(worker.model_runner)

    def on_step(result: Any, _worker: Any, batch: Any, *_args: Any, **_kwargs: Any) -> None:
        after_step(batch, result.logits_output)

    def on_sample(_runner: Any, output: Any, *_args: Any, **_kwargs: Any) -> None:
        before_sampling(output.next_token_logits)

    def on_scoring(score: Any, processor: Any, **given: Any) -> Any:
        scored_rows, metadata, get_logits = (
            given[name] for name in ("input_logprob_indices", "logits_metadata", "get_logits_fn")
        )
        next_ids = scored_rows.new_zeros(len(given["pruned_states"]), 1)
        next_ids[scored_rows, 0] = metadata.extend_input_logprob_token_ids_gpu.to(next_ids.dtype)
        ranks, num_ranked = next_ids.new_zeros(len(next_ids)), 0

        def get_and_rank(*args: Any, **kwargs: Any) -> Any:  # called for a few rows at a time, in order
            nonlocal num_ranked
            logits = get_logits(*args, **kwargs)
            rows = slice(num_ranked, num_ranked + len(logits))
            ranks[rows] = 1 + (logits > logits.gather(1, next_ids[rows])).count_nonzero(dim=1)
            num_ranked = rows.stop
            return logits

        result = score(processor, **given | {"get_logits_fn": get_and_rank})
        after_ranking(ranks[scored_rows], metadata.extend_logprob_pruned_lens_cpu)
        return result

    def on_final_norm(final_norm: Any, rows: Any, batch: Any, norm: Any, capture: Any = None, **options: Any) -> Any:
        def keep(residual: Any) -> None:
            if capture is not None:
                capture(residual)
            getattr(norm, _KEEP)(residual)

        return final_norm(rows, batch, norm, keep if hasattr(norm, _KEEP) else capture, **options)

    HookRegistry.register(f"{_WORKER}.init_attention_backends", on_attention_setup, HookType.AFTER)
    HookRegistry.register(f"{_WORKER}.forward_batch_generation", on_step, HookType.AFTER)
    HookRegistry.register(_SAMPLE, on_sample, HookType.BEFORE)
    HookRegistry.register(_SCORE_PROMPTS, on_scoring, HookType.AROUND)
    HookRegistry.register(_FINAL_NORM, on_final_norm, HookType.AROUND)


def is_first_rank() -> bool:
    from sglang.srt.runtime_context import get_parallel

    return bool(get_parallel().tp_rank == 0)


def hook_layer(runner: Any, architecture: Architecture, layer: int, keep: Callable[[Any], None]) -> None:
    """Call `keep` with the stream that enters a block, or the final norm, inside the forward pass and so any graph."""
    from sglang.srt.layers.layer_boundary.residual.batch import snapshot

    decoder = runner.model.get_submodule(architecture.decoder)
    blocks, norm = decoder.get_submodule(architecture.blocks), decoder.get_submodule(architecture.final_norm)
    # Such a model keeps the stream on the batch, where it may still lack the sum over the ranks.
    has_boundaries = hasattr(blocks[0], "attn_boundary")

    def on_block(names: list[str], _block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(names, args, strict=False)) | kwargs
        rows = given["hidden_states"]
        keep(snapshot(rows, given["forward_batch"]) if has_boundaries else _stream(rows, given.get("residual")))

    if layer < len(blocks):
        names = list(inspect.signature(blocks[layer].forward).parameters)
        blocks[layer].register_forward_pre_hook(partial(on_block, names), with_kwargs=True)
    elif has_boundaries:
        setattr(norm, _KEEP, keep)
    else:
        norm.register_forward_pre_hook(lambda _norm, args: keep(_stream(*args)))


def _stream(rows: Any, residual: Any = None) -> Any:
    """Most blocks leave their last addition to the next norm."""
    return rows if residual is None else rows + residual


def step_shape(runner: Any) -> tuple[int, int, int]:
    """The number of blocks; then the most rows that a step can have, and their width."""
    from sglang.srt.runtime_context import get_schedule

    model, schedule = runner.model_config, get_schedule()
    prefill_rows = schedule.chunked_prefill_size or -1
    if prefill_rows < 0:
        prefill_rows = model.context_len + schedule.max_prefill_tokens
    return model.num_hidden_layers, prefill_rows + runner.max_running_requests, model.hidden_size


def spans_of(batch: Any) -> Iterator[tuple[Computed, Wanted | None]]:
    """In the order of the step's rows."""
    lengths = [1] * len(batch.reqs) if batch.forward_mode.is_decode() else batch.extend_lens
    for request, length, stop in zip(batch.reqs, lengths, batch.seq_lens_cpu.tolist(), strict=True):
        params = request.sampling_params.custom_params
        computed = Computed(request.rid.removesuffix(_ID_END), stop - length, stop, request.retraction_count)
        yield computed, Wanted(tuple(params["layers"]), *params["rows"]) if params else None


def final_states(output: Any) -> Any:
    """They are an output of the model, which a replayed graph fills too."""
    return output.hidden_states
