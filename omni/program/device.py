"""Where a program's arrays live. Operations are written once, in what numpy and torch have in common."""

from importlib import import_module
from types import ModuleType
from typing import Any, Protocol

import numpy as np

DTYPE_NAMES = ("float32", "float16", "bfloat16", "float64", "int64", "int32", "int16", "uint8", "bool")

Array = Any  # numpy's or torch's, whichever the device has


class _Dtypes(dict[str, np.dtype]):
    def __missing__(self, name: str) -> np.dtype:
        if name != "bfloat16":
            raise KeyError(name)
        return self.setdefault(name, np.dtype(import_module("ml_dtypes").bfloat16))  # takes a second to import


DTYPES = _Dtypes({name: np.dtype(name) for name in DTYPE_NAMES if name != "bfloat16"})


class Head(Protocol):
    """What follows a model's last block."""

    def final_norm(self, rows: Array) -> Array: ...

    def logits(self, final: Array) -> Array: ...


class Device:
    """The host, in numpy. A subclass says how torch spells what the two spell differently."""

    xp: ModuleType = np
    head: Head | None = None
    max_values = 2**22  # of one intermediate, which would otherwise outweigh the rest of a step

    def rows_at_once(self, width: int) -> int:
        return max(16, self.max_values // width)

    def upload(self, values: np.ndarray) -> Array:
        return values

    def resident(self, values: np.ndarray, digest: bytes) -> Array:
        """As `upload`, for an array that later steps will use too."""
        return values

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

    def sum_runs(self, planes: Array, run_indices: np.ndarray) -> Array:
        """In float32, along the second axis, whose ascending `run_indices` say which sum each row is in."""
        return np.add.reduceat(self.floats(planes), np.flatnonzero(np.diff(run_indices, prepend=-1)), axis=1)

    def top_k(self, rows: Array, count: int) -> tuple[Array, Array]:
        """Each row's largest values in descending order, and their columns."""
        columns = np.argsort(-rows, axis=1)[:, :count]
        return np.take_along_axis(rows, columns, axis=1), columns
