"""Byte limits: a window for each stream, a share for each client, and the server's total."""

from typing import Annotated

import numpy as np

from scheduling.table import Ints, Table, starts_of


class CreditTable(Table):
    """One slot for each limit. Methods take windows, and apply to their shares and to the total too."""

    limit: Ints
    free: Ints
    charged: Annotated[np.ndarray, (np.int64, 3)]  # of a window: its own slot, its share's and the total's
    num_acknowledged: Ints  # of a window: the chunks that its consumer is done with

    def charge(self, windows: np.ndarray, num_bytes: np.ndarray) -> None:
        np.subtract.at(self.free, self.charged.take(windows, axis=0).ravel(), num_bytes.repeat(3))

    def is_half_used(self, windows: np.ndarray) -> np.ndarray:
        window, share, total = (self.free + self.free < self.limit)[self.charged.take(windows, axis=0).T]
        return np.asarray(window | share | total)

    def covers(self, windows: np.ndarray, num_bytes: int) -> bool:
        """Whether each of the limits could take all these bytes alone."""
        return not np.count_nonzero(self.free[self.charged.take(windows, axis=0)] < num_bytes)

    def affordable_rows(self, windows: np.ndarray, row_bytes: np.ndarray, wanted: np.ndarray | int = 0) -> np.ndarray:
        """For each reader, once those before it have taken the rows that they want.

        An empty window admits one row, so that no stream depends on another to make progress.
        """
        slots = self.charged[windows]
        free = self.free[slots] - _sum_before(slots.ravel(), (wanted * row_bytes).repeat(3)).reshape(-1, 3)
        return np.maximum(free.min(axis=1) // np.maximum(row_bytes, 1), free[:, 0] == self.limit[windows])


class ByteLimit:
    """One slot of the table, for code that deals with a single stream."""

    def __init__(self, table: CreditTable, limit: int) -> None:
        self.table = table
        self.limit = limit
        self.slot = table.insert(None, limit=limit, free=limit)
        self.wanted = 0  # by a request that can start only once its whole output fits

    @property
    def free(self) -> int:
        return int(self.table.free[self.slot])

    @property
    def used(self) -> int:
        return self.limit - self.free

    def close(self) -> None:
        self.table.delete(self.slot)


def _sum_before(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each value, the sum of the earlier ones in its group."""
    order = groups.argsort(kind="stable")
    sums, before = starts_of(values[order]), np.empty_like(values)
    before[order] = sums - sums[groups[order].searchsorted(groups[order])]
    return before
