"""Where a program's arrays live. Operations are written once, in what numpy and torch have in common."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from omni.program.operations import Constant

DTYPE_NAMES = ("float32", "float16", "bfloat16", "float64", "int64", "int32", "int16", "uint8", "bool")

Array = Any  # numpy's or torch's, whichever the device has


class _Dtypes(dict[str, np.dtype]):
    def __missing__(self, name: str) -> np.dtype:
        if name != "bfloat16":
            raise KeyError(name)
        return self.setdefault(name, np.dtype(import_module("ml_dtypes").bfloat16))  # takes a second to import


DTYPES = _Dtypes({name: np.dtype(name) for name in DTYPE_NAMES if name != "bfloat16"})


class Device:
    """The host, in numpy. A subclass says how torch spells what the two spell differently."""

    xp: ModuleType = np
    max_values = 2**22  # that a formula holds at once, which would otherwise outweigh the rest of a step

    @property
    def calculator(self) -> "Device":
        """Where formulas run on this device's arrays, which reach it and return with no copy."""
        return self

    def to_calculator(self, rows: Array) -> Array:
        return rows

    def from_calculator(self, rows: Array) -> Array:
        return rows

    def rows_at_once(self, width: int) -> int:
        return max(16, self.max_values // width)

    def upload(self, values: np.ndarray) -> Array:
        return values

    def resident(self, constant: "Constant") -> Array:
        """As `upload`, for an array that later steps will use too."""
        return constant.values

    def hold(self, matrix: "Constant") -> None:
        """Have it ready for `multiply` for as long as it lives."""

    def multiply(self, rows: Array, matrix: "Constant") -> Array:
        return rows @ self.resident(matrix)

    def final_norm(self, rows: Array) -> Array:
        raise NotImplementedError

    def logits(self, final: Array) -> Array:
        raise NotImplementedError

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.empty(shape, dtype)

    def cast(self, rows: Array, dtype: Any) -> Array:
        return rows.astype(dtype, copy=False)

    def floats(self, rows: Array) -> Array:
        return self.cast(rows, self.xp.float32)

    def copy(self, target: Array, source: Array) -> None:
        target[...] = source

    def take(self, rows: Array, indices: np.ndarray, axis: int = 0) -> Array:
        return rows.take(indices, axis)

    def put(self, rows: Array, indices: np.ndarray, values: Array) -> None:
        rows[indices] = values

    def copy_runs(self, target: Array, source: Array, runs: Sequence[tuple[int, int, int]]) -> None:
        """Each run is a first row of the target, one of the source, and a number of rows."""
        for into, start, count in runs:
            target[into : into + count] = source[start : start + count]

    def sum_runs(self, planes: Array, run_indices: np.ndarray) -> Array:
        """In float32, along the second axis, whose ascending `run_indices` say which sum each row is in."""
        return np.add.reduceat(self.floats(planes), np.flatnonzero(np.diff(run_indices, prepend=-1)), axis=1)

    def contiguous(self, rows: Array) -> Array:
        return np.ascontiguousarray(rows)

    def largest_places(self, rows: Array, count: int) -> Array:
        """On the last axis, from the largest value down."""
        if count == 1:
            return rows.argmax(axis=-1, keepdims=True)
        places = np.sort(np.argpartition(rows, -count, axis=-1)[..., -count:], axis=-1)
        return self.take_along(places, np.argsort(-self.take_along(rows, places), axis=-1, kind="stable"))

    def take_along(self, rows: Array, indices: Array) -> Array:
        """On the last axis, as is `put_along`."""
        return np.take_along_axis(rows, indices, axis=-1)

    def put_along(self, rows: Array, indices: Array, values: Array) -> None:
        np.put_along_axis(rows, indices, values, axis=-1)


HOST = Device()
