"""Each of an accelerator's kernels in plain torch: what it is compared with at start-up, and replaced by if wrong.

They compute in float32 and round once. Pages are `[blocks, KV heads, BLOCK_SIZE, head_dim]`.
"""

from dataclasses import replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.kernels.gathered import GatheredAttention, GatheredSpec, with_finite_values
from omni.kernels.interface import BLOCK_SIZE, AttentionSpec, KVCache, PagedBatch, Rotary, Routing, SequenceSpan
from omni.kernels.quantized import Coded


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    return (F.silu(gate) * up).to(gate_up.dtype)


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    if update is not None:
        residual.add_(update)
    return F.rms_norm(residual.float(), weight.shape, weight.float(), eps).to(residual.dtype)


def rotate_and_cache(
    qkv: Tensor, cache: KVCache, batch: PagedBatch, spec: AttentionSpec, rotary: Rotary | None
) -> None:
    queries, keys, values = split_heads(qkv, spec)
    if rotary is not None:
        queries.copy_(_rotated(queries, rotary.query_norm, rotary, batch.positions))
        keys = _rotated(keys, rotary.key_norm, rotary, batch.positions).to(qkv.dtype)
    for pages, new in zip(cache, with_finite_values(keys, values), strict=True):
        pages[batch.slots // BLOCK_SIZE, :, batch.slots % BLOCK_SIZE] = new


def paged_attention(qkv: Tensor, cache: KVCache, batch: PagedBatch, spec: AttentionSpec) -> Tensor:
    """It reads the sequences' lengths on the host, so it can't be part of a graph."""
    bounds = zip(pairwise(batch.query_starts.tolist()), batch.context_lens.tolist(), strict=True)
    spans = [SequenceSpan(length - (stop - start), stop - start, start) for (start, stop), length in bounds]
    output = GatheredAttention(replace(batch, spans=spans)).attend(
        split_heads(qkv, spec)[0].transpose(0, 1).float(),
        lambda slots: KVCache(*(each.float() for each in read_cache(cache, slots))),
        GatheredSpec.of(spec),
    )
    return output.flatten(1).to(qkv.dtype)


def read_cache(cache: KVCache, slots: Tensor) -> KVCache:
    return KVCache(*(pages.transpose(0, 1)[:, slots // BLOCK_SIZE, slots % BLOCK_SIZE] for pages in cache))


def route(rows: Tensor, chosen: Tensor, num_experts: int) -> Routing:
    experts, order = chosen.flatten().sort(stable=True)
    bounds = torch.arange(num_experts + 1, dtype=experts.dtype, device=rows.device)
    places = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=rows.device))
    starts = torch.searchsorted(experts, bounds, out_int32=True)
    return Routing(rows[order // chosen.shape[1]], starts, places.view(chosen.shape))


def mix(outputs: Tensor, routing: Routing, shares: Tensor) -> Tensor:
    return (shares[:, None] @ outputs[routing.places])[:, 0]


def grouped_product(rows: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
    """Rows `starts[i]` to `starts[i + 1]` times `weights[i].T`. `starts` is int32, and spans all the rows.

    It reads the groups' sizes on the host, so it can't be part of a graph.
    """
    groups = rows.split(starts.diff().tolist())
    return torch.cat([F.linear(group, weights[index]) for index, group in enumerate(groups) if len(group)])


def coded_product(rows: Tensor, weight: Coded, starts: Tensor | None) -> Tensor:
    """The weights are rounded to the rows' dtype, as tensor cores need them."""
    wide, floats = rows.float(), weight.widen().to(rows.dtype).float()
    return (F.linear(wide, floats) if starts is None else grouped_product(wide, floats, starts)).to(rows.dtype)


def steer(rows: Tensor, weights: Tensor, indices: Tensor, vectors: Tensor, spared: Tensor) -> None:
    edited = rows.float()
    for own_weights, own_indices in zip(weights, indices, strict=True):
        own = vectors.index_select(0, own_indices)[:, : rows.shape[1]]
        keep, add, ablate = own_weights.split(1, dim=1)
        keep = keep.maximum(spared.index_select(0, own_indices)[:, : rows.shape[1]])
        edited = edited * keep + (add - ablate * (edited * own).sum(dim=1, keepdim=True)) * own
    rows.copy_(edited)


def mask_logits(logits: Tensor, bitmask: Tensor) -> None:
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    banned = (bitmask.view(torch.uint8)[:, :, None] & bits) == 0
    logits.masked_fill_(banned.flatten(1)[:, : logits.shape[1]], -torch.inf)


def split_heads(qkv: Tensor, spec: AttentionSpec) -> tuple[Tensor, ...]:
    """Views of the queries, keys and values, each as `[rows, heads, head_dim]`."""
    return qkv.unflatten(1, (-1, spec.head_dim)).split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)


def _rotated(heads: Tensor, norm: Tensor | None, rotary: Rotary, positions: Tensor) -> Tensor:
    cos, sin = rotary.cos_sin.index_select(0, positions)[:, None].chunk(2, dim=-1)
    normed = heads.float() if norm is None else F.rms_norm(heads.float(), norm.shape, norm.float(), rotary.eps)
    first, second = normed.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
