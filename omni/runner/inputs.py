"""A step's rows as the integer arrays that the kernels read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from omni.kernels.interface import BLOCK_SIZE, PagedBatch, SequenceSpan
from omni.runner.torch_device import TorchDevice

_ZERO = np.zeros(1, np.int64)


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
    """The first two arrays have an element for each row, and the others for each sequence."""
    blocks, offsets = np.divmod(positions, BLOCK_SIZE)
    slots, ends = tables[np.arange(len(tables)).repeat(counts), blocks] * BLOCK_SIZE + offsets, counts.cumsum()
    starts, lengths = np.concatenate([_ZERO, ends]), positions[ends - 1] + 1
    arrays = [np.maximum(token_ids, 0), positions, slots, starts, lengths, tables]  # any id does under an input row
    if more := padding.num_rows:
        fillers = 0, 0, padding.block * BLOCK_SIZE, len(slots) + 1 + np.arange(more), 1, padding.block
        arrays = [
            np.concatenate([each, np.full((more, *each.shape[1:]), filler)])
            for each, filler in zip(arrays, fillers, strict=True)
        ]
    ids, places, cache_slots, query_starts, context_lens, block_tables = device.upload_ints(arrays)
    longest, states = max(counts.tolist(), default=1), None
    if recurrent_indices is not None:
        states = device.indices([*recurrent_indices.tolist(), *[padding.state] * more])
    return ids, PagedBatch(places, cache_slots, query_starts, context_lens, block_tables, longest, ids, spans, states)
