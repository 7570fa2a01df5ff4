"""Decode steps padded to a few sizes and replayed from fixed buffers. On a GPU, each size is a CUDA graph."""

from bisect import bisect_left
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from omni.backends.native.steering import Edit
from omni.backends.native.taps import Slab
from omni.backends.native.visitor import StepVisitor
from omni.kernels.interface import BLOCK_SIZE, PagedBatch
from omni.models.interface import Decoder

Recorder = Callable[[Callable[[], object]], Callable[[], object]]

_MAX_ROWS = 512  # past this, a step is long enough to hide its launches


class StaticDecode:
    """Steered steps have graphs of their own, captured when first needed, so that other steps pay nothing."""

    def __init__(
        self,
        model: Decoder,
        slab: Slab,
        max_rows: int,
        max_model_len: int,
        padding_block: int,
        like: Tensor,
        record: Recorder,
    ) -> None:
        """`like` has the model's dtype and device."""
        largest = min(max_rows, _MAX_ROWS)
        self._sizes = [size for size in (1, 2, 4, 8, *range(16, _MAX_ROWS, 16)) if size < largest] + [largest]
        self._model = model
        self._slab = slab

        def ints(value: int, *shape: int) -> Tensor:
            return torch.full(shape, value, dtype=torch.int32, device=like.device)

        # All padding at first, so that capturing writes to no request's block.
        self._inputs = like.new_zeros(largest, model.hidden_size)
        self._positions = ints(0, largest)
        self._slots = ints(padding_block * BLOCK_SIZE, largest)
        self._query_starts = torch.arange(largest + 1, dtype=torch.int32, device=like.device)
        self._context_lens = ints(1, largest)
        self._tables = ints(padding_block, largest, -(-max_model_len // BLOCK_SIZE))
        self._edits: dict[int, Edit] = {}  # for every layer that was ever steered
        self._record = record
        # Largest first: the smaller graphs then fit in its memory.
        self._plain = {size: self._capture(size, {}) for size in reversed(self._sizes)}
        self._steered: dict[int, Callable[[], object]] = {}

    def padded_size(self, num_rows: int) -> int | None:
        index = bisect_left(self._sizes, num_rows)
        return self._sizes[index] if index < len(self._sizes) else None

    @staticmethod
    def can_apply(edits: Mapping[int, Edit]) -> bool:
        return all(len(edit.directions) <= 1 for edit in edits.values())

    def forward(self, inputs: Tensor, batch: PagedBatch, edits: Mapping[int, Edit]) -> Tensor:
        """For a batch of one-row sequences, already padded. Leaves every layer in the slab."""
        size, width = batch.block_tables.shape
        self._positions[:size].copy_(batch.positions)
        self._slots[:size].copy_(batch.slots)
        self._context_lens[:size].copy_(batch.context_lens)
        self._tables[:size, :width].copy_(batch.block_tables)
        replay = self._steered_replay(size, edits) if edits else self._plain[size]
        self._inputs[:size].copy_(inputs)  # last, since a capture overwrites them
        replay()
        return self._slab.final_rows(size)

    def _steered_replay(self, size: int, edits: Mapping[int, Edit]) -> Callable[[], object]:
        rows, width = self._inputs.shape
        for layer in edits.keys() - self._edits.keys():
            shapes = (1, rows, width), (1, rows, 1), (rows, 1), (rows, width)
            self._edits[layer] = Edit(*(self._inputs.new_zeros(shape, dtype=torch.float32) for shape in shapes))
            self._steered.clear()
        static = {layer: Edit(*(part[..., :size, :] for part in edit)) for layer, edit in self._edits.items()}
        for layer, target in static.items():
            target.strengths.zero_()
            target.keep.fill_(1)
            target.offset.zero_()
            for part, values in zip(target, edits.get(layer, ()), strict=False):
                part[: len(values)].copy_(values)
        if size not in self._steered:
            self._steered[size] = self._capture(size, static)
        return self._steered[size]

    def _capture(self, size: int, edits: Mapping[int, Edit]) -> Callable[[], object]:
        inputs = self._inputs[:size]
        batch = PagedBatch(
            self._positions[:size],
            self._slots[:size],
            self._query_starts[: size + 1],
            self._context_lens[:size],
            self._tables[:size],
            max_query_len=1,
        )
        # A replay runs no Python, so it can't choose layers: it copies them all, a few rows each.
        visitor = StepVisitor(self._slab, self._slab.layers, edits)
        return self._record(lambda: visitor.run(self._model, inputs, batch))
