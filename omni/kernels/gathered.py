"""Paged attention in plain torch, for what fused kernels lack: chunks, biases, and on a GPU sinks and unusual heads.

It gathers each sequence's visible keys and values from their pages, so it moves them twice where a fused kernel reads
them once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from omni.kernels.interface import BLOCK_SIZE, AttentionSpec, KVCache, PagedBatch
from omni.kernels.upload import upload

Read = Callable[[Tensor], KVCache]  # the keys and values at some slots, each as `[KV heads, slots, width]`

_TILE_ROWS = 64  # of a long span, whose scores would otherwise grow with the square of its length
_GROUP_KEYS = 1 << 14  # gathered at once, unless one sequence has more


@dataclass(frozen=True)
class Locality:
    """Which earlier positions a row sees: all, the last `window`, or those of its own `chunk`."""

    window: int | None = None
    chunk: int | None = None

    def first_visible(self, position: Any) -> Any:
        """For an int or a tensor. It may be negative."""
        if self.window:
            return position - self.window + 1
        return position - position % self.chunk if self.chunk else position * 0


class GatheredSpec(NamedTuple):
    num_heads: int
    num_kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    locality: Locality
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: a logit that takes a share of the softmax, and has no value
    # Gives `[heads, n]`: what is added to the score of a key that lies 0, 1, ... n - 1 positions back.
    bias: Callable[[int], Tensor] | None = None

    @classmethod
    def of(cls, spec: AttentionSpec) -> Self:
        sizes = spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.head_dim
        return cls(*sizes, spec.scale, Locality(spec.window), spec.softcap, spec.sinks)


class _Tile(NamedTuple):
    num_rows: int
    num_keys: int
    sequence: int
    offset: int
    end_position: int


class _Group(NamedTuple):
    """Tiles of one height, padded to one width."""

    rows: Tensor  # [tiles, height]
    slots: Tensor  # [tiles, width]
    is_hidden: Tensor  # [tiles, 1, height, width]
    positions: tuple[Tensor, Tensor] | None = None  # of its rows and of its keys, which broadcast together


def with_finite_values(keys: Tensor, values: Tensor) -> KVCache:
    """A head whose value has overflowed gets a key of NaN instead.

    A mask hides such a key. But a weight of 0 wouldn't cancel the value, which would then spoil the positions before
    it, and those are cached for other requests.
    """
    is_finite = values.isfinite().all(dim=-1, keepdim=True)
    return KVCache(keys.where(is_finite, torch.nan), values.where(is_finite, 0.0))


class GatheredAttention:
    """For one step. Its layers share the work of finding slots and masks."""

    def __init__(self, batch: PagedBatch) -> None:
        self._batch = batch
        self._groups: dict[Locality, list[_Group]] = {}

    @staticmethod
    def allocate_cache(num_blocks: int, spec: GatheredSpec, device: torch.device, dtype: torch.dtype) -> KVCache:
        shapes = ((spec.num_kv_heads, num_blocks * BLOCK_SIZE, width) for width in (spec.key_dim, spec.value_dim))
        return KVCache(*(torch.empty(shape, dtype=dtype, device=device) for shape in shapes))

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, cache: KVCache, spec: GatheredSpec) -> Tensor:
        """Write the keys and values, and attend: from `[heads, rows, width]` to `[rows, heads, width]`."""
        for pages, new in zip(cache, with_finite_values(keys, values), strict=True):
            largest = torch.finfo(pages.dtype).max
            narrowed = new if new.dtype == pages.dtype else new.clamp(-largest, largest).to(pages.dtype)
            pages.index_copy_(1, self._batch.slots.long(), narrowed)
        return self.attend(queries, partial(self.read_cache, cache), spec)

    def attend(self, queries: Tensor, read: Read, spec: GatheredSpec) -> Tensor:
        """The same for pages of any layout, which already hold this step's keys and values."""
        if spec.locality not in self._groups:
            self._groups[spec.locality] = [self._group(each, spec.locality) for each in self._tiles(spec.locality)]
        output = queries.new_empty(queries.shape[1], spec.num_heads, spec.value_dim)
        for group in self._groups[spec.locality]:
            output[group.rows] = _attend(queries, read, group, spec)
        return output

    @staticmethod
    def read_cache(cache: KVCache, slots: Tensor) -> KVCache:
        return KVCache(*(pages.index_select(1, slots) for pages in cache))

    def both_ways(self, queries: Tensor, rows: slice, read: Read, spec: GatheredSpec) -> Tensor:
        """`[rows, heads, width]`, for rows of one sequence that see one another."""
        sequence, span = next(each for each in enumerate(self._batch.spans) if rows.start < each[1].rows.stop)
        first, end = (span.first_position + row - span.offset for row in (rows.start, rows.stop))
        keys = torch.arange(max(0, spec.locality.first_visible(first)), end, device=queries.device)
        slots = self._batch.block_tables[sequence, keys // BLOCK_SIZE] * BLOCK_SIZE + keys % BLOCK_SIZE
        read = partial(self.read_cache, read(slots))
        outputs = []
        for tile in torch.arange(rows.start, rows.stop, device=queries.device).split(_TILE_ROWS):
            is_hidden = keys < spec.locality.first_visible(self._batch.positions[tile, None])
            outputs.append(_attend(queries, read, _Group(tile[None], (keys - keys[0])[None], is_hidden), spec)[0])
        return torch.cat(outputs)

    def _tiles(self, locality: Locality) -> Iterator[list[_Tile]]:
        tiles = []
        for sequence, span in enumerate(self._batch.spans):
            for start in range(0, span.num_rows, _TILE_ROWS):
                first, height = span.first_position + start, min(_TILE_ROWS, span.num_rows - start)
                num_keys = first + height - max(0, locality.first_visible(first))
                tiles.append(_Tile(height, num_keys, sequence, span.offset + start, first + height))
        group: list[_Tile] = []
        for tile in sorted(tiles):
            if group and (tile.num_rows != group[0].num_rows or (len(group) + 1) * tile.num_keys > _GROUP_KEYS):
                yield group
                group = []
            group.append(tile)
        yield group

    def _group(self, tiles: list[_Tile], locality: Locality) -> _Group:
        tables, height, width = self._batch.block_tables, tiles[0].num_rows, tiles[-1].num_keys
        _, num_keys, sequences, offsets, ends = upload(tiles, tables.device).T[..., None]
        across, down = (torch.arange(size, device=tables.device) for size in (width, height))
        key_positions, query_positions = ends - num_keys + across, (ends - height + down)[..., None]
        written = torch.minimum(key_positions, ends - 1)  # padding repeats a real key, since others may hold NaN
        slots = tables[sequences, written // BLOCK_SIZE] * BLOCK_SIZE + written % BLOCK_SIZE
        key_positions = key_positions[:, None]
        is_hidden = (key_positions > query_positions) | (key_positions < locality.first_visible(query_positions))
        return _Group(offsets + down, slots, is_hidden[:, None], (query_positions, key_positions))


def _attend(queries: Tensor, read: Read, group: _Group, spec: GatheredSpec) -> Tensor:
    """`[tiles, height, heads, value_dim]`."""
    num_tiles, height = group.rows.shape
    keys, values = (each.to(queries.dtype).unflatten(1, group.slots.shape) for each in read(group.slots.flatten()))
    # The heads that share a KV head become more rows of one product: [kv heads, tiles, heads x height, width].
    own = queries[:, group.rows].unflatten(0, (spec.num_kv_heads, -1)).transpose(1, 2).flatten(2, 3)
    scores = (own @ keys.mT).float().mul_(spec.scale).unflatten(2, (-1, height))
    if spec.softcap:
        scores.div_(spec.softcap).tanh_().mul_(spec.softcap)
    if spec.bias is not None and group.positions is not None:
        biases = spec.bias(keys.shape[2])[:, torch.sub(*group.positions).clamp_(min=0)]
        scores += biases.unflatten(0, (spec.num_kv_heads, -1)).transpose(1, 2)
    scores.masked_fill_(group.is_hidden, -torch.inf)
    weights = scores.softmax(dim=-1)
    if spec.sinks is not None:
        sinks = spec.sinks.view(spec.num_kv_heads, 1, -1, 1, 1)
        weights *= torch.sigmoid(scores.logsumexp(dim=-1, keepdim=True) - sinks)
    output = (weights.to(values.dtype).flatten(2, 3) @ values).unflatten(2, (-1, height))
    return output.permute(1, 3, 0, 2, 4).reshape(num_tiles, height, spec.num_heads, spec.value_dim)
