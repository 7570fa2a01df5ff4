"""A read of some rows of a packed batch."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from scheduling.capture import Layer


class Tap(msgspec.Struct, gc=False):
    """Reads as `[layers, positions, width]`: summed to one row if `pool`, then multiplied by `project`."""

    positions: Sequence[int]
    layers: tuple[Layer, ...]
    project: np.ndarray | None = None
    pool: bool = False
    lens: int | None = None  # needs the model, so only a runner can read it
    dropped: int = 0  # rows before these that a lossy reader had no credit for
    shift: int = 0  # a position plus this is its row in the packed batch
    index: int | None = None  # where a step's result holds the rows
    cached: np.ndarray | None = None  # or the rows themselves, replayed from the state cache

    def read(self, hidden: Mapping[Layer, np.ndarray]) -> np.ndarray:
        rows = np.asarray(self.positions) + self.shift
        return self.reduce(np.stack([hidden[layer][rows] for layer in self.layers]))

    def reduce(self, rows: np.ndarray) -> np.ndarray:
        if self.pool:
            rows = rows.astype(np.float32, copy=False).sum(axis=1, keepdims=True)
        if self.project is not None:
            rows = rows.astype(np.float32, copy=False) @ self.project
        return rows
