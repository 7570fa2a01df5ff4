"""The operations that only the server writes, since they need a model or a device's own kernels."""

import math

import numpy as np

from omni.program.device import Array, Device
from omni.program.operations import Constant, Operation, Shape
from omni.program.sites import Site


class Rows(Operation):
    """Those of some sites of one width, one site's after another's. Whoever runs the formula supplies them."""

    sites: tuple[Site, ...]

    cost_of_a_value = 0
    keeps_dtype = True

    def shape(self, *shapes: Shape) -> Shape:
        return (self.sites[0].width,)


class Product(Operation):
    """A `MatMul` by a large constant, which all the rows read together."""

    matrix: Constant

    def shape(self, *shapes: Shape) -> Shape:
        return *shapes[0][:-1], self.matrix.values.shape[1]

    def cost(self, result: Shape, *shapes: Shape) -> int:
        return math.prod(result) * shapes[0][-1]

    def digest(self) -> bytes:
        return b"%d " % self.inputs[0] + self.matrix.digest()

    def run(self, device: Device, rows: Array) -> Array:
        return device.multiply(rows.reshape(-1, rows.shape[-1]), self.matrix).reshape(*rows.shape[:-1], -1)


class Probability(Operation):
    """A sigmoid in float64, where it reaches 1 much later, and in a form that can't overflow."""

    def run(self, device: Device, logits: Array) -> Array:
        return (1 + device.xp.tanh(device.cast(logits, device.xp.float64) / 2)) / 2


class FinalNorm(Operation):
    final_size: int

    uses_head = True

    def shape(self, *shapes: Shape) -> Shape:
        return (self.final_size,)

    def run(self, device: Device, rows: Array) -> Array:
        return device.final_norm(rows)


class Unembed(Operation):
    """The LM head."""

    vocab_size: int

    uses_head = True

    def shape(self, *shapes: Shape) -> Shape:
        return (self.vocab_size,)

    def cost(self, result: Shape, *shapes: Shape) -> int:
        return shapes[0][0] * self.vocab_size

    def run(self, device: Device, final: Array) -> Array:
        return device.logits(final)


class VectorEdit(Operation):
    """A row `h` becomes `keep * h + (add - ablate * h @ v) * v`.

    Any number of requests' run as one, and a GPU's graph takes them from a table.
    """

    vectors: np.ndarray  # one for all the rows, or one for each, or those that `choices` picks from
    weights: np.ndarray  # keep, add and ablate: for all the rows, or for each
    spared: np.ndarray | None = None  # beside `vectors`: 1 in the columns that are kept whatever `keep` is
    choices: np.ndarray | None = None  # each row's vector

    cost_of_a_value = 300  # it is bound by memory

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def run(self, device: Device, rows: Array) -> Array:
        def chosen(table: np.ndarray) -> Array:
            return device.upload(table) if self.choices is None else device.take(device.upload(table), self.choices)

        vectors, weights = chosen(self.vectors), device.upload(self.weights)
        keep, add, ablate = weights[:, :1], weights[:, 1:2], weights[:, 2:]
        if self.spared is not None:
            keep = device.xp.maximum(keep, chosen(self.spared))
        along = (rows * ablate * vectors).sum(axis=1, keepdims=True)
        return rows * keep + (add - along) * vectors
