"""What programs are made of, and all that a client may send. Each operation takes earlier values and gives one more.

A value is float32 `[rows, ...]`, with a row for each position. A truth is 1 or 0. Only a `Scan` mixes rows. To add an
operation, write its class here.
"""

import math
import operator
from functools import cached_property, reduce
from hashlib import blake2b
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np

from omni.program.device import HOST, Array, Device
from scheduling.capture import Layer

MAX_AXES = 6
MAX_VALUES = 2**20  # in one row of a value
MAX_WINDOW = 4096

Shape = tuple[int, ...]  # of one row
Axis = Annotated[int, msgspec.Meta(ge=1, lt=MAX_AXES)]  # axis 0 is the rows'
Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_VALUES)]
Place = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]

UnaryName = Literal[
    "negative", "absolute", "sign", "square", "reciprocal", "sqrt", "floor", "ceil", "trunc", "round", "sin", "cos",
    "tanh", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "isnan", "isinf", "isfinite", "logical_not",
]  # fmt: skip
BinaryName = Literal[
    "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "float_power", "maximum", "minimum",
    "logaddexp", "greater", "greater_equal", "less", "less_equal", "equal", "not_equal",
    "logical_and", "logical_or", "logical_xor",
]  # fmt: skip
AccumulatedName = Literal["add", "multiply", "maximum", "minimum", "logaddexp"]


class Operation(msgspec.Struct, tag_field="op", tag=True, eq=False, forbid_unknown_fields=True):
    inputs: tuple[int, ...]  # the indices of earlier operations

    # Costs are in multiply-adds, or the time that as many take in a weight product.
    cost_of_a_value: ClassVar[int] = 40
    keeps_dtype: ClassVar[bool] = False  # whether it can take a 16-bit model's rows as they are
    uses_head: ClassVar[bool] = False

    def run(self, device: Device, *values: Any, **_: Any) -> Array:
        """It must leave its inputs as they are."""
        raise NotImplementedError

    def shape(self, *shapes: Shape) -> Shape:
        """Of its result. It runs on no rows, so that numpy judges the shapes, and a huge one takes no memory."""
        num_rows, *shape = self.run(HOST, *(np.empty((0, *each), np.float32) for each in shapes)).shape
        if num_rows or 0 in shape:
            raise ValueError("its result is empty, or would mix positions")
        return tuple(shape)

    def cost(self, result: Shape, *shapes: Shape) -> int:
        """For one row."""
        return self.cost_of_a_value * max(map(math.prod, (result, *shapes)))

    def digest(self) -> bytes:
        return msgspec.msgpack.encode(self, enc_hook=digest_of)


def digest_of(array: np.ndarray) -> bytes:
    digest = blake2b(repr((array.shape, array.dtype.name)).encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


class Read(Operation):
    """The model's rows at a site, before the program's own edit there."""

    site: Layer


class Write(Operation):
    """The model goes on from the value, or a new site holds it. Its result is what the site then holds."""

    site: Layer


class Constant(Operation, dict=True):
    """The same values in every row."""

    values: np.ndarray

    cost_of_a_value = 0

    def __post_init__(self) -> None:
        self.values = np.asarray(self.values, np.float32, order="C")
        self.on_device: Any = None  # a device may keep its own form here, for as long as any program has it

    @cached_property
    def values_digest(self) -> bytes:
        return digest_of(self.values)

    def shape(self, *shapes: Shape) -> Shape:
        if shapes or not self.values.size:
            raise ValueError("a constant takes no inputs, and must not be empty")
        return self.values.shape

    def digest(self) -> bytes:
        return self.values_digest


class Unary(Operation):
    function: UnaryName

    def run(self, device: Device, rows: Array) -> Array:
        return device.floats(getattr(device.xp, self.function)(rows))


class Binary(Operation):
    """Powers are taken in float64, since numpy rounds them by how the exponents lie in memory."""

    function: BinaryName

    def cost(self, result: Shape, *shapes: Shape) -> int:
        is_slow = self.function in ("float_power", "logaddexp", "floor_divide", "remainder")
        return super().cost(result, *shapes) * (30 if is_slow else 1)

    def run(self, device: Device, left: Array, right: Array) -> Array:
        function = (
            operator.eq if self.function == "equal" else getattr(device.xp, self.function)
        )  # torch's gives a bool
        return device.floats(function(left, right))


class Where(Operation):
    def run(self, device: Device, condition: Array, if_true: Array, if_false: Array) -> Array:
        return device.xp.where(condition != 0, if_true, if_false)


class Reduce(Operation):
    """Over the last axis, which keeps a size of 1."""

    function: Literal["sum", "mean", "amax", "amin"]

    def run(self, device: Device, rows: Array) -> Array:
        _check_has_columns(rows)
        return getattr(device.xp, self.function)(device.contiguous(rows), axis=-1, keepdims=True)


class RunningSum(Operation):
    """On the last axis."""

    cost_of_a_value = 200

    def run(self, device: Device, rows: Array) -> Array:
        _check_has_columns(rows)
        return rows.cumsum(-1)


class MatMul(Operation):
    """Each row's own product: `[rows, ..., k]` times `[rows, k, n]`."""

    def cost(self, result: Shape, *shapes: Shape) -> int:
        return 8 * math.prod(result) * shapes[0][-1]  # no row shares the reading of its matrix

    def run(self, device: Device, rows: Array, matrices: Array) -> Array:
        _check_has_columns(rows)
        if matrices.ndim != 3 or rows.shape[-1] != matrices.shape[1]:
            raise ValueError(f"the right side must be a matrix of {rows.shape[-1]} rows")
        stacked = device.contiguous(rows).reshape(len(rows), math.prod(rows.shape[1:-1]), rows.shape[-1])
        return (stacked @ matrices).reshape(*rows.shape[:-1], matrices.shape[2])


class Slice(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    start: Place | None = None
    stop: Place | None = None
    step: Place | None = None


class _Indexed(Operation, dict=True):
    axis: Axis
    index: Slice | Annotated[list[Place], msgspec.Meta(max_length=MAX_VALUES)]

    @cached_property
    def _listed(self) -> np.ndarray:
        return np.array(self.index, np.int64)

    def places(self, rows: Array) -> np.ndarray:
        size = rows.shape[self.axis]
        if isinstance(self.index, Slice):
            return np.arange(*slice(*msgspec.structs.astuple(self.index)).indices(size))
        if len(outside := self._listed[(self._listed < -size) | (self._listed >= size)]):
            raise ValueError(f"index {outside[0]} is out of bounds for an axis of size {size}")
        return self._listed % size


class Take(_Indexed):
    keeps_dtype = True

    def run(self, device: Device, rows: Array) -> Array:
        return device.take(rows, self.places(rows), self.axis)


class Put(_Indexed):
    """The first value, with the second in those places."""

    def run(self, device: Device, rows: Array, values: Array) -> Array:
        if values.ndim != rows.ndim:
            raise ValueError("both values must have as many axes")
        result = device.empty(rows.shape, rows.dtype)
        device.copy(result, rows)
        result[(*[slice(None)] * self.axis, device.upload(self.places(rows)))] = values
        return result


class Reshape(Operation):
    """The axes from `start` up to `stop` become these `sizes`, of which one may be -1."""

    start: Axis
    stop: Annotated[int, msgspec.Meta(ge=1, le=MAX_AXES)]
    sizes: Annotated[tuple[Annotated[int, msgspec.Meta(ge=-1, le=MAX_VALUES)], ...], msgspec.Meta(max_length=MAX_AXES)]

    cost_of_a_value = 0

    def run(self, device: Device, rows: Array) -> Array:
        count, known = math.prod(rows.shape[self.start : self.stop]), abs(math.prod(self.sizes))
        sizes = [count // max(1, known) if size == -1 else size for size in self.sizes]
        if math.prod(sizes) != count or self.stop < self.start:
            raise ValueError(f"{count} values of one position don't make the shape {list(self.sizes)}")
        return rows.reshape(*rows.shape[: self.start], *sizes, *rows.shape[self.stop :])


class ReshapeAs(Operation):
    """The first value in the shape of the second."""

    cost_of_a_value = 0

    def run(self, device: Device, rows: Array, like: Array) -> Array:
        if math.prod(rows.shape[1:]) != math.prod(like.shape[1:]):
            raise ValueError("both values must have as many numbers")
        return rows.reshape(like.shape)


class SwapAxes(Operation):
    first: Axis
    second: Axis

    def run(self, device: Device, rows: Array) -> Array:
        return device.contiguous(rows.swapaxes(self.first, self.second))


class Concatenate(Operation):
    axis: Axis

    def run(self, device: Device, *values: Array) -> Array:
        return device.xp.concatenate(values, axis=self.axis)


class ArgSort(Operation):
    """The places on the last axis of its `count` largest values, or of all, from the largest down."""

    count: Count | None = None

    def cost(self, result: Shape, *shapes: Shape) -> int:
        return 100 * math.prod(shapes[0]) + 4000 * math.prod(result)

    def run(self, device: Device, rows: Array) -> Array:
        _check_has_columns(rows)
        if (count := self.count or rows.shape[-1]) > rows.shape[-1]:
            raise ValueError(f"it asks for the {count} largest of {rows.shape[-1]} values")
        return device.floats(device.largest_places(rows, count))


class TakeAlong(Operation):
    """On the last axis, the first value at the places that the second gives. A place that it lacks gives NaN."""

    cost_of_a_value = 200

    def cost(self, result: Shape, *shapes: Shape) -> int:
        return self.cost_of_a_value * math.prod(result)

    def run(self, device: Device, rows: Array, places: Array) -> Array:
        indices, is_inside = _indices_on_last_axis(device, rows, places)
        return device.xp.where(is_inside, device.take_along(rows, indices), math.nan)


class KeepAt(Operation):
    """On the last axis, the first value at the places that the second gives, and 0 elsewhere."""

    def run(self, device: Device, rows: Array, places: Array) -> Array:
        indices, is_inside = _indices_on_last_axis(device, rows, places)
        kept = device.xp.zeros_like(rows)
        device.put_along(kept, indices, device.xp.where(is_inside, device.take_along(rows, indices), math.nan))
        return kept


class Scan(Operation):
    """Runs along one request's positions, on the host, in float64. How they are cut into steps changes no bit."""

    cost_of_a_value = 400

    def advance(self, state: np.ndarray | None, *values: Any, **_: Any) -> tuple[np.ndarray, np.ndarray]:
        """The results of the next positions, and the state after them. The first state is None."""
        raise NotImplementedError

    def run(self, device: Device, *values: Array) -> Array:
        return self.advance(None, *values)[0]


class Accumulate(Scan):
    function: AccumulatedName

    def advance(self, state: np.ndarray | None, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        joined = rows if state is None else np.concatenate([state, rows])
        totals = getattr(np, self.function).accumulate(joined, dtype=np.float64)
        return totals[len(joined) - len(rows) :].astype(np.float32), totals[-1:].copy()


class MovingAverage(Scan):
    """Of the last `window` positions, or of as many as there have been."""

    window: Annotated[int, msgspec.Meta(ge=1, le=MAX_WINDOW)]

    def shape(self, *shapes: Shape) -> Shape:
        if self.window * math.prod(shape := super().shape(*shapes)) > MAX_VALUES:
            raise ValueError(f"a window of {self.window} would hold more than {MAX_VALUES} values")
        return shape

    def cost(self, result: Shape, *shapes: Shape) -> int:
        return (self.cost_of_a_value + 40 * self.window) * math.prod(result)

    def advance(self, state: np.ndarray | None, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each window is summed anew, since a running total would never recover from a huge value."""
        joined = rows if state is None else np.concatenate([state, rows])
        means = np.empty_like(rows)
        for index, last in enumerate(range(len(joined) - len(rows), len(joined))):
            means[index] = joined[max(0, last + 1 - self.window) : last + 1].mean(axis=0, dtype=np.float64)
        return means, joined[-self.window :].copy()


class Recurrence(Scan):
    """Each result is `decay * previous + value`, where the first previous one is 0."""

    def advance(self, state: np.ndarray | None, decays: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        results = np.empty(np.broadcast_shapes(decays.shape, rows.shape), np.float32)
        state = np.zeros(1) if state is None else state
        for index, (decay, row) in enumerate(zip(decays, rows, strict=True)):
            state = results[index, None] = decay * state + row
        return results, state


def _check_has_columns(rows: Array) -> None:
    if rows.ndim < 2:
        raise ValueError("its last axis is that of the positions, which it would mix")


def _indices_on_last_axis(device: Device, rows: Array, places: Array) -> tuple[Array, Array]:
    """Whole numbers that are safe to index with, and which of the places they stand for."""
    _check_has_columns(rows)
    if places.shape[:-1] != rows.shape[:-1]:
        raise ValueError("both values must have one shape, but for their last axes")
    size = rows.shape[-1]
    is_inside = (places >= -size) & (places < size)
    return device.cast(device.xp.where(is_inside, places, 0), device.xp.int64) % size, is_inside


def _leaves(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [leaf for child in children for leaf in _leaves(child)] or [kind]


if TYPE_CHECKING:
    AnyOperation = Operation
else:  # msgspec decodes a tagged union, and not a base class
    AnyOperation = reduce(operator.or_, _leaves(Operation))
