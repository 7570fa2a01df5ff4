"""What a request's options add to each of its rows. The scheduler charges it, so that no step outlasts a plain one."""

from omni.models.interface import Decoder
from omni.program.computation import Computation
from scheduling.request import RequestState

# In multiply-adds, or the time that as many take in a weight product.
_BLOCK_COST = 12  # times the width squared: attention's four matrices, and an MLP four times as wide
_LOGIT_COST = 200  # a softmax and a top k, beside the product
_LOGPROB_COST = 20_000  # it becomes Python objects, and then bytes

# Options that come to less than this share of a step over a whole prompt are not worth making its steps smaller.
_FREE_SHARE = 0.25


def row_costs(request: RequestState, computation: Computation, model: Decoder, max_rows: int) -> tuple[float, float]:
    """One of the request's rows, against a plain row's 1; and how much more while its prompt is scored."""
    width, options, length = model.hidden_size, computation.sampling, request.num_prompt_tokens
    plain = _BLOCK_COST * model.num_layers * width**2
    # The cost of each row that an option touches, and how many of the prompt's it touches.
    extras = [(edit.program.cost, min(len(edit.positions), length)) for edit in computation.edits]
    for reader in request.readers:
        readout = computation.readouts[reader.format.key]
        # Planes are charged too, so that sites inside blocks take no more memory than the layers do.
        memory_cost = max(0, readout.num_inner_planes - model.num_layers) * plain // model.num_layers
        extras.append((readout.cost + memory_cost, len(reader.positions_in(0, length))))
    if computation.adapter is not None:
        extras.append((computation.adapter.num_weights, length))
    is_free = sum(cost * num_rows for cost, num_rows in extras) <= _FREE_SHARE * max_rows * plain
    row_cost = 1.0 if is_free else 1 + sum(cost for cost, _ in extras) / plain
    if options.prompt_logprobs is None:
        return row_cost, 0.0
    num_logprobs = 1 + options.prompt_logprobs + len(options.logprob_token_ids)
    return row_cost, (model.vocab_size * (width + _LOGIT_COST) + _LOGPROB_COST * num_logprobs) / plain
