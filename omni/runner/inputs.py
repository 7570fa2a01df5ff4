"""A step's rows as the integer arrays that the kernels read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from omni.kernels.interface import BLOCK_SIZE, PagedBatch, SequenceSpan
from omni.runner.torch_device import TorchDevice

_ALIGNMENT = 4  # int32s in the 16 bytes that Triton's fastest loads need


class Padding(NamedTuple):
    """Rows that fill a step up to a graph's size. They write to a block and a recurrent state that no request owns."""

    num_rows: int = 0
    block: int = 0
    state: int = 0


_NO_PADDING = Padding()


def paged_inputs(
    device: TorchDevice,
    token_ids: np.ndarray,
    positions: np.ndarray,
    counts: np.ndarray,
    tables: np.ndarray,
    padding: Padding = _NO_PADDING,
    recurrent_indices: np.ndarray | None = None,
    spans: Sequence[SequenceSpan] = (),
) -> tuple[Tensor, PagedBatch]:
    """The first two arrays have an element for each row, and the others for each sequence. They go in one copy."""
    blocks, offsets = np.divmod(positions, BLOCK_SIZE)
    slots, ends = tables[np.arange(len(tables)).repeat(counts), blocks] * BLOCK_SIZE + offsets, counts.cumsum()
    more = padding.num_rows
    arrays = (  # each with its padding
        (np.maximum(token_ids, 0), [0] * more),  # any real id will do where an input row replaces it
        (positions, [0] * more),
        (slots, [padding.block * BLOCK_SIZE] * more),
        (ends - counts, list(range(len(slots), len(slots) + more + 1))),
        (positions[ends - 1] + 1, [1] * more),
        (tables.ravel(), [padding.block] * more * tables.shape[1]),
    )
    pieces: list[Any] = []
    sizes: list[int] = []  # of each array, and of the gap after it
    for values, filler in arrays:
        size = len(values) + len(filler)
        pieces += values, filler + [0] * (-size % _ALIGNMENT)
        sizes += size, -size % _ALIGNMENT
    buffer = np.concatenate([piece for piece in pieces if len(piece)], dtype=np.int32, casting="same_kind")
    parts = device.upload(buffer).split_with_sizes(sizes)
    ids, places, cache_slots, query_starts, context_lens, flat_tables = parts[::2]
    states = None
    if recurrent_indices is not None:
        states = device.indices([*recurrent_indices.tolist(), *[padding.state] * more])
    paging = places, cache_slots, query_starts, context_lens, flat_tables.view(-1, tables.shape[1])
    return ids, PagedBatch(*paging, max(counts.tolist(), default=1), ids, spans, states)
