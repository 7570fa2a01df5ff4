"""Picks one token a row, for a batch whose rows all have their own options. The host never waits for the device."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from omni.backends.native.cutoffs import cutoffs_on_device, cutoffs_on_host
from omni.backends.native.guesses import SampledRows
from omni.backends.native.logprobs import rows_per_head_pass
from omni.backends.native.penalties import Penalties
from omni.backends.native.transfers import Transfers
from omni.guided.masks import apply_bitmask, full_bitmask
from scheduling.plan import SamplingRows
from scheduling.table import indices_of

Mask = Callable[[Tensor, Tensor], None]

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


class Sampler:
    def __init__(self, max_num_seqs: int, vocab_size: int, transfers: Transfers, mask: Mask = apply_bitmask) -> None:
        self._apply_mask = mask
        self._transfers = transfers
        self._penalties = Penalties(max_num_seqs, vocab_size, transfers)

    def sample(self, logits: Tensor, sampled: SampledRows, errors: dict[str, str]) -> Tensor:
        """Overwrites `logits`. A fault that concerns one request goes in `errors`, under its id."""
        if len(adjusted := sampled.requests.options["is_adjusted"].nonzero()[0]):
            index = self._transfers.upload(adjusted)
            logits.index_copy_(0, index, self._penalties.applied_to(logits[index], sampled, adjusted))
        self._mask(logits, sampled, errors)
        token_ids = self._choose(logits, sampled.requests)
        if len(certain := adjusted[sampled.depths[adjusted] == 0]):
            self._penalties.count(token_ids[self._transfers.upload(certain)], sampled.requests.take(certain))
        return token_ids

    def _mask(self, logits: Tensor, sampled: SampledRows, errors: dict[str, str]) -> None:
        rows, is_guided = sampled.requests, sampled.requests.options["is_guided"]
        if not is_guided.any():
            return
        bitmask, firsts = full_bitmask(*logits.shape), indices_of(sampled.depths == 0)
        # A grammar runs on the host, so this is the one place where a step waits for guesses.
        read = sampled.token_ids.tolist() if sampled.token_ids is not None and sampled.depths[is_guided].any() else []
        for first, stop in pairwise([*firsts, len(logits)]):
            try:
                if is_guided[first]:
                    rows.requests[first].constraint.fill(bitmask, first, read[first + 1 : stop])
            except RuntimeError as error:
                errors[rows.requests[first].request_id] = f"the guide failed: {error}"
        self._apply_mask(logits, self._transfers.upload(bitmask))

    def _choose(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        drawn = (rows.options["temperature"] >= _GREEDY_BELOW).nonzero()[0]
        at_once = rows_per_head_pass(logits.shape[1], logits.device)  # a draw makes several copies of its logits
        if len(drawn) == len(logits) <= at_once:
            return self._draw(logits, rows)
        # On a CPU, numpy does this with SIMD, and is about ten times faster than torch.
        token_ids = torch.from_numpy(logits.numpy().argmax(axis=1)) if logits.is_cpu else logits.argmax(dim=1)
        for start in range(0, len(drawn), at_once):
            index = self._transfers.upload(part := drawn[start : start + at_once])
            token_ids.index_copy_(0, index, self._draw(logits[index], rows.take(part)))
        return token_ids

    def _draw(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        """The Gumbel-max trick, in two rounds: a group of tokens, then a token in it.

        Unlike a search of the cumulative distribution, it is almost never swayed by the rounding that differs
        between batch shapes. Two rounds need only twice the vocabulary's square root in random numbers.
        """
        num_rows, vocab_size = logits.shape
        weights = torch.softmax(logits.div_(self._transfers.floats(rows.options["temperature"])[:, None]), dim=1)
        self._filter(weights, rows.options)
        side = math.isqrt(vocab_size - 1) + 1
        groups = torch.nn.functional.pad(weights, (0, side * side - vocab_size)).view(num_rows, side, side)
        noise = self._transfers.upload(_exponential_noise(rows, 2 * side))
        group = (groups.sum(dim=2) / noise[:, :side]).argmax(dim=1)
        members = groups.gather(1, group[:, None, None].expand(-1, 1, side)).squeeze(1)
        return (group * side + (members / noise[:, side:]).argmax(dim=1)).clamp_(max=vocab_size - 1)

    def _filter(self, weights: Tensor, options: np.ndarray) -> None:
        """Top-k, then top-p among those, then min-p. Each comes down to a least weight."""
        vocab_size = weights.shape[1]
        top_k = np.where(options["top_k"] > 0, np.minimum(options["top_k"], vocab_size), vocab_size)
        ranked = ((top_k < vocab_size) | (options["top_p"] < 1)).nonzero()[0]
        if not len(ranked) and not options["min_p"].any():
            return
        least = weights.amax(dim=1) * self._transfers.floats(options["min_p"])
        if len(ranked):
            index = self._transfers.upload(ranked)
            cutoffs = self._cutoffs(weights[index], top_k[ranked], options["top_p"][ranked])
            least.index_copy_(0, index, torch.maximum(least[index], cutoffs))
        weights.masked_fill_(weights < least[:, None], 0)

    def _cutoffs(self, weights: Tensor, top_k: np.ndarray, top_p: np.ndarray) -> Tensor:
        if weights.is_cpu:
            return torch.from_numpy(cutoffs_on_host(weights.numpy(), top_k, top_p))
        counts = self._transfers.upload(top_k) if top_k.min() < weights.shape[1] else None
        return cutoffs_on_device(weights, counts, self._transfers.floats(top_p) if top_p.min() < 1 else None)


def needs_only_argmax(options: np.ndarray) -> bool:
    reads_others = options["is_adjusted"] | options["is_guided"] | options["wants_logprobs"]
    return not np.count_nonzero(reads_others | (options["temperature"] >= _GREEDY_BELOW))


def _exponential_noise(rows: SamplingRows, width: int) -> np.ndarray:
    """A function of each request's seed and length alone, so neither batching nor preemption can change it."""
    keys = _mix(_mix(rows.options["seed"]) + rows.lengths.astype(np.uint64))
    uniform = ((_mix(keys[:, None] + np.arange(width, dtype=np.uint64)) >> np.uint64(12)) + 0.5) / 2**52
    noise: np.ndarray = -np.log(uniform)
    return noise.astype(np.float32)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output at these counters."""
    values = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(multiplier)
    return values ^ (values >> np.uint64(31))
