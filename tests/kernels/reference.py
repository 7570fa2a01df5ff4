"""The `Kernels` contract in plain torch, for the fast kernels to be compared with. It computes in float32."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.kernels import plain
from omni.kernels.callbacks import UnrecordableError
from omni.kernels.interface import BLOCK_SIZE, Addend, AttentionSpec, KVCache, PagedBatch, Rotary
from omni.kernels.quantized import widened


def rms_norm(rows: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows = rows.float()
    return rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps) * weight.float()


def rotate(heads: Tensor, norm: Tensor | None, rotary: Rotary, positions: Tensor) -> Tensor:
    if norm is not None:
        heads = rms_norm(heads, norm, rotary.eps)
    cos, sin = rotary.cos_sin[positions.long()].unsqueeze(1).chunk(2, dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class ReferenceProduct:
    nbytes = 0

    def __init__(self, weights, bias, activate, dtype):
        self._weights, self._bias, self._activate, self._dtype = weights, bias, activate, dtype

    def __call__(self, rows, addends=()):
        out = F.linear(rows.float(), torch.cat(self._weights), self._bias)
        for own, values in addends:
            out.index_add_(0, own, values.float())
        return self._activate(out).to(self._dtype)

    greedy = __call__

    def weight_rows(self, ids):
        return self._weights[0].index_select(0, ids).to(self._dtype)


class ReferenceKernels:
    is_accelerator = False
    mask_logits = staticmethod(plain.mask_logits)
    route = staticmethod(plain.route)
    mix = staticmethod(plain.mix)

    def __init__(self, device="cpu", dtype=torch.float32, **_):
        self.device = torch.device(device)
        self.dtype = self.kv_dtype = dtype
        self.arithmetic = str(dtype).removeprefix("torch.")

    def record(self, prepare, run, max_rows):
        raise UnrecordableError("the reference is plain torch")

    def exact_linear(self, weight):
        return ReferenceKernels().linear(weight)

    def exactly(self):
        return nullcontext()

    def _widen(self, parameter: Tensor) -> Tensor:
        return widened(parameter.detach()).to(self.device, self.dtype).float()

    def linear(self, weight, bias=None, activate=lambda out: out):
        weights = [self._widen(each) for each in ([weight] if isinstance(weight, Tensor) else weight)]
        return ReferenceProduct(weights, None if bias is None else self._widen(bias), activate, self.dtype)

    head = linear

    def gated_linear(self, gate, up):
        return self.linear([gate, up], activate=lambda out: F.silu(out[:, : len(gate)]) * out[:, len(gate) :])

    def low_rank(self, downs, ups):
        down, up = self.linear(downs), self.linear(torch.block_diag(*ups))
        return lambda rows, own: Addend(own, up(down(rows.index_select(0, own))))

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        if update is not None:
            residual += update
        return rms_norm(residual, weight, eps).to(self.dtype)

    def allocate_cache(self, num_blocks: int, spec: AttentionSpec) -> KVCache:
        # NaN makes a read of an unwritten slot visible.
        shape = (num_blocks * BLOCK_SIZE, spec.num_kv_heads, spec.head_dim)
        return KVCache(*(torch.full(shape, torch.nan, dtype=self.dtype, device=self.device) for _ in range(2)))

    def attention(
        self, qkv: Tensor, cache: KVCache, batch: PagedBatch, spec: AttentionSpec, rotary: Rotary | None
    ) -> Tensor:
        counts = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
        queries, keys, values = qkv.float().unflatten(1, (sum(counts), spec.head_dim)).split(counts, dim=1)
        if rotary is not None:
            queries = rotate(queries, rotary.query_norm, rotary, batch.positions)
            keys = rotate(keys, rotary.key_norm, rotary, batch.positions)
        cache.keys[batch.slots.long()] = keys.to(self.dtype)
        cache.values[batch.slots.long()] = values.to(self.dtype)

        result = torch.empty_like(queries)
        starts = batch.query_starts.tolist()
        group = spec.num_heads // spec.num_kv_heads
        for sequence, length in enumerate(batch.context_lens.tolist()):
            rows = slice(starts[sequence], starts[sequence + 1])
            context = torch.arange(length, device=self.device)
            slots = batch.block_tables[sequence, context // BLOCK_SIZE].long() * BLOCK_SIZE + context % BLOCK_SIZE
            seen_keys, seen_values = (pages[slots].float().repeat_interleave(group, dim=1) for pages in cache)
            scores = torch.einsum("qhd,khd->hqk", queries[rows], seen_keys) * spec.scale
            if spec.softcap is not None:
                scores = torch.tanh(scores / spec.softcap) * spec.softcap
            distance = batch.positions[rows, None] - context
            visible = (distance >= 0) & (distance < (spec.window or length))
            scores = scores.masked_fill(~visible, -torch.inf)
            if spec.sinks is not None:
                scores = torch.cat([scores, spec.sinks.float()[:, None, None].expand(-1, scores.shape[1], 1)], dim=-1)
            weights = scores.softmax(-1)[..., :length]
            result[rows] = torch.einsum("hqk,khd->qhd", weights, seen_values)
        return result.flatten(1).to(self.dtype)
