"""The start-up check that each graph gives what the same step does when it is run eagerly."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni.kernels.errors import largest_error
from omni.kernels.interface import PagedBatch
from omni.models.adapters import NO_ADAPTER, AdaptedRows, DeviceAdapter, ProductChange
from omni.models.interface import Model, with_media
from omni.options.sampling import Sampling
from omni.program.computation import Computation, Edit
from omni.program.executor import Executor, StepEdits
from omni.program.formula import Formula
from omni.program.model_operations import Rows, VectorEdit
from omni.program.sites import steered
from omni.program.store import Store
from omni.runner.graphs import Graph, GraphKind, Graphs
from omni.runner.inputs import paged_inputs
from omni.runner.torch_device import TorchDevice
from scheduling.plan import Spans

_MAX_SEQUENCES = 16  # the other rows are padding
# Of a row's norm. Both runs have the same shapes, so only the order of additions can differ.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


class GraphMismatch(Exception):
    pass


class _Trial(NamedTuple):
    graph: Graph
    batch: PagedBatch
    edits: StepEdits
    adapted: AdaptedRows | None


class GraphCheck:
    """It writes to requests' blocks and states, so it must run before there are any."""

    def __init__(self, model: Model, graphs: Graphs, device: TorchDevice) -> None:
        self._model, self._graphs, self._device = model, graphs, device
        self._random = np.random.default_rng(0)
        self._adapter = self._random_adapter()

    def verify(self) -> None:
        """Each size takes a step with each kind of graph, and each step reads what those before it cached."""
        decoder, padding = self._model.decoder, self._graphs.padding
        most = min(_MAX_SEQUENCES, padding.block, padding.state if decoder.recurrent else _MAX_SEQUENCES)
        for size in self._graphs.sizes:
            count, kinds = min(size, most), self._graphs.kinds[::-1][: decoder.max_positions]
            trials = [self._trial(Graph(kind, size), count, position) for position, kind in enumerate(kinds)]
            # Replays first, or the eager steps' keys would stand in for any that a graph failed to write.
            replayed, eager = (self._run(trials, count, replays) for replays in (True, False))
            for kind, actual, expected in zip(kinds, replayed, eager, strict=True):
                error = np.max(list(map(largest_error, actual, expected)))
                if not error <= (allowed := _TOLERANCES[expected[0].dtype]):
                    raise GraphMismatch(
                        f"the {kind.name} graph of size {size} differs from the eager step by {error:.2g} of a row's "
                        f"norm, and {allowed:g} is allowed"
                    )

    def _run(self, trials: list[_Trial], count: int, replays: bool) -> list[list[Tensor]]:
        """For each trial, the rows of each site that its graph keeps."""
        decoder, graphs, results = self._model.decoder, self._graphs, []
        for index in range(count):
            if decoder.recurrent is not None:
                decoder.recurrent.copy(None, index)
        for graph, batch, edits, adapted in trials:
            assert batch.token_ids is not None
            inputs, sites = decoder.embed(batch.token_ids), [graphs.sites[name] for name in graph.kind.read]
            if replays:
                graphs.load(graph.kind, edits, adapted)
                store = graphs.replay(graph, inputs, batch)
            else:
                store = Store.of_whole_sites(self._device, sites, graph.size, torch.zeros_like(graphs.kept))
                with self._model.weights.adapting(adapted):
                    decoder.forward(inputs, batch, Executor(store, edits.editors(self._device)))
            results.append([store.rows_of(site, count).clone() for site in sites])
        return results

    def _trial(self, graph: Graph, count: int, position: int) -> _Trial:
        """Every other sequence is edited and adapted, as far as the graph can do that."""
        ones, order, vocab_size = np.ones(count, np.int64), np.arange(count), self._model.decoder.vocab_size
        token_ids = self._random.integers(vocab_size // 8, vocab_size // 2, count)  # special ones sit at the ends
        tables, states = order[:, None].repeat(self._graphs.table_width, axis=1), self._model.decoder.recurrent
        padding = self._graphs.padding._replace(num_rows=graph.size - count)
        _, batch = paged_inputs(
            self._device, token_ids, ones * position, ones, tables, padding, order if states else None
        )
        if axes := self._model.rope_axes:
            coordinates = self._random.integers(0, 9, (axes, graph.size)).astype(np.float32)
            batch = with_media(batch, coordinates=self._device.upload(coordinates))

        edited = {at: Computation("", [], Sampling(), edits=self._edits(graph.kind)) for at in range(0, count, 2)}
        spans = Spans(order, order, 0 * ones, ones, order, ones > 0, 0 * ones)
        indices = np.where(np.arange(graph.size) % 2, NO_ADAPTER, 0)
        adapted = AdaptedRows([self._adapter], indices, self._device.upload) if graph.kind.adapts else None
        return _Trial(graph, batch, StepEdits(spans, edited), adapted)

    def _edits(self, kind: GraphKind) -> list[Edit]:
        """At a site in the middle and at the last. They only add, which rounds alike in any kernel."""
        sites, edits = [each for each in map(steered, self._graphs.sites.values()) if each.name in kind.edited], []
        for site in (sites[len(sites) // 2], sites[-1]) if sites else ():
            vector = self._random.normal(size=(1, site.width)).astype(np.float32)
            edit = VectorEdit((0,), vector, np.array([[1, 1, 0]], np.float32))
            edits.append(Edit(site, Formula([Rows((), (site,)), edit]), [0]))
        return edits

    def _random_adapter(self) -> DeviceAdapter:
        def factor(like: Tensor) -> Tensor:
            return torch.from_numpy(self._random.normal(size=like.shape) / like.numel() ** 0.5)

        kernels, table = self._model.weights.kernels, self._graphs.adapters
        changes = {
            product: ProductChange(kernels.low_rank([factor(down[:1])], [factor(up[:, :1])]), None)
            for product, (down, up) in (table.factors if table else {}).items()
        }
        return DeviceAdapter(changes, {}, None, changes_logits=False, digest=b"trial", num_weights=0)
