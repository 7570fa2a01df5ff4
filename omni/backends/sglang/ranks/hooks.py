"""Where in SGLang's scheduler the plugin is called, and what it is told there."""

from contextvars import ContextVar
from typing import Any

import numpy as np
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers.io_struct import RpcReqOutput
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from omni.backends.sglang.engine import ID_END, LAST_ROW_KEY, RPC_METHOD, WORK_KEY
from omni.backends.sglang.ranks.plugin import Plugin
from omni.backends.sglang.ranks.step import Running, Span
from omni.backends.sglang.relay_messages import Hold, Release, from_text
from omni.runtime.scopes import replacing, setting
from scheduling.table import ranges

_RUNNING = "omni_running"  # on SGLang's request
_OWN_LOGITS: ContextVar[Any] = ContextVar("own_logits", default=None)


def register_hooks(plugin: Plugin) -> None:
    parts: list[str] = []  # of a message for the ranks

    def running(request: Any) -> Running:
        if not hasattr(request, _RUNNING):
            work = (request.sampling_params.custom_params or {}).get(WORK_KEY)
            name = request.rid.removesuffix(ID_END)
            setattr(request, _RUNNING, plugin.open(name, work, request.origin_input_ids, request.cache_salt))
        found: Running = getattr(request, _RUNNING)
        return found

    def before_loading(runner: Any) -> None:
        """Many of its models look for the base of RoPE where transformers no longer keeps it, and take a default."""
        config = runner.model_config.hf_text_config
        if base := (getattr(config, "rope_parameters", None) or {}).get("rope_theta"):
            config.rope_theta = base

    def before_pools(worker: Any, *_args: Any, **_kwargs: Any) -> None:
        plugin.take_memory(worker.model_runner)

    def before_graphs(*, model_runner: Any, eager_runner: Any) -> None:
        def run_trial(size: int) -> None:
            # A backend that has no graphs doesn't say how long a stand-in sequence is.
            with replacing(model_runner.attn_backend, "get_cuda_graph_seq_len_fill_value", lambda: 1):
                eager_runner._dummy_run(size, buffers=eager_runner._alloc_dummy_decode_buffers(size))

        plugin.find_sites(run_trial)

    def after_graphs(_result: None, worker: Any, *_args: Any, **_kwargs: Any) -> None:
        if graphs := worker.model_runner.decode_cuda_graph_runner:
            can_run = graphs.can_run_graph
            graphs.can_run_graph = lambda batch: can_run(batch) and plugin.prepare_replay()
        plugin.report_ready()

    def after_sizing_windows(lengths: dict[str, int], *_args: Any) -> dict[str, int]:
        """The triton backend counts a decoded token's own key against a window that was sized without it."""
        return {name: length + 1 for name, length in lengths.items()}

    def after_limiting_prefix(limit: int, request: Any, _length: int) -> int:
        return running(request).longest_prefix(plugin.row_cache, limit)

    def around_step(run: Any, worker: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        lengths = [1] * len(batch.reqs) if batch.forward_mode.is_decode() else batch.extend_lens
        each = zip(batch.reqs, lengths, batch.seq_lens_cpu.tolist(), strict=True)
        plugin.begin_step([Span(running(own), stop - count, stop, own.retraction_count) for own, count, stop in each])
        result = run(worker, batch, *args, **kwargs)
        for index in plugin.end_step():
            batch.reqs[index].skip_radix_cache_insert = True
        return result

    def after_forward(output: Any, _runner: Any, batch: Any, *_args: Any, **_kwargs: Any) -> None:
        if not batch.forward_mode.is_decode():
            plugin.after_prefill(output.logits_output.next_token_logits)

    def around_sampling(sample: Any, runner: Any, output: Any, batch: Any, **options: Any) -> Any:
        plugin.before_sampling(output.next_token_logits)
        with setting(_OWN_LOGITS, output.next_token_logits.clone() if batch.return_logprob else None):
            return sample(runner, output, batch, **options)

    def before_drawing(sampler: Any, output: Any, *args: Any, **options: Any) -> Any:
        """SGLang would give the logprobs that follow penalties, biases and a guide's mask."""
        plugin.before_drawing(output.next_token_logits, _OWN_LOGITS.get())
        return (sampler, output, *args), options | {"logprob_logits": _OWN_LOGITS.get()}

    def around_scoring(score: Any, processor: Any, **given: Any) -> Any:
        """It computes the logits of each span's last rows, a few at a time and in order."""
        scored_rows, metadata = given["input_logprob_indices"], given["logits_metadata"]
        counts = np.array(metadata.extend_logprob_pruned_lens_cpu)
        num_rows = np.maximum(counts, 1)
        batch_rows = ranges(np.cumsum(metadata.extend_seq_lens_cpu) - num_rows, num_rows)
        next_ids = scored_rows.new_zeros(len(batch_rows), 1)
        next_ids[scored_rows, 0] = metadata.extend_input_logprob_token_ids_gpu.to(next_ids.dtype)
        ranks, num_ranked = next_ids.new_zeros(len(next_ids)), 0

        def edit_and_rank(*args: Any, **kwargs: Any) -> Any:
            nonlocal num_ranked
            logits = given["get_logits_fn"](*args, **kwargs)
            rows = slice(num_ranked, num_ranked := num_ranked + len(logits))
            plugin.edit_logits(logits, batch_rows[rows])
            ranks[rows] = 1 + (logits > logits.gather(1, next_ids[rows])).count_nonzero(dim=1)
            return logits

        result = score(processor, **given | {"get_logits_fn": edit_and_rank})
        plugin.after_scoring(ranks[scored_rows].split(counts.tolist()))
        return result

    def before_ending(request: Any, *_args: Any, **_kwargs: Any) -> None:
        """SGLang would end a request with its grammar, before the last token's own row."""
        outlives = (request.sampling_params.custom_params or {}).get(LAST_ROW_KEY)
        if outlives and request.grammar is not None and request.grammar.is_terminated():
            request.grammar = None

    def around_call(handle: Any, scheduler: Any, call: Any) -> Any:
        if call.method != RPC_METHOD:
            return handle(scheduler, call)
        parts.append(call.parameters["text"])
        error = None
        if call.parameters["is_last"]:
            text, parts[:] = "".join(parts), []
            scheduler.wait_for_launched_forward()
            try:
                plugin.holdings.take(from_text(text, Hold | Release))
            except Exception as fault:  # SGLang's loaders can raise anything
                error = str(fault) or type(fault).__name__
        errors = [each for each in control_request_all_gather_object(error) if each is not None]
        return RpcReqOutput(success=not errors, message=errors[0] if errors else "")

    for target, hook, when in (
        ("model_executor.model_runner.ModelRunner.load_model", before_loading, HookType.BEFORE),
        ("managers.tp_worker.TpModelWorker.alloc_memory_pool", before_pools, HookType.BEFORE),
        (
            "model_executor.model_runner_components.cuda_graph_setup.capture_prefill_graph",
            before_graphs,
            HookType.BEFORE,
        ),
        ("managers.tp_worker.TpModelWorker.init_cuda_graphs", after_graphs, HookType.AFTER),
        ("layers.attention.triton_backend.TritonAttnBackend._window_lengths", after_sizing_windows, HookType.AFTER),
        ("managers.req.Req._compute_max_prefix_len", after_limiting_prefix, HookType.AFTER),
        ("managers.tp_worker.TpModelWorker.forward_batch_generation", around_step, HookType.AROUND),
        ("model_executor.model_runner.ModelRunner.forward", after_forward, HookType.AFTER),
        ("model_executor.model_runner.ModelRunner.sample", around_sampling, HookType.AROUND),
        ("layers.sampler.Sampler.forward", before_drawing, HookType.BEFORE),
        ("layers.logprob_processor.InputLogprobProcessor.forward", around_scoring, HookType.AROUND),
        ("managers.req.Req.update_finish_state", before_ending, HookType.BEFORE),
        ("managers.scheduler.Scheduler.handle_rpc_request", around_call, HookType.AROUND),
    ):
        HookRegistry.register(f"sglang.srt.{target}", hook, when)
