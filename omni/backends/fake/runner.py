"""A model whose every output is a hash of the tokens so far. The hashes live in a real paged cache."""

import math
import random
from collections import Counter
from collections.abc import Sequence

import numpy as np

from omni.transport.messages import Options
from scheduling.batch import Logprobs, StepResult
from scheduling.plan import Plan
from scheduling.request import Request

NUM_LAYERS = 4
HIDDEN_SIZE = 32

_ALPHABET = range(32, 127)  # what it writes: printable ASCII
_RANK_LOGITS = -0.25 * np.arange(len(_ALPHABET))
_RANK_LOGPROBS: list[float] = (_RANK_LOGITS - np.log(np.exp(_RANK_LOGITS).sum())).tolist()
_OTHER_LOGPROB = -40.0  # so small that all other characters together add nothing to the total
_FREQUENCIES = np.arange(1, (NUM_LAYERS + 2) * HIDDEN_SIZE + 1).reshape(NUM_LAYERS + 2, 1, HIDDEN_SIZE)


class FakeRunner:
    """It computes in `sample`, where every input token is known."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self._block_size = block_size
        self._cache = [0] * (num_blocks * block_size)

    def check(self, options: Options) -> None:
        for name in ("steer", "guide", "prompt_embeds"):
            if getattr(options, name) is not None:
                raise ValueError(f"{name} needs a real model, and this server runs the fake backend")
        if options.capture is not None and options.capture.lens is not None:
            raise ValueError("lens needs a real model, and this server runs the fake backend")

    def launch(self, plan: Plan) -> tuple[Plan, list[list[int]]]:
        # A request that ends before `sample` gives up its block table.
        return plan, [work.request.block_ids.tolist() for _, work in plan.computed]

    def sample(self, launched: tuple[Plan, list[list[int]]]) -> StepResult:
        plan, tables = launched
        contexts: list[int] = []
        token_ids, logprobs, prompt_logprobs = [], {}, {}
        for (span, work), table in zip(plan.computed, tables, strict=True):
            request, options = work.request, work.request.sampling
            contexts += self._forward(request, table, range(span.first_position, span.end_position))
            if work.scored is not None:
                shift = span.offset - span.first_position
                prompt_logprobs[span.request_id] = [
                    _logprobs(contexts[at + shift], request.token_ids[at + 1], options.prompt_logprobs, request)
                    for at in work.scored
                ]
            if span.samples:
                token_ids.append(_choose(contexts[-1], request))
                if options.wants_logprobs:
                    logprobs[span.request_id] = _logprobs(contexts[-1], token_ids[-1], options.logprobs, request)
        layers = np.sin(_FREQUENCIES * (np.array(contexts)[:, None] / 2**20)).astype(np.float32) if plan.taps else ()
        hidden = dict(enumerate(layers))
        tapped = [tap.read(hidden) for tap in plan.taps]  # type: ignore[arg-type]
        return StepResult(token_ids, logprobs=logprobs, prompt_logprobs=prompt_logprobs, tapped=tapped)

    def collect(self, sampled: StepResult) -> StepResult:
        return sampled

    def _forward(self, request: Request, table: Sequence[int], positions: range) -> list[int]:
        size = self._block_size

        def slot(position: int) -> int:
            return table[position // size] * size + position % size

        contexts = []
        context = self._cache[slot(positions.start - 1)] if positions.start else 0
        for position in positions:
            # The token is missing only if the request ended before it was collected, and then no one reads this row.
            token_id = request.token_ids[position] if position < len(request.token_ids) else 0
            self._cache[slot(position)] = context = (context * 1_000_003 + token_id + 1) % (2**31 - 1)
            contexts.append(context)
        return contexts


def _token_at(context: int, rank: int) -> int:
    return _ALPHABET[(context + rank) % len(_ALPHABET)]


def _logprob(context: int, token_id: int) -> float:
    if token_id not in _ALPHABET:
        return _OTHER_LOGPROB
    return _RANK_LOGPROBS[(token_id - _ALPHABET.start - context) % len(_ALPHABET)]


def _logprobs(context: int, token_id: int, top_count: int | None, request: Request) -> Logprobs:
    top = [
        _token_at(context, rank) if rank < len(_ALPHABET) else rank + _ALPHABET.start for rank in range(top_count or 0)
    ]
    return {each: _logprob(context, each) for each in (token_id, *top, *request.sampling.logprob_token_ids)}


def _choose(context: int, request: Request) -> int:
    options = request.sampling
    penalized = options.presence_penalty or options.frequency_penalty or options.repetition_penalty != 1
    if not (options.temperature or penalized or options.logit_bias):
        return _token_at(context, 0)
    logits = {token_id: _logprob(context, token_id) for token_id in (*_ALPHABET, *options.logit_bias)}
    for token_id in logits.keys() & request.token_ids if penalized else ():
        logits[token_id] *= options.repetition_penalty
    for token_id, count in Counter(request.token_ids[request.num_prompt_tokens :] if penalized else ()).items():
        logits[token_id] -= options.presence_penalty + options.frequency_penalty * count
    for token_id, bias in options.logit_bias.items():
        logits[token_id] += bias
    ranked = sorted(logits, key=lambda token_id: -logits[token_id])[: options.top_k if options.top_k > 0 else None]
    if not options.temperature or logits[ranked[0]] == -math.inf:
        return ranked[0]
    weights = [math.exp((logits[token_id] - logits[ranked[0]]) / options.temperature) for token_id in ranked]
    mass = np.cumsum(weights)
    count = min(int(np.searchsorted(mass, options.top_p * mass[-1])) + 1, sum(w >= options.min_p for w in weights))
    return random.Random(f"{options.seed or 0} {context}").choices(ranked[:count], weights[:count])[0]
