"""What temperature, top-k, top-p and min-p make of each row's logits."""

import numpy as np
import torch
from torch import Tensor

from omni.runner.torch_device import TorchDevice

_DIGIT_BITS = 10  # three digits cover the bits of any float32 from 0 to 1
_FIXED_POINT = 2.0**40  # integers add up alike in any order, which a GPU's floats don't


def sampling_weights(logits: Tensor, options: np.ndarray, device: TorchDevice) -> Tensor:
    """Those to draw a token by. If any row wants processed logprobs, `logits` become those of the same distribution.

    Top-k comes first, then top-p among those, then min-p. Each comes down to a least weight.
    """
    weights = torch.softmax(logits.div_(device.upload(options["temperature"].copy())[:, None]), dim=1)
    vocab_size = weights.shape[1]
    top_k = np.where(options["top_k"] > 0, np.minimum(options["top_k"], vocab_size), vocab_size)
    ranked = ((top_k < vocab_size) | (options["top_p"] < 1)).nonzero()[0]
    if not len(ranked) and not options["min_p"].any():
        return weights
    least = weights.amax(dim=1) * device.upload(options["min_p"].copy())
    if len(ranked):
        index = device.upload(ranked)
        cutoffs = _cutoffs(weights[index], top_k[ranked], options["top_p"][ranked], device)
        least.index_copy_(0, index, torch.maximum(least[index], cutoffs))
    is_cut = weights < least[:, None]
    if options["wants_processed"].any():
        # At a low temperature the least weight may round to 0, and then cuts nothing.
        has_cutoff = (top_k < vocab_size) | (options["top_p"] < 1) | (options["min_p"] > 0)
        logits.masked_fill_(is_cut | ((weights == 0) & device.upload(has_cutoff)[:, None]), -torch.inf)
    return weights.masked_fill_(is_cut, 0)


def _cutoffs(weights: Tensor, top_k: np.ndarray, top_p: np.ndarray, device: TorchDevice) -> Tensor:
    if weights.is_cpu:
        return torch.from_numpy(cutoffs_on_host(weights.numpy(), top_k, top_p))
    counts = device.upload(top_k) if top_k.min() < weights.shape[1] else None
    return cutoffs_on_device(weights, counts, device.upload(top_p) if top_p.min() < 1 else None)


def cutoffs_on_host(weights: np.ndarray, top_k: np.ndarray, top_p: np.ndarray) -> np.ndarray:
    """The least weight that top-k and then top-p leave in each row, which adds up to 1. It sorts only the likeliest."""
    cutoffs, vocab_size = np.empty(len(weights), np.float32), weights.shape[1]
    for index, (row, count, share) in enumerate(zip(weights, top_k.tolist(), top_p.tolist(), strict=True)):
        if count < vocab_size:
            candidates = np.partition(row, -count)[-count:]
            share *= candidates.sum()
        else:  # all the tokens below this weight together hold less than the share that is cut
            candidates = row[~(row < (1 - share) / (2 * vocab_size))]
        ranked = np.sort(candidates)[::-1]
        cutoffs[index] = ranked[min(ranked.cumsum().searchsorted(share), len(ranked) - 1) if top_p[index] < 1 else -1]
    return cutoffs


def cutoffs_on_device(weights: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    """The same in a fixed number of passes, so that the host reads nothing. None stands for no row cutting that way."""
    bits = weights.view(torch.int32)  # positive floats rank as their bits do
    least = bits.new_zeros(len(bits), 1)
    if top_k is not None:
        least = _radix_select(bits, torch.ones_like(bits, dtype=torch.int64), top_k[:, None])
    if top_p is not None:
        mass = (weights * _FIXED_POINT).long() * (bits >= least)
        wanted = (top_p[:, None].double() * mass.sum(dim=1, keepdim=True)).long().clamp(min=1)
        least = torch.where(top_p[:, None] < 1, _radix_select(bits, mass, wanted), least)
    return least.view(torch.float32).squeeze(1)


def _radix_select(keys: Tensor, amounts: Tensor, wanted: Tensor) -> Tensor:
    """Each row's highest key at and above which the amounts add up to `wanted`, digit by digit."""
    found, top_digit = keys.new_zeros(len(keys), 1), (1 << _DIGIT_BITS) - 1
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        ranks = top_digit - (keys >> shift & top_digit)
        sums = amounts.new_zeros(len(keys), top_digit + 1).scatter_add_(1, ranks.long(), amounts)
        reached = sums.cumsum(dim=1)
        rank = torch.searchsorted(reached, wanted).clamp(max=top_digit)
        wanted = wanted - (reached - sums).gather(1, rank)
        amounts = amounts * (ranks == rank)
        found |= (top_digit - rank).int() << shift
    return found
