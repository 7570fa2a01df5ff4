"""What a request's options add to each of its rows. The scheduler charges it, so that no step outlasts a plain one."""

from bisect import bisect_left
from collections.abc import Sequence

from omni.models.interface import Decoder
from omni.program.computation import Computation
from omni.program.formula import Formula
from omni.program.gradient import GradientQuery, Segment
from scheduling.capture import ENDLESS
from scheduling.request import RequestState

# In multiply-adds, or the time that as many take in a weight product.
_BLOCK_COST = 12  # times the width squared: attention's four matrices, and an MLP four times as wide
_LOGIT_COST = 200  # a softmax and a top k, beside the product
_LOGPROB_COST = 20_000  # it becomes Python objects, and then bytes
_CALLS_IN_A_ROW = 256  # Python starts this many operations in the time of a small model's row
_AUTOGRAD_COST = 1.5  # of a block in either direction, against a step's fused kernels
_ATTENTION_COST = 10  # times the width, for one row and one key, in torch's own attention
_SLICE_ROWS = 32  # what any slice takes, to read its weights and start its operations

# Options that come to less than this share of a step over a whole prompt are not worth making its steps smaller,
# unless they more than double the cost of each token of the reply.
_FREE_SHARE = 0.25


def row_costs(request: RequestState, computation: Computation, model: Decoder, max_rows: int) -> tuple[float, float]:
    """One of the request's rows, against a plain row's 1; and how much more while its prompt is scored."""
    width, options, length = model.hidden_size, computation.sampling, request.num_prompt_tokens
    plain = _plain_cost(model)
    # Planes are charged too, so that sites inside blocks take no more memory than the layers do.
    plane_cost, call_cost = plain // model.num_layers, plain // _CALLS_IN_A_ROW
    # The cost of each row that an option touches, and the positions that it touches.
    extras: list[tuple[int, Sequence[int]]] = []
    for edit in computation.edits:
        num_kept = sum(site.width for site in edit.formula.sites if site.name in edit.earlier_sites) // width
        memory_cost = max(0, num_kept - model.num_layers) * plane_cost
        extras.append((edit.formula.cost + edit.formula.num_calls * call_cost + memory_cost, edit.positions))
    for reader in request.readers:
        readout = computation.readouts[reader.format.key]
        memory_cost = max(0, readout.num_extra_planes - model.num_layers) * plane_cost
        extras.append((readout.cost + readout.num_calls * call_cost + memory_cost, reader.positions))
    if computation.adapter is not None:
        extras.append((computation.adapter.num_weights, range(ENDLESS)))
    of_prompt = sum(cost * bisect_left(positions, length) for cost, positions in extras)
    of_token = sum(
        cost for cost, positions in extras if request.max_tokens > 1 and positions and positions[-1] >= length
    )
    is_free = of_prompt <= _FREE_SHARE * max_rows * plain and of_token <= plain
    row_cost = 1.0 if is_free else 1 + sum(cost for cost, _ in extras) / plain
    if options.prompt_logprobs is None:
        return row_cost, 0.0
    num_logprobs = 1 + options.prompt_logprobs + len(options.logprob_token_ids)
    return row_cost, (model.vocab_size * (width + _LOGIT_COST) + _LOGPROB_COST * num_logprobs) / plain


def metric_cost(metric: Formula, num_rows: int, model: Decoder) -> float:
    """In plain rows, there and back."""
    there = (_SLICE_ROWS + num_rows) * metric.cost / _plain_cost(model) + metric.num_calls / _CALLS_IN_A_ROW
    return 2 * _AUTOGRAD_COST * there


def segment_cost(queries: Sequence[GradientQuery], parts: Sequence[range], segment: Segment, model: Decoder) -> float:
    """In plain rows, for these positions of each request, in one direction."""
    num_rows, num_blocks = _SLICE_ROWS + sum(map(len, parts)), segment.last_layer - segment.first_layer
    cost = num_blocks * sum(len(part) * part.stop for part in parts) * _ATTENTION_COST * model.hidden_size
    for query, part in zip(queries, parts, strict=True):
        inside = (edit for edit in query.edits if segment.first_layer < edit.site.depth <= segment.last_layer)
        cost += len(part) * sum(edit.formula.cost for edit in inside)
    return _AUTOGRAD_COST * (num_rows * num_blocks / model.num_layers + cost / _plain_cost(model))


def _plain_cost(model: Decoder) -> int:
    return _BLOCK_COST * model.num_layers * model.hidden_size**2
