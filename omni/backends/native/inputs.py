"""A plan's spans as the integer arrays that the kernels read."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from omni.kernels.interface import BLOCK_SIZE, PagedBatch
from scheduling.plan import Plan
from scheduling.request import Request

_ALIGNMENT = 4  # int32s in the 16 bytes that Triton's fastest loads need


class Layout(NamedTuple):
    """How a step's arrays lie in one int32 buffer, so that they reach the device in one copy."""

    num_rows: int
    num_sequences: int
    table_width: int

    @property
    def sizes(self) -> tuple[int, ...]:
        rows, sequences = self.num_rows, self.num_sequences
        return rows, rows, rows, sequences + 1, sequences, sequences * self.table_width

    def split(self, buffer: Tensor | np.ndarray) -> list:
        """Token ids, then the fields of `PagedBatch`."""
        parts, start = [], 0
        for size in self.sizes:
            parts.append(buffer[start : start + size])
            start += -(-size // _ALIGNMENT) * _ALIGNMENT
        return [*parts[:-1], parts[-1].reshape(self.num_sequences, self.table_width)]

    def empty(self) -> np.ndarray:
        return np.zeros(sum(self.sizes) + _ALIGNMENT * len(self.sizes), np.int32)


class Inputs(NamedTuple):
    buffer: np.ndarray
    layout: Layout
    max_query_len: int
    # Rows whose token is still on the device, and its place among the previous step's samples.
    pending_rows: list[int]
    pending_sources: list[int]

    def on_device(self, buffer: Tensor) -> tuple[Tensor, PagedBatch]:
        token_ids, positions, slots, query_starts, context_lens, tables = self.layout.split(buffer)
        return token_ids, PagedBatch(positions, slots, query_starts, context_lens, tables, self.max_query_len)


def pack_inputs(plan: Plan, last_sampled: Mapping[Request, int], num_padding: int, padding_block: int) -> Inputs:
    tokens: list[int] = []
    counts, ends, blocks = [], [], []
    pending_rows, pending_sources = [], []
    for span, work in plan.computed:
        request, end = work.request, span.first_position + span.num_rows
        tokens += request.token_ids[span.first_position : end]
        if end > len(request.token_ids):
            pending_rows.append(len(tokens))
            pending_sources.append(last_sampled[request])
            tokens.append(0)
        counts.append(span.num_rows)
        ends.append(end)
        blocks.append(request.block_ids)
    widths = np.fromiter(map(len, blocks), np.int32, len(blocks))
    counts += [1] * num_padding
    ends += [1] * num_padding

    layout = Layout(len(tokens) + num_padding, len(counts), int(widths.max(initial=1)))
    buffer = layout.empty()
    token_ids, positions, slots, query_starts, context_lens, tables = layout.split(buffer)
    token_ids[: len(tokens)] = np.maximum(tokens, 0)  # any real id will do where a stored row replaces it
    query_starts[1:] = np.cumsum(counts)
    context_lens[:] = ends
    tables[: len(blocks)][np.arange(layout.table_width) < widths[:, None]] = np.frombuffer(b"".join(blocks), np.int32)
    tables[len(blocks) :] = padding_block
    sequences = np.repeat(np.arange(len(counts)), counts)
    positions[:] = np.arange(layout.num_rows) + (context_lens - query_starts[1:])[sequences]
    slots[:] = tables[sequences, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    return Inputs(buffer, layout, max(counts), pending_rows, pending_sources)
