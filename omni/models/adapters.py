"""LoRA adapters on the device, and which rows of a batch use each."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from omni.kernels.interface import LowRank, Product

NO_ADAPTER = -1
_FLAT = (0,)
# The axes that may count a norm's rows: [rows, width], [batch, rows, ...], or [batch, heads, rows, width].
_ROW_AXES = _FLAT, (0, 1), (0, 2)


class InputTable(NamedTuple):
    """The weight whose rows, times `scale`, are a model's input rows."""

    name: str
    scale: float = 1.0


class Norm:
    """A module that computes each row alone, from tensors small enough to trade for an adapter's in each step."""

    def __init__(self, names: Sequence[str], module: nn.Module | None = None) -> None:
        """One of transformers' modules takes adapters only once a trial has shown where its rows lie."""
        self.names, self.module = names, module
        self.takes_adapters = module is None
        self._row_axes = list(_ROW_AXES)

    def note_output(self, output: object, num_rows: int) -> None:
        def fits(axes: tuple[int, ...]) -> bool:
            if not isinstance(output, Tensor) or output.ndim <= axes[-1] + 1:
                return False
            if axes == _FLAT:  # a row's heads may follow one another
                return output.ndim == 2 and len(output) % num_rows == 0
            return math.prod(output.shape[axis] for axis in axes) == num_rows

        self._row_axes = list(filter(fits, self._row_axes))
        self.takes_adapters = bool(self._row_axes)

    def spread(self, flags: Tensor, output: Tensor) -> Tensor:
        """From a flag for each row to a mask that broadcasts over `output`."""
        shape = [size if axis in self._row_axes[0] else 1 for axis, size in enumerate(output.shape)]
        return flags.repeat_interleave(math.prod(shape) // len(flags)).view(shape)


class ProductChange(NamedTuple):
    low_rank: LowRank | None
    replacement: Callable[[], Product] | None  # if the adapter has its own weights or biases for it


class TableChange(NamedTuple):
    scale: float
    replacement: Tensor | None
    factors: tuple[Tensor, Tensor] | None  # [tokens, rank] and [rank, width]

    def __call__(self, token_ids: Tensor, rows: Tensor) -> Tensor:
        if self.replacement is not None:
            rows = self.replacement[token_ids] * self.scale
        if self.factors is not None:
            rows = rows + (self.factors[0][token_ids] @ self.factors[1] * self.scale).to(rows.dtype)
        return rows


@dataclass(frozen=True, eq=False)
class DeviceAdapter:
    products: Mapping[Any, ProductChange]
    norms: Mapping[Norm, Sequence[Callable[[], object]]]  # each call trades a tensor for the adapter's, or back
    table: TableChange | None
    changes_logits: bool  # whether the same states may give other logits with it
    digest: bytes
    num_weights: int  # that each of its rows is multiplied by


@dataclass(frozen=True)
class AdaptedRows:
    adapters: Sequence[DeviceAdapter]
    indices: np.ndarray | None  # for each row, into `adapters`. None if every row has the first, however many they are
    upload: Callable[[np.ndarray], Tensor]

    @classmethod
    def of(
        cls, by_span: Mapping[int, DeviceAdapter | None], num_rows: np.ndarray, upload: Callable[[np.ndarray], Tensor]
    ) -> Self | None:
        """For spans of these lengths, if any has an adapter."""
        if not (used := {index: adapter for index, adapter in by_span.items() if adapter}):
            return None
        adapters, indices = list(dict.fromkeys(used.values())), np.full(len(num_rows), NO_ADAPTER)
        indices[list(used)] = list(map(adapters.index, used.values()))
        return cls(adapters, indices.repeat(num_rows), upload)

    @property
    def norms(self) -> set[Norm]:
        return {norm for adapter in self.adapters for norm in adapter.norms}

    def take(self, rows: slice | Sequence[int] | np.ndarray) -> Self:
        return self if self.indices is None else type(self)(self.adapters, self.indices[rows], self.upload)

    def like(self, row: int) -> Self | None:
        """For any number of rows that all have this one's adapter."""
        index = 0 if self.indices is None else self.indices[row]
        return None if index == NO_ADAPTER else type(self)([self.adapters[index]], None, self.upload)

    def changes(self, product: object, rows: Tensor) -> Iterator[tuple[ProductChange, Tensor]]:
        """Each comes with the indices of its own rows."""
        for adapter, own in self._groups(len(rows)):
            if change := adapter.products.get(product):
                yield change, own

    def embedded(self, token_ids: Tensor, rows: Tensor) -> Tensor:
        """It overwrites `rows`, which are the model's own embeddings."""
        for adapter, own in self._groups(len(rows)):
            if adapter.table is not None:
                rows.index_copy_(0, own, adapter.table(token_ids[own], rows[own]))
        return rows

    def normed(self, norm: Norm, output: Tensor, run_again: Callable[[], Tensor]) -> Tensor:
        num_rows = 1 if self.indices is None else len(self.indices)
        for adapter, own in self._groups(num_rows):
            if exchanges := adapter.norms.get(norm):
                flags = torch.zeros(num_rows, dtype=torch.bool, device=own.device).index_fill_(0, own, True)
                output = torch.where(norm.spread(flags, output), _run_exchanged(run_again, exchanges), output)
        return output

    def _groups(self, num_rows: int) -> list[tuple[DeviceAdapter, Tensor]]:
        return [(self.adapters[0], self.upload(np.arange(num_rows)))] if self.indices is None else self._listed_groups

    @cached_property
    def _listed_groups(self) -> list[tuple[DeviceAdapter, Tensor]]:
        assert self.indices is not None
        used = set(self.indices.tolist()) - {NO_ADAPTER}
        return [(self.adapters[index], self.upload(np.flatnonzero(self.indices == index))) for index in used]


@dataclass(frozen=True)
class AdapterTrial:
    """Stands in for `AdaptedRows`, and notes for each product whether it always gets one row for each position."""

    fits: dict[Any, bool]
    num_rows: int | None  # None if any number will do

    norms = None  # all of them

    def take(self, rows: slice | Sequence[int] | np.ndarray) -> Self:
        return type(self)(self.fits, len(np.arange(self.num_rows or 0)[rows]))

    def like(self, row: int) -> Self:
        return type(self)(self.fits, None)

    def changes(self, product: object, rows: Tensor) -> Iterator[tuple[ProductChange, Tensor]]:
        self.fits[product] = self.fits.get(product, True) and self.num_rows in (None, len(rows))
        return iter(())

    def normed(self, norm: Norm, output: Tensor, run_again: Callable[[], Tensor]) -> Tensor:
        if self.num_rows is not None:
            norm.note_output(output, self.num_rows)
        return output


def _run_exchanged(run: Callable[[], Tensor], exchanges: Sequence[Callable[[], object]]) -> Tensor:
    for exchange in exchanges:
        exchange()
    try:
        return run()
    finally:
        for exchange in exchanges:
            exchange()
