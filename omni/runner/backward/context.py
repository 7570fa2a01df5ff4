"""The keys and values by which a long sequence goes back through a segment in parts, from the last to the first."""

from functools import partial

import torch
from torch import Tensor

from omni.kernels.differentiable import Context
from omni.program.executor import EarlyExit
from omni.runner.backward.graph import Graph


class SegmentContext:
    def __init__(self, num_positions: int, num_attentions: int) -> None:
        self._num_positions, self._num_attentions = num_positions, num_attentions
        # Of the keys and of the values, for each of the segment's attention calls: their rows, and their gradients.
        self._kept: list[tuple[Tensor, Tensor]] = []

    def for_part(self, part: range, graph: Graph | None) -> Context:
        """A rerun's `Context`. With no graph it keeps the part's own, and stops the rerun once it has them all."""
        return partial(self._with_earlier, part, graph, [])

    def _with_earlier(self, part: range, graph: Graph | None, seen: list[Tensor], *heads: Tensor) -> list[Tensor]:
        joined = []
        for own in heads:
            if len(seen) == len(self._kept):
                shape = self._num_positions, *own.shape[1:]
                self._kept.append((own.new_empty(shape), own.new_zeros(shape, dtype=torch.float32)))
            rows, gradients = self._kept[len(seen)]
            seen.append(own)
            earlier = rows[: part.start]
            if graph is None:
                rows[part.start : part.stop] = own
            else:
                graph.pass_back(own, gradients[part.start : part.stop])
                earlier = graph.leaf(earlier.detach(), gradients[: part.start].add_)
            joined.append(torch.cat([earlier, own]))
        if graph is None and len(seen) == 2 * self._num_attentions:
            raise EarlyExit
        return joined
