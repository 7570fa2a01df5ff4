"""Runs the most demanding step once, which compiles the kernels and shows how much memory a step takes."""

from omni.backends.native.runner import ModelRunner
from omni.kernels.interface import BLOCK_SIZE
from scheduling.batch import Span
from scheduling.plan import Plan
from scheduling.reader import Reader
from scheduling.request import Request
from scheduling.sampling import Sampling


def warm_up(runner: ModelRunner, num_layers: int, num_rows: int, num_sequences: int, max_model_len: int) -> None:
    """Replaces the runner's KV cache with a small one."""
    lengths = [1] * min(num_sequences, num_rows)
    spare_rows = num_rows - len(lengths)
    for index in range(len(lengths)):
        extra = min(spare_rows, max_model_len - 1)
        lengths[index] += extra
        spare_rows -= extra

    plan, num_blocks = Plan(), 0
    sampling = Sampling(temperature=1, top_p=0.5, repetition_penalty=1.1, logprobs=1, prompt_logprobs=1)
    for index, length in enumerate(lengths):
        reader = Reader(layers=tuple(range(num_layers + 2)), positions=range(length))
        request = Request(str(index), [0] * length, sampling, [reader])
        request.block_ids.extend(range(num_blocks, num_blocks + -(-length // BLOCK_SIZE)))
        num_blocks += len(request.block_ids)
        work = plan.add_span(request, Span(request.request_id, 0, length, plan.num_rows, samples=runner.predicts))
        work.scored = range(length - 1) if runner.predicts else None
    runner.allocate_cache(num_blocks)
    runner.collect(runner.sample(runner.launch(plan)))
