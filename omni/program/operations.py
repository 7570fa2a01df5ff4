"""What a program is made of. Each operation takes earlier values, by their index, and gives one more.

A value is `[rows, width]`, and no operation mixes its rows. To add one, write its class here.
"""

from functools import reduce
from hashlib import blake2b
from operator import or_
from typing import TYPE_CHECKING, ClassVar, Self

import msgspec
import numpy as np

from omni.program.device import Array, Device
from omni.program.sites import Site


class Operation(msgspec.Struct, tag=True, eq=False):
    inputs: tuple[int, ...]

    # Costs are in multiply-adds, or the time that as many take in a weight product.
    cost_of_a_value: ClassVar[int] = 0
    keeps_dtype: ClassVar[bool] = False  # if not, its result is float32 or wider
    uses_head: ClassVar[bool] = False

    def width(self, *widths: int) -> int:
        """Of its result, given those of its inputs."""
        return max(widths)

    def cost(self, *widths: int) -> int:
        """For one row."""
        return self.cost_of_a_value * max(widths, default=0)

    def digest(self) -> bytes:
        return msgspec.msgpack.encode(self, enc_hook=digest_of)

    def run(self, device: Device, *values: Array) -> Array:
        """It must leave its inputs as they are."""
        raise NotImplementedError


def digest_of(array: np.ndarray) -> bytes:
    digest = blake2b(repr((array.shape, array.dtype.name)).encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


class Read(Operation):
    """The rows of some sites of one width, one site's after another's. The executor supplies them."""

    sites: tuple[Site, ...]

    keeps_dtype = True

    def width(self, *widths: int) -> int:
        return self.sites[0].width


class Write(Operation):
    """The model goes on from this value, in place of the site's own rows."""

    site: Site

    def run(self, device: Device, *values: Array) -> Array:
        return values[0]


class Constant(Operation, dict=True):
    """A matrix, or one row that stands for every row."""

    values: np.ndarray
    values_digest: bytes

    def __post_init__(self) -> None:
        self.on_device: Array = None  # a runner may put it there for as long as any program has it

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        values = np.ascontiguousarray(np.atleast_2d(values), np.float32)
        return cls((), values, digest_of(values))

    def width(self, *widths: int) -> int:
        return self.values.shape[1]

    def digest(self) -> bytes:
        return self.values_digest

    def run(self, device: Device, *values: Array) -> Array:
        return device.resident(self.values, self.values_digest) if self.on_device is None else self.on_device


class Columns(Operation):
    indices: np.ndarray

    keeps_dtype = True

    def width(self, *widths: int) -> int:
        return len(self.indices)

    def run(self, device: Device, *values: Array) -> Array:
        return device.take(values[0], self.indices, axis=1)


class MatrixRows(Operation):
    """Some rows of a constant."""

    indices: np.ndarray

    def run(self, device: Device, *values: Array) -> Array:
        return device.take(values[0], self.indices)


class Concatenate(Operation):
    def width(self, *widths: int) -> int:
        return sum(widths)

    def run(self, device: Device, *values: Array) -> Array:
        return device.xp.concatenate(list(map(device.floats, values)), axis=1)


class Add(Operation):
    def run(self, device: Device, *values: Array) -> Array:
        return device.floats(values[0]) + values[1]


class Subtract(Operation):
    def run(self, device: Device, *values: Array) -> Array:
        return device.floats(values[0]) - values[1]


class MatMul(Operation):
    """Rows times a constant."""

    def width(self, *widths: int) -> int:
        return widths[1]

    def cost(self, *widths: int) -> int:
        return widths[0] * widths[1]

    def run(self, device: Device, *values: Array) -> Array:
        return device.floats(values[0]) @ values[1]


class Norm(Operation):
    def width(self, *widths: int) -> int:
        return 1

    def run(self, device: Device, *values: Array) -> Array:
        return device.xp.linalg.vector_norm(device.floats(values[0]), axis=1, keepdims=True)


class Sigmoid(Operation):
    """In float64, where it reaches 1 much later, and in a form that can't overflow."""

    def run(self, device: Device, *values: Array) -> Array:
        return (1 + device.xp.tanh(device.cast(values[0], device.xp.float64) / 2)) / 2


class Softmax(Operation):
    cost_of_a_value = 100

    def run(self, device: Device, *values: Array) -> Array:
        weights = device.floats(values[0]) - device.xp.amax(values[0], axis=1, keepdims=True)
        device.xp.exp(weights, out=weights)
        weights /= weights.sum(axis=1, keepdims=True)
        return weights


class KeepAbove(Operation):
    """The first value where it exceeds the second, and elsewhere 0."""

    cost_of_a_value = 100

    def run(self, device: Device, *values: Array) -> Array:
        return device.xp.where(values[0] > values[1], device.floats(values[0]), 0)


class KeepLargest(Operation):
    """The first value in the `count` columns where the second is largest, and elsewhere 0."""

    count: int

    cost_of_a_value = 100

    def run(self, device: Device, *values: Array) -> Array:
        rows = device.floats(values[0])
        kept = device.xp.zeros_like(rows)
        places = device.upload(np.arange(len(rows))[:, None]), device.top_k(values[1], self.count)[1]
        kept[places] = rows[places]
        return kept


class TopK(Operation):
    """The columns of each row's `count` largest values, and then those values."""

    count: int

    cost_of_a_value = 100

    def width(self, *widths: int) -> int:
        return 2 * self.count

    def run(self, device: Device, *values: Array) -> Array:
        largest, columns = device.top_k(device.floats(values[0]), self.count)
        return device.xp.concatenate([device.floats(columns), largest], axis=1)


class FinalNorm(Operation):
    final_size: int

    keeps_dtype = uses_head = True

    def width(self, *widths: int) -> int:
        return self.final_size

    def run(self, device: Device, *values: Array) -> Array:
        assert device.head is not None
        return device.cast(device.head.final_norm(values[0]), values[0].dtype)


class Unembed(Operation):
    """The LM head."""

    vocab_size: int

    uses_head = True

    def width(self, *widths: int) -> int:
        return self.vocab_size

    def cost(self, *widths: int) -> int:
        return widths[0] * self.vocab_size

    def run(self, device: Device, *values: Array) -> Array:
        assert device.head is not None
        return device.head.logits(values[0])


class VectorEdit(Operation):
    """A row `h` becomes `keep * h + (add - ablate * h @ v) * v`.

    Any number of requests' run as one, and a graph takes them from a table.
    """

    vectors: np.ndarray  # one for all the rows, or one for each, or those that `choices` picks from
    weights: np.ndarray  # keep, add and ablate: for all the rows, or for each
    spared: np.ndarray | None = None  # beside `vectors`: 1 in the columns that are kept whatever `keep` is
    choices: np.ndarray | None = None  # each row's vector

    cost_of_a_value = 300  # it is bound by memory

    def run(self, device: Device, *values: Array) -> Array:
        def chosen(table: np.ndarray) -> Array:
            return device.upload(table) if self.choices is None else device.take(device.upload(table), self.choices)

        rows, vectors, weights = values[0], chosen(self.vectors), device.upload(self.weights)
        keep, add, ablate = weights[:, :1], weights[:, 1:2], weights[:, 2:]
        if self.spared is not None:
            keep = device.xp.maximum(keep, chosen(self.spared))
        along = (rows * ablate * vectors).sum(axis=1, keepdims=True)
        return rows * keep + (add - along) * vectors


if TYPE_CHECKING:
    AnyOperation = Operation
else:  # msgspec decodes a tagged union, and not a base class
    AnyOperation = reduce(or_, Operation.__subclasses__())
