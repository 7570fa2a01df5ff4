"""What the self-check runs each operation on. The inputs are seeded, and shaped like those of a real call."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni.kernels.cuda.coded import ROWS_OF_EACH_TILING
from omni.kernels.interface import BLOCK_SIZE, AttentionSpec, KVCache, PagedBatch, Rotary, SequenceSpan
from omni.kernels.quantized import Coded

Cases = Iterator[tuple[Any, ...]]
Sequences = Sequence[tuple[int, int]]  # of each: its cached positions, and its new rows

_MIXED = [(0, 1), (0, 19), (140, 1), (70, 66), (15, 1)]  # across pages, tiles and splits of a context
_UNSPLIT = [(3, 1), (9, 1)]
_WIDEST_WINDOW = 8192  # that a trial reaches past
_CODED_OUTPUTS = 150  # several tiles, and part of one


class Trial(NamedTuple):
    """Both take a real call's arguments."""

    shape: Callable[..., Hashable]  # what a kernel is compiled for
    cases: Callable[..., Cases]


class _Draws:
    """Drawn on the host, so that no device's random state changes."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._options: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, **self._options).to(self._like.device, dtype or self._like.dtype)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, **self._options).to(self._like.device)

    def step(self, spec: AttentionSpec, sequences: Sequences) -> tuple[Tensor, KVCache, PagedBatch]:
        """The contexts lie in shuffled blocks, with NaN in every other slot."""
        lengths, counts = [cached + rows for cached, rows in sequences], [rows for _, rows in sequences]
        width = -(-max(lengths) // BLOCK_SIZE)
        tables = torch.randperm(len(lengths) * width, **self._options).view(-1, width)
        slots = (tables[:, :, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device="cpu")).flatten(1)
        written = torch.cat([own[:length] for own, length in zip(slots, lengths, strict=True)]).to(self._like.device)
        shape = tables.numel(), spec.num_kv_heads, BLOCK_SIZE, spec.head_dim
        cache = KVCache(*(self._like.new_full(shape, torch.nan) for _ in range(2)))
        for pages in cache:
            pages[written // BLOCK_SIZE, :, written % BLOCK_SIZE] = self.normal(len(written), shape[1], shape[3])
        offsets = accumulate(counts, initial=0)
        spans = [SequenceSpan(*sequence, offset) for sequence, offset in zip(sequences, offsets, strict=False)]
        qkv = self.normal(sum(counts), (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
        return qkv, cache, PagedBatch.of(spans, tables.to(self._like.device))


def _silu_mul(gate_up: Tensor) -> Cases:
    yield (3 * _Draws(gate_up).normal(3, gate_up.shape[1]),)


def _add_rms_norm(residual: Tensor, _update: Tensor | None, weight: Tensor, eps: float) -> Cases:
    # The first row is small enough for eps to matter, and the squares of the last overflow float16.
    draws, scales = _Draws(residual), residual.new_tensor([[1e-3], [1], [1e3]])
    for has_update in (False, True):
        rows, update = draws.normal(2, 3, len(weight)) * scales
        yield rows.clone(), update.clone() if has_update else None, draws.normal(len(weight), dtype=weight.dtype), eps


def _rotary_shape(_qkv: Tensor, _cache: KVCache, _batch: PagedBatch, spec: AttentionSpec, rotary: Any) -> Hashable:
    return spec, rotary and (rotary.query_norm is None, rotary.key_norm is None)


def _rotate_and_cache(
    qkv: Tensor, _cache: KVCache, _batch: PagedBatch, spec: AttentionSpec, rotary: Rotary | None
) -> Cases:
    draws, sequences = _Draws(qkv), [(0, 1), (14, 4), (40, 1)]
    if rotary is not None:  # the model's own table may be shorter than the trial
        rotary = replace(rotary, cos_sin=draws.normal(41, spec.head_dim, dtype=torch.float32))
    yield *draws.step(spec, sequences), spec, rotary


def _paged_attention(qkv: Tensor, _cache: KVCache, _batch: PagedBatch, spec: AttentionSpec) -> Cases:
    draws, batches = _Draws(qkv), [_MIXED, _UNSPLIT]
    if spec.window and spec.window <= _WIDEST_WINDOW:
        batches.append([(spec.window + 20, 1), (spec.window + 3, 5)])
    for sequences in batches:
        yield *draws.step(spec, sequences), spec


def _grouped_product(rows: Tensor, weights: Tensor, _starts: Tensor) -> Cases:
    """With the model's own weights, since a second set might not fit."""
    for pattern in [0, 70, 1, 0, 17], [1, 0, 0]:
        starts = [0, *accumulate(pattern[group % len(pattern)] for group in range(len(weights) - 1))]
        starts.append(starts[-1] + 2)
        yield _Draws(rows).normal(starts[-1], weights.shape[2]), weights, rows.new_tensor(starts, dtype=torch.int32)


def _coded_shape(rows: Tensor, weight: Coded, starts: Tensor | None) -> Hashable:
    return weight.scheme, rows.shape[1], starts is None


def _coded_product(rows: Tensor, weight: Coded, starts: Tensor | None) -> Cases:
    """With a corner of the model's own weight, since plain torch would take gigabytes to widen the whole."""
    draws, corner = _Draws(rows), (slice(3),) * (starts is not None) + (slice(_CODED_OUTPUTS),)
    weight = weight.map(lambda each: each[corner].contiguous())
    for count in ROWS_OF_EACH_TILING:
        if starts is None:
            yield draws.normal(count, rows.shape[1]), weight, None
        else:  # the first expert has no rows
            total = count * len(weight.words)
            bounds = [0, 0, 1][: len(weight.words)]
            yield draws.normal(total, rows.shape[1]), weight, starts.new_tensor([*bounds, total])


def _steer(rows: Tensor, weights: Tensor, _indices: Tensor, vectors: Tensor, _spared: Tensor) -> Cases:
    draws, rounds = _Draws(rows), len(weights)
    modes = weights.new_tensor([[1, 0, 0], [1, 2, 0], [0, -1, 0], [1, 0, 0.5]])  # nothing, add, replace and ablate
    chosen = draws.integers(0, len(modes), rounds, 12)
    chosen[:, : len(modes)] = torch.arange(len(modes), device=rows.device)
    table = draws.normal(5, vectors.shape[1], dtype=torch.float32) * vectors.shape[1] ** -0.5
    given, spared = draws.normal(12, rows.shape[1]) * rows.shape[1] ** -0.5, draws.integers(0, 2, *table.shape).float()
    yield given, modes[chosen], draws.integers(0, 5, rounds, 12), table, spared


def _mask_logits(logits: Tensor, bitmask: Tensor) -> Cases:
    draws = _Draws(logits)
    for count in (1, 3, 16):  # Triton compiles anew for a count that is 1, or a multiple of 16
        yield draws.normal(count, logits.shape[1]), draws.integers(-(2**31), 2**31, count, bitmask.shape[1]).int()


def _width(rows: Tensor, *_: object) -> Hashable:
    return rows.shape[1], rows.dtype


TRIALS = {
    "silu_mul": Trial(_width, _silu_mul),
    "add_rms_norm": Trial(_width, _add_rms_norm),
    "rotate_and_cache": Trial(_rotary_shape, _rotate_and_cache),
    "paged_attention": Trial(lambda _qkv, _cache, _batch, spec: spec, _paged_attention),
    "grouped_product": Trial(lambda _rows, weights, _starts: (weights.shape, weights.stride()), _grouped_product),
    "coded_product": Trial(_coded_shape, _coded_product),
    "steer": Trial(_width, _steer),
    "mask_logits": Trial(_width, _mask_logits),
}
