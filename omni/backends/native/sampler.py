"""Picks one token a row, for a batch whose rows all have their own options. The host never waits for the device."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from omni.backends.native.transfers import Transfers
from omni.guided.masks import apply_bitmask, full_bitmask
from scheduling.request import NO_TOKEN, Request
from scheduling.sampling import Sampling

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


class Sampler:
    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers

    def sample(self, logits: Tensor, requests: Sequence[Request], errors: dict[str, str]) -> Tensor:
        """Overwrites `logits`. A fault that concerns one request goes in `errors`, under its id."""
        self._adjust(logits, requests)
        self._mask(logits, requests, errors)
        rows = [row for row, request in enumerate(requests) if request.sampling.temperature >= _GREEDY_BELOW]
        if len(rows) == len(requests):
            return self._draw(logits, requests)
        token_ids = _argmax(logits)
        if rows:
            index = self._transfers.indices(rows)
            token_ids.index_copy_(0, index, self._draw(logits[index], [requests[row] for row in rows]))
        return token_ids

    def _adjust(self, logits: Tensor, requests: Sequence[Request]) -> None:
        """Penalties and biases touch few tokens, so they go as one sparse update."""
        places: list[int] = []
        divisors: list[float] = []
        offsets: list[float] = []
        for row, request in enumerate(requests):
            options = request.sampling
            if not _is_adjusted(options):
                continue
            repeats = options.repetition_penalty != 1
            counts = Counter(request.token_ids[request.num_prompt_tokens :])
            seen = set(request.token_ids) - {NO_TOKEN} if repeats else counts.keys()
            for token_id in seen | options.logit_bias.keys():
                count = counts.get(token_id, 0)
                penalty = options.presence_penalty + options.frequency_penalty * count if count else 0.0
                places.append(row * logits.shape[1] + token_id)
                divisors.append(options.repetition_penalty if token_id in seen else 1.0)
                offsets.append(options.logit_bias.get(token_id, 0.0) - penalty)
        if places:
            flat, index, divisor = logits.view(-1), self._transfers.indices(places), self._transfers.floats(divisors)
            values = flat[index]
            values = torch.where(values > 0, values / divisor, values * divisor) + self._transfers.floats(offsets)
            flat.index_copy_(0, index, values)

    def _mask(self, logits: Tensor, requests: Sequence[Request], errors: dict[str, str]) -> None:
        guided = [(row, request) for row, request in enumerate(requests) if request.constraint is not None]
        if not guided:
            return
        bitmask = full_bitmask(*logits.shape)
        for row, request in guided:
            try:
                request.constraint.fill(bitmask, row)
            except RuntimeError as error:
                errors[request.request_id] = f"the guide failed: {error}"
        apply_bitmask(logits, self._transfers.upload(bitmask))

    def _draw(self, logits: Tensor, requests: Sequence[Request]) -> Tensor:
        """The Gumbel-max trick, in two rounds: a group of tokens, then a token in it.

        Unlike a search of the cumulative distribution, it is almost never swayed by the rounding that differs
        between batch shapes. Two rounds need only twice the vocabulary's square root in random numbers.
        """
        options = [request.sampling for request in requests]
        num_rows, vocab_size = logits.shape
        temperatures = self._transfers.floats([each.temperature for each in options])
        weights = torch.softmax(logits.div_(temperatures[:, None]), dim=1)
        self._filter(weights, options)
        side = math.isqrt(vocab_size - 1) + 1
        groups = torch.nn.functional.pad(weights, (0, side * side - vocab_size)).view(num_rows, side, side)
        noise = self._transfers.upload(_exponential_noise(requests, 2 * side))
        group = (groups.sum(dim=2) / noise[:, :side]).argmax(dim=1)
        members = groups.gather(1, group[:, None, None].expand(-1, 1, side)).squeeze(1)
        return (group * side + (members / noise[:, side:]).argmax(dim=1)).clamp_(max=vocab_size - 1)

    def _filter(self, weights: Tensor, options: Sequence[Sampling]) -> None:
        """Top-k, then top-p among those, then min-p. Each comes down to a least weight."""
        vocab_size = weights.shape[1]
        ranked_rows = [row for row, each in enumerate(options) if each.top_p < 1 or 0 < each.top_k < vocab_size]
        if not ranked_rows and not any(each.min_p for each in options):
            return
        least = weights.amax(dim=1) * self._transfers.floats([each.min_p for each in options])
        if ranked_rows:
            index = self._transfers.indices(ranked_rows)
            top_k = [
                min(options[row].top_k, vocab_size) if options[row].top_k > 0 else vocab_size for row in ranked_rows
            ]
            ranked = _largest(weights[index], max(top_k))
            mass = ranked.cumsum(dim=1)
            last = self._transfers.indices(top_k)[:, None] - 1
            top_p = self._transfers.floats([options[row].top_p for row in ranked_rows])[:, None]
            last = torch.minimum(last, torch.searchsorted(mass, top_p * mass.gather(1, last)))
            least.index_copy_(0, index, torch.maximum(least[index], ranked.gather(1, last).squeeze(1)))
        weights.masked_fill_(weights < least[:, None], 0)


def needs_only_argmax(request: Request) -> bool:
    options = request.sampling
    is_greedy = options.temperature < _GREEDY_BELOW and request.constraint is None
    return is_greedy and not options.wants_logprobs and not _is_adjusted(options)


def _is_adjusted(options: Sampling) -> bool:
    penalized = options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
    return bool(penalized or options.logit_bias)


def _exponential_noise(requests: Sequence[Request], width: int) -> np.ndarray:
    """A function of each request's seed and length alone, so neither batching nor preemption can change it."""
    seeds = np.array([request.seed % 2**64 for request in requests], np.uint64)
    lengths = np.array([len(request.token_ids) for request in requests], np.uint64)
    bits = _mix(_mix(_mix(seeds) + lengths)[:, None] + np.arange(width, dtype=np.uint64))
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2**52
    noise: np.ndarray = -np.log(uniform)
    return noise.astype(np.float32)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output at these counters."""
    values = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(multiplier)
    return values ^ (values >> np.uint64(31))


# On a CPU, numpy does these two with SIMD, and is about ten times faster than torch.


def _argmax(values: Tensor) -> Tensor:
    return torch.from_numpy(values.numpy().argmax(axis=1)) if values.is_cpu else values.argmax(dim=1)


def _largest(values: Tensor, count: int) -> Tensor:
    if values.is_cpu:
        return torch.from_numpy(np.sort(values.numpy(), axis=1)[:, ::-1][:, :count].copy())
    return values.topk(count, dim=1).values
