"""What a capture's `gradient_of` asks of a model: the part of it to go back through, and the rows that this takes."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from omni.program.binding import BoundProgram
from omni.program.computation import Edit
from omni.program.device import DTYPES
from omni.program.formula import Formula
from omni.program.model_operations import Rows
from omni.program.model_sites import ModelSites
from omni.program.operations import Constant, Reshape
from omni.program.readout import Filter, Readout
from omni.program.sites import LOGITS, ROUTED_EXPERTS, Site, split_site
from scheduling.capture import Capture
from scheduling.delivery.reader import RowFormat

EMBEDDINGS = -1  # as the start of a segment: what comes before layer 0

_MASK_BYTES = 8  # for each pair of positions
_METRIC_VALUES = 2**22  # that are computed at once


class Segment(NamedTuple):
    """The blocks that are computed again together."""

    first_layer: int
    last_layer: int


class GradientQuery:
    """Raises a `ValueError` that names whatever has no gradient."""

    def __init__(
        self,
        model: ModelSites,
        capture: Capture,
        readout: Readout,
        program: BoundProgram | None,
        positions: Sequence[int],
        metric_positions: Sequence[int],
        edits: Sequence[Edit],
    ) -> None:
        """`readout` gives the capture's states, and `positions` are the capture's."""
        assert model.reruns is not None
        self.metric, self.metric_positions = _metric_of(program, str(capture.gradient_of)), metric_positions
        assert program is not None
        self.positions = positions
        self.keeps: Filter | None = None  # of those, once the reply is known
        self.readout, self.projection, self.pools = readout, capture.project, capture.pool is not None
        self.selections = model.with_sites(program.widths).sites_of(capture)
        self.edits = [edit for edit in edits if edit.site.name != LOGITS]
        self.format = _paired(readout.format, DTYPES[capture.dtype or "float32"])
        self.reruns, self._hidden_size, self._last_layer = model.reruns, model.hidden_size, model.num_layers + 1

        # A program's own values, and the logits, get their gradients in the formulas that compute them.
        self.wanted = {site.name for site, _ in self.selections}
        of_model = [site for site, _ in self.selections if site.name not in (*program.widths, LOGITS)]
        passing = [edit.site for edit in self.edits if not self.wanted.isdisjoint(edit.formula.named)]
        earlier = (site for edit in self.edits for site in edit.formula.sites if site.name in edit.earlier_sites)
        read = [*self.metric.sites, *earlier]
        self.sites = [site for site in (*of_model, *read, *(edit.site for edit in self.edits)) if _is_visited(site)]
        self.segments = self._segments_between(of_model, passing)

        layers = [model.site(first) for first, _ in self.segments if first >= 0]
        by_width = defaultdict(list)
        for site in dict.fromkeys([*layers, *read]):
            by_width[site.width].append(site)
        # Of the rows that the forward pass must keep.
        self.saved = [Readout([Formula([Rows((), tuple(each))])], model.hidden_size) for each in by_width.values()]
        self._num_read = sum(site.width for site in set(read))

    def memory(self, num_positions: int, num_captured: int) -> int:
        """The most bytes that it takes, from the start of its forward pass until its last row is sent."""
        assert self.format.no_rows is not None
        reruns, (depth, _, width) = self.reruns, self.format.no_rows.shape
        num_saved = sum(site.width for readout in self.saved for site in readout.sites)
        # Gradients that wait for their segment; the embeddings; and a segment's keys and values, with their gradients.
        num_passing = self._num_read + (3 + 8 * reruns.num_attentions) * self._hidden_size
        num_values = num_positions * (num_saved + num_passing) + depth * width * (1 if self.pools else num_captured)
        num_values += 2 * _num_computed(self.metric) * max(map(len, self.metric_parts(num_positions)), default=0)
        num_rows = min(num_positions, reruns.max_rows) if reruns.is_packed else num_positions
        num_values += 2 * sum(_num_computed(edit.formula) for edit in self.edits) * num_rows
        return 4 * num_values + num_rows * (reruns.row_bytes + num_positions * (reruns.pair_bytes + _MASK_BYTES))

    def metric_parts(self, num_positions: int) -> list[Sequence[int]]:
        """The positions that the metric is computed at, in parts that can each be done alone."""
        summed = before(self.metric_positions, num_positions)
        if self.metric.scans and summed:
            return [range(summed[-1] + 1)]
        size = max(1, _METRIC_VALUES // _num_computed(self.metric))
        return [summed[start : start + size] for start in range(0, len(summed), size)]

    def reach(self, site: Site) -> tuple[int, int]:
        """The layers between which the model comes to a site. A module's path may lie anywhere."""
        is_placed = isinstance(site.label, int) or split_site(site.label)
        return (site.depth - 1, site.depth) if is_placed else (EMBEDDINGS, self._last_layer)

    def _segments_between(self, captured: Sequence[Site], passing: Sequence[Site]) -> list[Segment]:
        """From the metric back to the first site that is wanted, or whose edit passes through one that is."""
        firsts = [self.reach(site)[0] if site.layer is None else site.layer for site in captured]
        first = min([*firsts, *(self.reach(site)[0] for site in passing)], default=self._last_layer)
        last = max(self.reach(site)[1] for site in self.metric.sites)
        cuts = [EMBEDDINGS, *self.reruns.cuts]
        return [Segment(start, end) for start, end in reversed(list(pairwise(cuts))) if first < end and start < last]


def before(positions: Sequence[int], end: int) -> Sequence[int]:
    return positions[: bisect_left(positions, end)]


def _metric_of(program: BoundProgram | None, name: str) -> Formula:
    widths = {} if program is None else program.widths
    if program is None or widths.get(name) != 1:
        have = f"has these widths: {widths}" if widths else "has no program that makes a new site"
        raise ValueError(
            f"gradient_of must name a program's new site of width 1: it is {name!r:.200}, and the request {have}"
        )
    formula = program.formula_for(Site(name, 1, 0), program.program.positions)
    assert formula is not None
    return formula


def _is_visited(site: Site) -> bool:
    """Experts' ids have no gradient, and a run of only some blocks would lack the others'."""
    return site.name != ROUTED_EXPERTS


def _paired(states: RowFormat, dtype: np.dtype) -> RowFormat:
    """Of rows as they travel: the states, and under them the gradients. No step reads any."""
    assert states.no_rows is not None
    depth, _, width = states.no_rows.shape
    no_rows = np.empty((2 * depth, 0, width), dtype)
    return RowFormat(key=-1 - states.key, no_rows=no_rows, widths=states.widths)


def _num_computed(formula: Formula) -> int:
    pairs = zip(formula.operations, formula.shapes, strict=True)
    return sum(math.prod(shape) for operation, shape in pairs if not isinstance(operation, Constant | Reshape))
