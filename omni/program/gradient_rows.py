"""One request's rows on the host: those that its forward pass saved, and the states and gradients that it is owed."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from omni.program.computation import Computation
from omni.program.gradient import GradientQuery
from omni.program.readout import Readout


class GradientRows:
    def __init__(self, query: GradientQuery, computation: Computation, captured: Sequence[int]) -> None:
        """`computation` has the whole sequence for its prompt."""
        self.query, self.computation = query, computation
        self.num_positions = count = len(computation.token_ids)
        self.saved = {
            site.name: np.empty((count, site.width), np.float32) for each in query.saved for site in each.sites
        }
        self._captured = np.array(captured, np.int64)
        self.positions = self._captured[-1:] if query.pools else self._captured
        assert query.format.no_rows is not None
        depth, _, width = query.format.no_rows.shape
        self.owed = np.zeros((depth, len(self.positions), width), np.float32)  # as they travel
        self._states, gradients = np.split(self.owed, 2)
        widths = query.format.widths
        self._gradients = list(gradients) if widths is None else np.split(gradients[0], np.cumsum(widths[:-1]), axis=1)

    @property
    def parts(self) -> list[range]:
        """The positions that go back through a segment together. Those that see one another are never parted."""
        reruns, edges = self.query.reruns, [0]
        while edges[-1] < self.num_positions:
            end = edges[-1] + reruns.max_rows if reruns.is_packed else self.num_positions
            edges.append(
                min(next((run.stop for run in self.computation.runs if end in run[1:]), end), self.num_positions)
            )
        return [range(*pair) for pair in pairwise(edges)]

    def keep(self, readout: Readout, positions: Sequence[int], rows: np.ndarray) -> None:
        """Take what the forward pass read, by the query's own readout or by one of its `saved`."""
        if readout is self.query.readout:
            first = self.positions.searchsorted(positions[0])
            self._states[:, first : first + len(positions)] = rows
        else:
            for site, own in zip(readout.sites, rows, strict=True):
                self.saved[site.name][positions[0] : positions[-1] + 1] = own

    def add_gradient(self, name: str, positions: Sequence[int], gradient: np.ndarray) -> None:
        """One term of a site's gradient. The capture reduces it as it does the site's states."""
        _, which, places = np.intersect1d(positions, self._captured, assume_unique=True, return_indices=True)
        for (site, columns), total in zip(self.query.selections, self._gradients, strict=True):
            if site.name == name and len(which):
                rows = gradient if len(which) == len(gradient) else gradient[which]
                rows = rows if columns is None else rows[:, columns]
                rows = rows.sum(axis=0, keepdims=True) / len(self._captured) if self.query.pools else rows
                rows = rows if self.query.projection is None else rows @ self.query.projection
                total[slice(None) if len(rows) == len(total) else places] += rows
