"""Takes some requests back through a model together. Each segment is computed again from its saved input."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from omni.kernels.differentiable import differentiating
from omni.kernels.interface import PagedBatch, SequenceSpan
from omni.models.adapters import AdaptedRows
from omni.models.interface import Model
from omni.models.multimodal.batch import embed
from omni.program.executor import EarlyExit
from omni.program.gradient import EMBEDDINGS
from omni.program.gradient_rows import GradientRows
from omni.program.sites import layer_site
from omni.runner.backward.formulas import AutogradDevice
from omni.runner.backward.sequence import BackwardSequence, Graph
from omni.runner.costs import metric_cost, segment_cost
from scheduling.table import starts_of


class _Segment:
    """The `Visitor` of one segment's rerun."""

    edited = ()  # it changes nothing in place

    def __init__(self, sequences: Sequence[BackwardSequence], first: int, last: int) -> None:
        self.graph = Graph()
        self.sites = {site.visited_as for each in sequences for site in each.rows.query.sites}
        self._sequences = sequences
        self._first_site, self._last_site = None if first == EMBEDDINGS else layer_site(first), layer_site(last)

    def visit(self, site: str, rows: Tensor, first_row: int = 0) -> Tensor:
        if site == self._first_site:
            return torch.cat([each.saved(self.graph, site) for each in self._sequences]).to(rows.dtype)
        if site in self.sites or site == self._last_site:
            pairs = zip(self._sequences, rows.split([each.rows.num_positions for each in self._sequences]), strict=True)
            rows = torch.cat([sequence.visit(self.graph, site, own) for sequence, own in pairs])
        if site == self._last_site:
            raise EarlyExit
        return rows


def go_back(model: Model, device: AutogradDevice, requests: Sequence[GradientRows]) -> Iterator[float]:
    """For requests that have the same segments. Before each slice of the work, it yields that slice's cost in rows."""
    decoder, sequences = model.decoder, [BackwardSequence(rows, device) for rows in requests]
    for sequence in sequences:
        adapter = sequence.rows.computation.adapter
        adapted = None if adapter is None else AdaptedRows([adapter], None, device.upload)
        for positions in sequence.rows.query.metric_parts(sequence.rows.num_positions):
            yield metric_cost(sequence.rows.query.metric, len(positions), decoder)
            with differentiating(), model.weights.adapting(adapted):
                sequence.add_metric(graph := Graph(), positions)
                graph.go_back()

    yield 0  # even the embeddings depend on the version of the weights
    inputs, batch, adapted = _inputs(model, device, requests)
    for first, last in requests[0].query.segments:
        yield (cost := segment_cost(requests, first, last, decoder))
        segment = _Segment(sequences, first, last)
        with differentiating(), model.weights.adapting(adapted), suppress(EarlyExit):
            decoder.rerun(inputs.clone(), batch, segment, max(first, 0))
        yield cost
        segment.graph.go_back()
        for sequence in sequences:
            sequence.end_segment()
    for sequence in sequences:
        sequence.finish()


def _inputs(
    model: Model, device: AutogradDevice, requests: Sequence[GradientRows]
) -> tuple[Tensor, PagedBatch, AdaptedRows | None]:
    computations, lengths = [each.computation for each in requests], np.array([each.num_positions for each in requests])
    pairs = zip(lengths.tolist(), starts_of(lengths).tolist(), strict=True)
    spans = [SequenceSpan(0, length, offset, prompt_length=length) for length, offset in pairs]
    token_ids = np.concatenate([each.token_ids for each in computations]).clip(0).astype(np.int32)
    adapted = AdaptedRows.of({index: each.adapter for index, each in enumerate(computations)}, lengths, device.upload)
    given = [(each.input_rows, span) for each, span in zip(computations, spans, strict=True) if each.input_rows]
    batch = PagedBatch.whole(spans, device.upload(token_ids))
    return *embed(model.decoder, given, batch, device.upload, adapted), adapted
