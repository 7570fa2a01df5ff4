"""CUDA graphs: decode steps, padded to a few sizes and replayed from fixed buffers."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from omni.kernels.interface import BLOCK_SIZE, AcceleratorKernels, PagedBatch
from omni.models.adapters import AdaptedRows
from omni.models.interface import Model, coordinates_of, with_media
from omni.program.executor import Executor, StepEdits
from omni.program.sites import Site, steered
from omni.program.store import Store
from omni.runner.graph_tables import AdapterTable, SteeringTable
from omni.runner.inputs import Padding, paged_inputs
from omni.runner.torch_device import TorchDevice

MAX_GRAPH_ROWS = 512  # past this, a step is long enough to hide its launches


def sizes_up_to(max_rows: int) -> list[int]:
    largest = min(max_rows, MAX_GRAPH_ROWS)
    return [size for size in (1, 2, 4, 8, *range(16, MAX_GRAPH_ROWS, 16)) if size < largest] + [largest]


class GraphKind(NamedTuple):
    """What a graph can do. A replay runs no Python, so it keeps every row of all its sites, whoever reads them."""

    name: str
    read: frozenset[str]
    edited: frozenset[str] = frozenset()  # stages
    adapts: bool = False


class Graph(NamedTuple):
    kind: GraphKind
    size: int


class Graphs:
    """A step takes the simplest kind of graph that can run it, so that it doesn't pay for what it doesn't use.

    Recording holds up the device, so all of it is done ahead.
    """

    def __init__(
        self,
        model: Model,
        device: TorchDevice,
        sizes: Sequence[int],
        sites: Sequence[Site],
        max_model_len: int,
        padding: Padding,
        takes_adapters: bool = False,
    ) -> None:
        """`sites` are all the layers, and any others that a graph should be able to read and edit."""
        self._kernels = kernels = cast(AcceleratorKernels, model.weights.kernels)
        largest, width = sizes[-1], model.decoder.hidden_size
        self.sizes, self.sites, self.padding = sizes, {site.name: site for site in sites}, padding
        self.table_width = -(-max_model_len // BLOCK_SIZE)
        self._model, self._device = model, device
        self.adapters = AdapterTable(model.weights, device, largest) if takes_adapters else None

        layers, everything = frozenset(site.name for site in sites if site.layer is not None), frozenset(self.sites)
        self._edits = SteeringTable(kernels.steer, device, sites, largest)
        steers = frozenset(steered(site).name for site in sites)
        layers_steers = frozenset(steered(self.sites[name]).name for name in layers)
        self.kinds = [GraphKind("plain", layers), GraphKind("steered", layers, layers_steers)]
        self.kinds += [GraphKind("inner sites'", everything, steers)] * (everything != layers)
        self.kinds += [GraphKind("adapted", everything, steers, adapts=True)] * takes_adapters

        self._inputs = torch.zeros(largest, width, dtype=kernels.dtype, device=kernels.device)
        self.kept = self._inputs.new_empty(
            largest * sum(len(site.planes(width)) for site in self.sites.values()), width
        )
        self._tables = self._inputs.new_full((largest, self.table_width), padding.block, dtype=torch.int32)
        self._batches: dict[int, PagedBatch] = {}
        self._replays: dict[Graph, tuple[Callable[[], object], Store]] = {}
        self.record_all()

    @property
    def is_stale(self) -> bool:
        return not self._replays

    def record_all(self) -> None:
        """While no request is running."""
        self._tables.fill_(self.padding.block)
        replays = {}
        for size in reversed(self.sizes):  # the smaller graphs then fit in the memory of the largest
            self._batches[size] = self._padding_batch(size)
            for kind in reversed(self.kinds):
                replays[Graph(kind, size)] = self._record(Graph(kind, size))
        self._replays = replays

    def forget(self) -> None:
        """The weights have moved."""
        self._replays.clear()

    def prepare(self, num_rows: int, read: set[str], edits: StepEdits, adapted: AdaptedRows | None) -> Graph | None:
        """The graph that can run this many one-row sequences, if there is one, with its tables loaded."""
        index = bisect_left(self.sizes, num_rows)
        if index == len(self.sizes) or self.is_stale:
            return None
        able = (each for each in self.kinds if read <= each.read and edits.stages <= each.edited)
        kind = next((each for each in able if each.adapts or adapted is None), None)
        return Graph(kind, self.sizes[index]) if kind and self.load(kind, edits, adapted) else None

    def load(self, kind: GraphKind, edits: StepEdits, adapted: AdaptedRows | None) -> bool:
        if kind.edited and not self._edits.load(edits):
            return False
        return not (kind.adapts and self.adapters) or self.adapters.load(adapted)

    def replay(self, graph: Graph, inputs: Tensor, batch: PagedBatch) -> Store:
        """For a batch that is padded to the graph's size."""
        static = self._batches[graph.size]
        static.block_tables[:, : batch.block_tables.shape[1]] = batch.block_tables
        for name in ("positions", "slots", "context_lens", "token_ids", "recurrent_indices"):
            if (target := getattr(static, name)) is not None:
                target.copy_(getattr(batch, name))
        if self._model.rope_axes:
            coordinates_of(static).copy_(coordinates_of(batch))  # text has its position on every axis
        self._inputs[: graph.size].copy_(inputs)
        run, store = self._replays[graph]
        run()
        return store

    def _padding_batch(self, size: int) -> PagedBatch:
        """So that recording writes to no request's block or state."""
        decoder, nothing, padding = self._model.decoder, np.zeros(0, np.int64), self.padding._replace(num_rows=size)
        states = nothing if decoder.recurrent else None
        _, batch = paged_inputs(self._device, nothing, nothing, nothing, nothing[:, None], padding, states)
        batch, axes = replace(batch, block_tables=self._tables[:size]), self._model.rope_axes
        return with_media(batch, coordinates=batch.positions.float().repeat(axes, 1)) if axes else batch

    def _record(self, graph: Graph) -> tuple[Callable[[], object], Store]:
        (kind, size), model = graph, self._model
        store = Store.of_whole_sites(self._device, [self.sites[name] for name in kind.read], size, self.kept)
        executor = Executor(store, {stage: self._edits.editor(stage) for stage in kind.edited})
        inputs, batch = self._inputs[:size], self._batches[size]
        with model.weights.adapting(self.adapters.rows(size) if kind.adapts and self.adapters else None):
            return self._kernels.record(lambda: model.decoder.forward(inputs, batch, executor)), store
