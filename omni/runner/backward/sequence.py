"""One request's part of a backward pass: its metric, its edits, and the gradients on their way to its sites."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import msgspec
import numpy as np
import torch
from torch import Tensor

from omni.program.computation import Edit
from omni.program.gradient import before
from omni.program.gradient_rows import GradientRows
from omni.program.sites import Site, stages_of
from omni.runner.backward.formulas import AutogradDevice, evaluate
from omni.runner.backward.graph import Graph


class BackwardSequence:
    def __init__(self, rows: GradientRows, device: AutogradDevice) -> None:
        self.rows, self._query, self._device = rows, rows.query, device
        self._edits: dict[str, list[Edit]] = defaultdict(list)
        for edit in self._query.edits:
            self._edits[edit.site.name].append(edit)
        self._read_later = {name for edit in self._query.edits for name in edit.earlier_sites}
        self._pending: dict[str, Tensor] = {}  # by stage: the gradient that it has got from all that comes after it
        self._live: dict[str, Tensor] = {}  # the stages that the running segment has computed, for its later edits
        self._in_segment: set[str] = set()  # the stages that it has visited
        self._visited: set[str] = set()  # and those of all the segments before it

    def add_metric(self, graph: Graph, positions: Sequence[int]) -> None:
        metric = self._query.metric
        given = {index: self.saved(graph, positions, read.sites[0].name) for index, read in metric.reads.items()}
        values = evaluate(metric, self._device, given, partial(self._probed, graph, positions))
        is_summed = np.isin(positions, before(self._query.metric_positions, self.rows.num_positions))
        summed = self._device.take(values, is_summed.nonzero()[0])
        graph.pass_back(summed, torch.ones_like(summed))

    def saved(self, graph: Graph, positions: Sequence[int], stage: str) -> Tensor:
        """Rows from the forward pass, whose gradient then waits for the segment that computes them."""
        first, stop = positions[0], positions[-1] + 1
        indices = slice(first, stop) if stop - first == len(positions) else list(positions)

        def hold(gradient: Tensor) -> None:
            if stage not in self._pending:
                self._pending[stage] = gradient.new_zeros(self.rows.num_positions, gradient.shape[1])
            self._pending[stage][indices] += gradient

        return graph.leaf(self._device.upload(self.rows.saved[stage][indices].copy()), hold)

    def visit(self, graph: Graph, part: range, site: str, rows: Tensor) -> Tensor:
        """`rows` are those of the positions in `part`."""
        for stage in stages_of(site):
            self._in_segment.add(stage)
            for edit in self._edits.get(stage, ()):
                rows = self._edited(graph, part, edit, rows)
            rows = self._probed(graph, part, stage, rows)
            if stage in self._read_later:
                self._live[stage] = rows.clone()  # the model may go on to overwrite them
            if stage in self._pending:
                graph.pass_back(rows, self._pending[stage][part.start : part.stop])
        return rows

    def end_segment(self) -> None:
        self._pending = {stage: rows for stage, rows in self._pending.items() if stage not in self._in_segment}
        self._visited |= self._in_segment
        self._in_segment.clear()
        self._live.clear()

    def finish(self) -> None:
        """The sites before the last segment have got all their gradient by now."""
        for stage in self._query.wanted.intersection(self._pending):
            self._deliver(range(self.rows.num_positions), stage, self._pending[stage])
        if segments := self._query.segments:
            for site in self._query.sites:
                first, last = self._query.reach(site)
                if segments[-1][0] <= first and last <= segments[0][1] and site.name not in self._visited:
                    raise RuntimeError(f"under autograd, the model never reaches the site {site.label!r}")

    def _edited(self, graph: Graph, part: range, edit: Edit, rows: Tensor) -> Tensor:
        which = slice(bisect_left(edit.positions, part.start), bisect_left(edit.positions, part.stop))
        if not (positions := edit.positions[which]):
            return rows
        places = np.array(positions) - part.start

        def read(site: Site) -> Tensor:
            own = rows if site.visited_as == edit.site.visited_as else self._live.get(site.name)
            return self.saved(graph, positions, site.name) if own is None else self._device.take(own, places)

        given = {index: read(each.sites[0]) for index, each in edit.formula.reads.items()}
        if steer := edit.formula.vector_edit:
            steer = steer if len(steer.vectors) == 1 else msgspec.structs.replace(steer, vectors=steer.vectors[which])
            values = steer.run(self._device, given[0].float())
        else:
            values = evaluate(edit.formula, self._device, given, partial(self._probed, graph, positions))
        return rows.index_copy(0, self._device.upload(places), values.to(rows.dtype))

    def _probed(self, graph: Graph, positions: Sequence[int], name: str, rows: Tensor) -> Tensor:
        return graph.probe(rows, partial(self._deliver, positions, name)) if name in self._query.wanted else rows

    def _deliver(self, positions: Sequence[int], name: str, gradient: Tensor) -> None:
        self.rows.add_gradient(name, positions, gradient.reshape(len(positions), -1).cpu().numpy())
