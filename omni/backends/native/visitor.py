"""What happens to the residual stream between blocks: steering, then capture, then perhaps an early exit."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import Tensor

from omni.backends.native.steering import Edit
from omni.backends.native.taps import Slab
from omni.kernels.interface import PagedBatch
from omni.models.interface import Decoder
from scheduling.capture import Layer


class _DeepEnough(Exception):
    pass


@dataclass(frozen=True, slots=True)
class StepVisitor:
    slab: Slab
    tapped_layers: Collection[Layer]
    edited_layers: Mapping[int, Edit]
    last_layer: int | None = None

    def __call__(self, layer: int, rows: Tensor) -> None:
        if layer in self.edited_layers:
            self.edited_layers[layer].apply(rows)
        if layer in self.tapped_layers:
            self.slab.write(layer, rows)
        if layer == self.last_layer:
            raise _DeepEnough

    def run(self, model: Decoder, inputs: Tensor, batch: PagedBatch) -> Tensor:
        """The final rows, or no rows after an early exit."""
        with contextlib.suppress(_DeepEnough):
            return model.forward(inputs, batch, self)
        return inputs[:0]
