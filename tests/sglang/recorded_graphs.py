"""Stands in for SGLang's CUDA graphs, inside its processes: a replay repeats torch's operations, and no Python.

Only attention and the sums over ranks are called again, since a GPU has one kernel for each and a CPU has Python.
"""

from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from sglang.srt.distributed import GroupCoordinator
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_parallel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

SIZES = (2, 8)  # so that most steps have padding


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a graph can't read a value on the host"
        return self.whole(operation)(*args, **kwargs or {})

    def whole(self, function):
        def call(*args, **kwargs):
            with _disable_current_modes():
                self.calls.append((function, args, kwargs, result := function(*args, **kwargs)))
            return result

        return call

    def replay(self):
        for function, args, kwargs, result in self.calls:
            for target, value in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(target, torch.Tensor) and target.data_ptr() != value.data_ptr():
                    target.copy_(value)


class RecordedGraphs:
    def __init__(self, runner, log):
        self._runner, self._log, self._batch = runner, log, None
        self._graphs = {size: self._record(size) for size in SIZES}

    def can_run_graph(self, batch):
        return batch.batch_size <= SIZES[-1]

    def execute(self, batch, **_options):
        self._batch, count = batch, batch.batch_size
        buffers, recording, logits = self._graphs[min(size for size in SIZES if size >= count)]
        buffers.input_ids[:count], buffers.positions[:count] = batch.input_ids, batch.positions
        self._runner.attn_backend.init_forward_metadata(batch)
        recording.replay()
        if get_parallel().tp_rank == 0:
            with self._log.open("a") as file:
                print(count, file=file)
        return LogitsProcessorOutput(next_token_logits=logits[:count])

    def _record(self, size):
        runner, recording, outputs = self._runner, _Recording(), []
        backend, eager, attend = runner.attn_backend, runner.eager_runner, runner.attn_backend.forward

        def attend_to_real_rows(queries, keys, values, layer, _batch, *args, **kwargs):
            output = queries.new_zeros(len(queries), layer.tp_q_head_num * layer.v_head_dim)
            if (batch := self._batch) is not None:
                heads = (each[: batch.batch_size] for each in (queries, keys, values))
                output[: batch.batch_size] = attend(*heads, layer, batch, *args, **kwargs)
            return output

        @contextmanager
        def recorded():
            with (
                patch.object(backend, "forward", recording.whole(attend_to_real_rows)),
                patch.object(GroupCoordinator, "all_reduce", recording.whole(GroupCoordinator.all_reduce)),
                patch.object(GroupCoordinator, "all_gather", recording.whole(GroupCoordinator.all_gather)),
                runner.model.logits_processor.register_forward_hook(lambda _, __, output: outputs.append(output)),
                recording,
            ):
                yield

        with patch.object(backend, "get_cuda_graph_seq_len_fill_value", lambda: 1):
            buffers = eager._alloc_dummy_decode_buffers(size)
            eager._dummy_run(size, recorded(), buffers=buffers)
        return buffers, recording, outputs[0].next_token_logits


def install(log):
    """`log` gets a line for each replay, with its number of requests."""
    start = ModelRunner.init_cuda_graphs

    def init_cuda_graphs(runner, **options):
        start(runner, **options)
        runner.decode_cuda_graph_runner = RecordedGraphs(runner, Path(log))

    ModelRunner.init_cuda_graphs = init_cuda_graphs
