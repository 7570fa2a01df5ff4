"""A step's edits and adapters in fixed tables, so that one graph serves any of them on any rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omni.kernels.interface import Addend, LowRank
from omni.models.adapters import AdaptedRows, DeviceAdapter, ProductChange
from omni.models.live_weights import LiveProduct, LiveWeights
from omni.program.executor import Editor, StepEdits, VectorChange
from omni.program.sites import Site, steered
from omni.runner.torch_device import TorchDevice

_MAX_ROUNDS = 2  # of one request at one site: enough to ablate a direction and then add it
_MIN_VECTORS = 256  # that the table holds for one step, over all its sites
_RANKS = 256  # that the adapters of one step may add up to. One's ranks in the modules of a fused product all count


class SteeringTable:
    def __init__(self, steer: Callable[..., None], device: TorchDevice, sites: Sequence[Site], max_rows: int) -> None:
        """`steer` is as `AcceleratorKernels.steer`."""
        self._steer, self._device = steer, device
        self._site_indices = {steered(site).name: index for index, site in enumerate(sites)}
        shape = len(sites), _MAX_ROUNDS, max_rows
        self._weights = torch.zeros(*shape, 3, dtype=torch.float32, device=device.location)
        self._choices = torch.zeros(shape, dtype=torch.int64, device=device.location)
        num_vectors, width = 1 + max(_MIN_VECTORS, _MAX_ROUNDS * max_rows), max(site.width for site in sites)
        self._vectors, self._spared = self._weights.new_zeros(2, num_vectors, width)
        self._clear()

    def editor(self, stage: str) -> Editor:
        """What applies whatever is loaded when it runs."""
        weights, choices = self._weights[self._site_indices[stage]], self._choices[self._site_indices[stage]]
        return lambda rows, _: self._steer(
            rows, weights[:, : len(rows)], choices[:, : len(rows)], self._vectors, self._spared
        )

    def load(self, edits: StepEdits) -> bool:
        """False if they are more than vector edits, or more than the table holds."""
        entries = []
        for stage in edits.stages:
            for round_index, change in enumerate(edits.changes[stage]):
                if round_index == _MAX_ROUNDS or not isinstance(change, VectorChange):
                    return False
                entries.append(((self._site_indices[stage], round_index), *change))
        if sum(len(edit.vectors) for _, _, edit in entries) >= len(self._vectors):
            return False
        self._clear()
        upload, start = self._device.upload, 1
        for place, rows, edit in entries:
            assert edit.choices is not None
            self._device.put(self._weights[place], rows, upload(edit.weights))
            self._device.put(self._choices[place], rows, upload(edit.choices + start))
            own = slice(start, start + len(edit.vectors)), slice(edit.vectors.shape[1])
            self._vectors[own] = upload(edit.vectors)
            self._spared[own] = 0 if edit.spared is None else upload(edit.spared)
            start += len(edit.vectors)
        return True

    def _clear(self) -> None:
        """Every row keeps itself, and chooses the first vector, which stays 0."""
        self._weights.zero_()[..., 0].fill_(1)
        self._choices.zero_()


@dataclass(frozen=True)
class _TableRows:
    """Stands in for `AdaptedRows` in a graph. Every row goes through all the table's ranks, and keeps its own."""

    factors: dict[LiveProduct, tuple[Tensor, Tensor]]
    is_own: Tensor  # [rows, ranks]
    every_row: Tensor

    norms = ()

    def take(self, rows: Sequence[int]) -> Self:
        """A graph's groups of rows have no gaps."""
        return replace(self, is_own=self.is_own[rows[0] : rows[-1] + 1], every_row=self.every_row[: len(rows)])

    def changes(self, product: LiveProduct, rows: Tensor) -> Iterator[tuple[ProductChange, Tensor]]:
        if product in self.factors:
            low_rank = cast(LowRank, partial(self._addend, *self.factors[product]))  # a graph has no backward pass
            yield ProductChange(low_rank, None), self.every_row

    def normed(self, norm: object, output: Tensor, run_again: object) -> Tensor:
        return output

    def _addend(self, down: Tensor, up: Tensor, rows: Tensor, own: Tensor) -> Addend:
        return Addend(own, F.linear(torch.where(self.is_own, F.linear(rows, down), 0), up))


class AdapterTable:
    """The low-rank factors of some adapters, side by side, for each product in the model's blocks."""

    def __init__(self, live: LiveWeights, device: TorchDevice, max_rows: int) -> None:
        zeros = partial(torch.zeros, dtype=live.kernels.dtype, device=device.location)
        self.factors = {
            product: (zeros(_RANKS, inputs), zeros(outputs, _RANKS)) for product, inputs, outputs in _products_of(live)
        }
        self._device = device
        self._is_own = zeros(max_rows, _RANKS, dtype=torch.bool)
        self._every_row = torch.arange(max_rows, device=device.location)
        self._ranks: dict[bytes, slice] = {}  # of each adapter that it holds, by digest

    @staticmethod
    def size_for(live: LiveWeights) -> int:
        return sum(inputs + outputs for _, inputs, outputs in _products_of(live)) * _RANKS * live.kernels.dtype.itemsize

    def rows(self, count: int) -> AdaptedRows:
        """What applies whatever is loaded when it runs."""
        return cast(AdaptedRows, _TableRows(self.factors, self._is_own[:count], self._every_row[:count]))

    def load(self, adapted: AdaptedRows | None) -> bool:
        """False if an adapter has more than low-rank factors in the blocks, or if they don't fit."""
        is_own = np.zeros(self._is_own.shape, bool)
        if adapted is not None:
            assert adapted.indices is not None
            if any(each.digest not in self._ranks for each in adapted.adapters) and not self._hold(adapted.adapters):
                return False
            for index, adapter in enumerate(adapted.adapters):
                is_own[np.flatnonzero(adapted.indices == index), self._ranks[adapter.digest]] = True
        self._is_own.copy_(self._device.upload(is_own))
        return True

    def _hold(self, adapters: Sequence[DeviceAdapter]) -> bool:
        """In place of those that it held."""
        all_changes = [{p: change for p, change in each.products.items() if p in self.factors} for each in adapters]
        has_weights = any(change.replacement for changes in all_changes for change in changes.values())
        if has_weights or any(each.norms for each in adapters):
            return False
        low_ranks = [{p: each.low_rank.dense() for p, each in own.items() if each.low_rank} for own in all_changes]
        sizes = [max((len(each.down) for each in own.values()), default=0) for own in low_ranks]
        if sum(sizes) > _RANKS:
            return False
        for down, up in self.factors.values():
            down.zero_()  # an earlier adapter's could overflow, and infinity times 0 is NaN
            up.zero_()
        self._ranks, start = {}, 0
        for adapter, own, size in zip(adapters, low_ranks, sizes, strict=True):
            for product, low_rank in own.items():
                (down, up), ranks = self.factors[product], slice(start, start + len(low_rank.down))
                # Other rows multiply `up` by 0, so an infinity would reach them.
                down[ranks], up[:, ranks] = low_rank.down, low_rank.up.nan_to_num()
            self._ranks[adapter.digest] = slice(start, start + size)
            start += size
        return True


def _products_of(live: LiveWeights) -> Iterator[tuple[LiveProduct, int, int]]:
    """Each with its numbers of inputs and outputs. The LM head runs outside the graph."""
    for product in live.products:
        if product.takes_adapters and live.head_name not in product.module_names:
            yield product, product.shapes[0][1], sum(shape[0] for shape in product.shapes)
