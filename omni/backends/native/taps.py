"""Capture on the device: the model writes layers into a slab, and only the rows that were asked for leave it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from omni.backends.native.transfers import Transfers
from omni.models.interface import Decoder
from scheduling.capture import Layer
from scheduling.tap import Tap

_LENS_ROWS = 256  # that go through the LM head at once

Unpack = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


class Slab:
    """Its memory never moves, so one captured graph serves every choice of layers."""

    def __init__(self, model: Decoder, max_rows: int, dtype: torch.dtype, transfers: Transfers) -> None:
        self.layers = range(model.num_layers + 2)
        self._model = model
        self._rows = torch.empty(len(self.layers), max_rows, model.hidden_size, dtype=dtype, device=transfers.device)
        self._transfers = transfers
        self._projections: dict[int, tuple[np.ndarray, Tensor]] = {}

    def write(self, layer: int, rows: Tensor) -> None:
        self._rows[layer, : len(rows)].copy_(rows)

    def final_rows(self, count: int) -> Tensor:
        return self._rows[-1, :count]

    def read(self, taps: Sequence[Tap]) -> tuple[list[Tensor], Unpack]:
        """Tensors to download, and a function that cuts them into one array a tap."""
        # Taps that differ only in their rows are read together: a decode step is one gather, not one a request.
        groups: dict[tuple[object, ...], tuple[Tap, list[int]]] = {}
        places = []
        for tap in taps:
            key = tap.layers, tap.lens, id(tap.project), id(tap) if tap.pool else 0
            rows = groups.setdefault(key, (tap, []))[1]
            start, shift = len(rows), tap.shift
            rows += [position + shift for position in tap.positions]
            places.append((key, start, start + 1 if tap.pool else len(rows)))
        in_use = {id(tap.project) for tap, _ in groups.values()}
        self._projections = {key: value for key, value in self._projections.items() if key in in_use}
        tensors = [self._reduce(self._gather(tap.layers, rows), tap) for tap, rows in groups.values()]

        def unpack(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            by_key = dict(zip(groups, arrays, strict=True))
            return [by_key[key][:, start:stop] for key, start, stop in places]

        return tensors, unpack

    def _gather(self, layers: tuple[Layer, ...], rows: list[int]) -> Tensor:
        _, max_rows, width = self._rows.shape
        index = np.add.outer(np.array(layers, np.int64) * max_rows, rows).ravel()
        return self._rows.view(-1, width).index_select(0, self._transfers.upload(index)).view(len(layers), -1, width)

    def _reduce(self, rows: Tensor, tap: Tap) -> Tensor:
        if tap.lens is not None:
            return torch.stack(
                [self._lens(each, layer, tap.lens) for each, layer in zip(rows, tap.layers, strict=True)]
            )
        if tap.pool:
            rows = rows.sum(dim=1, keepdim=True, dtype=torch.float32)
        if tap.project is not None:
            if id(tap.project) not in self._projections:  # the entry keeps the array alive, and so its id unique
                self._projections[id(tap.project)] = tap.project, self._transfers.upload(tap.project)
            rows = rows.float() @ self._projections[id(tap.project)][1]
        return rows

    def _lens(self, rows: Tensor, layer: Layer, count: int) -> Tensor:
        """The logit lens: what the model would predict if this layer were its last."""
        final = rows if layer == self.layers[-1] else self._model.final_norm(rows)
        tops = [self._model.logits(piece).softmax(dim=1).topk(count, dim=1) for piece in final.split(_LENS_ROWS)]
        columns = torch.cat([torch.cat([top.indices.float(), top.values], dim=1) for top in tops])
        return torch.cat([columns, rows.float().norm(dim=1, keepdim=True)], dim=1)
