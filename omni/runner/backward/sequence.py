"""One request's part of a backward pass: its metric, its edits, and the gradients on their way to its sites."""

from collections import defaultdict
from collections.abc import Callable, Sequence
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


class Graph:
    """What autograd recorded of one segment, or of a part of a metric: terms to differentiate, and by what."""

    def __init__(self) -> None:
        self.terms: list[Tensor] = []
        self._leaves: list[tuple[Tensor, Callable[[Tensor], None]]] = []

    def leaf(self, rows: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
        self._leaves.append((rows.requires_grad_(), receive))
        return rows

    def probe(self, rows: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
        """The same rows, whose gradient is wanted whether or not anything before them is."""
        return rows + self.leaf(rows.new_zeros(()).expand_as(rows), receive)

    def go_back(self) -> None:
        if terms := [term for term in self.terms if term.requires_grad]:
            leaves, receivers = zip(*self._leaves, strict=True)
            gradients = torch.autograd.grad(torch.stack(terms).sum(), leaves, allow_unused=True)
            for gradient, receive in zip(gradients, receivers, strict=True):
                if gradient is not None:
                    receive(gradient.float())


class BackwardSequence:
    def __init__(self, rows: GradientRows, device: AutogradDevice) -> None:
        self.rows, self._query, self._device = rows, rows.query, device
        self._positions = np.arange(rows.num_positions)
        self._edits: dict[str, list[Edit]] = defaultdict(list)
        for edit in self._query.edits:
            self._edits[edit.site.name].append(edit)
        self._read_later = {name for edit in self._query.edits for name in edit.earlier_sites}
        self._pending: dict[str, Tensor] = {}  # by stage: the gradient that it has got from all that comes after it
        self._live: dict[str, Tensor] = {}  # the stages that the running segment has computed, for its later edits
        self._visited: set[str] = set()

    def add_metric(self, graph: Graph, part: Sequence[int]) -> None:
        metric, positions = self._query.metric, _array(part)
        given = {index: self.saved(graph, read.sites[0].name, positions) for index, read in metric.reads.items()}
        values = evaluate(metric, self._device, given, partial(self._probed, graph, positions))
        is_summed = np.isin(positions, before(self._query.metric_positions, len(self._positions)))
        graph.terms.append(self._device.take(values, is_summed.nonzero()[0]).sum())

    def saved(self, graph: Graph, stage: str, positions: np.ndarray | None = None) -> Tensor:
        """Rows from the forward pass, whose gradient then waits for the segment that computes them."""
        positions = self._positions if positions is None else positions

        def hold(gradient: Tensor) -> None:
            if stage not in self._pending:
                self._pending[stage] = gradient.new_zeros(len(self._positions), gradient.shape[1])
            self._pending[stage].index_add_(0, self._device.upload(positions), gradient)

        return graph.leaf(self._device.upload(self.rows.saved[stage][positions]), hold)

    def visit(self, graph: Graph, site: str, rows: Tensor) -> Tensor:
        self._visited.add(site)
        for stage in stages_of(site):
            for edit in self._edits.get(stage, ()):
                rows = self._edited(graph, edit, rows)
            rows = self._probed(graph, self._positions, stage, rows)
            if stage in self._read_later:
                self._live[stage] = rows.clone()  # the model may go on to overwrite them
            if stage in self._pending:
                graph.terms.append((rows * self._pending.pop(stage)).sum())
        return rows

    def end_segment(self) -> None:
        self._live.clear()

    def finish(self) -> None:
        """The sites before the last segment have got all their gradient by now."""
        for stage in self._query.wanted.intersection(self._pending):
            self._deliver(stage, self._positions, self._pending[stage])
        if segments := self._query.segments:
            for site in self._query.sites:
                first, last = self._query.reach(site)
                if segments[-1][0] <= first and last <= segments[0][1] and site.visited_as not in self._visited:
                    raise RuntimeError(f"under autograd, the model never reaches the site {site.label!r}")

    def _edited(self, graph: Graph, edit: Edit, rows: Tensor) -> Tensor:
        if not len(positions := _array(before(edit.positions, len(rows)))):
            return rows

        def read(site: Site) -> Tensor:
            own = rows if site.visited_as == edit.site.visited_as else self._live.get(site.name)
            return self.saved(graph, site.name, positions) if own is None else self._device.take(own, positions)

        given = {index: read(each.sites[0]) for index, each in edit.formula.reads.items()}
        if steer := edit.formula.vector_edit:  # it may have vectors for positions that the reply never reached
            steer = msgspec.structs.replace(steer, vectors=steer.vectors[: len(positions)])
            values = steer.run(self._device, given[0].float())
        else:
            values = evaluate(edit.formula, self._device, given, partial(self._probed, graph, positions))
        return rows.index_copy(0, self._device.upload(positions), values.to(rows.dtype))

    def _probed(self, graph: Graph, positions: np.ndarray, name: str, rows: Tensor) -> Tensor:
        return graph.probe(rows, partial(self._deliver, name, positions)) if name in self._query.wanted else rows

    def _deliver(self, name: str, positions: np.ndarray, gradient: Tensor) -> None:
        self.rows.add_gradient(name, positions, gradient.reshape(len(positions), -1).cpu().numpy())


def _array(positions: Sequence[int]) -> np.ndarray:
    return np.array(positions, np.int64)
