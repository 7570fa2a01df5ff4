"""Takes requests back through a model. Each segment is computed again from its saved input."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni.kernels.differentiable import Context, differentiating, no_context
from omni.kernels.interface import PagedBatch, SequenceSpan
from omni.models.adapters import AdaptedRows
from omni.models.interface import Model
from omni.models.multimodal.batch import embed
from omni.program.executor import EarlyExit
from omni.program.gradient import EMBEDDINGS, Segment
from omni.program.gradient_rows import GradientRows
from omni.program.sites import layer_site
from omni.runner.backward.context import SegmentContext
from omni.runner.backward.formulas import AutogradDevice
from omni.runner.backward.graph import Graph
from omni.runner.backward.sequence import BackwardSequence
from omni.runner.costs import metric_cost, segment_cost
from scheduling.table import starts_of


class _Batch(NamedTuple):
    """Some whole sequences, or one part of a long one."""

    parts: Sequence[range]  # the positions of each
    inputs: Tensor
    layout: PagedBatch
    adapted: AdaptedRows | None


class _Rerun:
    """The `Visitor` of one batch in one segment."""

    edited = ()  # it changes nothing in place

    def __init__(self, sequences: Sequence[BackwardSequence], batch: _Batch, segment: Segment) -> None:
        self.graph = Graph()
        self.sites = {site.visited_as for each in sequences for site in each.rows.query.sites}
        self._members, self._batch, self._segment = list(zip(sequences, batch.parts, strict=True)), batch, segment
        self._first_site = None if segment.first_layer == EMBEDDINGS else layer_site(segment.first_layer)
        self._last_site = layer_site(segment.last_layer)

    def run(self, model: Model, context: Context) -> None:
        batch, first_layer = self._batch, max(self._segment.first_layer, 0)
        with model.weights.adapting(batch.adapted), suppress(EarlyExit):
            model.decoder.rerun(batch.inputs.clone(), batch.layout, self, first_layer, context)

    def visit(self, site: str, rows: Tensor, first_row: int = 0) -> Tensor:
        if site == self._first_site:
            return torch.cat([sequence.saved(self.graph, part, site) for sequence, part in self._members]).to(
                rows.dtype
            )
        if site in self.sites or site == self._last_site:
            pieces = zip(self._members, rows.split(list(map(len, self._batch.parts))), strict=True)
            rows = torch.cat([sequence.visit(self.graph, part, site, own) for (sequence, part), own in pieces])
        if site == self._last_site:
            raise EarlyExit
        return rows


def go_back(model: Model, device: AutogradDevice, requests: Sequence[GradientRows]) -> Iterator[float]:
    """For one request, or for short ones that have the same segments.

    Before each slice of the work, it yields that slice's cost in rows.
    """
    sequences = [BackwardSequence(rows, device) for rows in requests]
    for sequence in sequences:
        yield from _differentiate_metric(model, device, sequence)
    yield 0  # even the embeddings depend on the version of the weights
    batches = [
        _batch_of(model, device, requests, parts) for parts in zip(*(each.parts for each in requests), strict=True)
    ]
    for segment in requests[0].query.segments:
        yield from _go_through(model, sequences, batches, segment)
        for sequence in sequences:
            sequence.end_segment()
    for sequence in sequences:
        sequence.finish()


def _differentiate_metric(model: Model, device: AutogradDevice, sequence: BackwardSequence) -> Iterator[float]:
    query, adapter = sequence.rows.query, sequence.rows.computation.adapter
    adapted = None if adapter is None else AdaptedRows([adapter], None, device.upload)
    for positions in query.metric_parts(sequence.rows.num_positions):
        yield metric_cost(query.metric, len(positions), model.decoder)
        with differentiating(), model.weights.adapting(adapted):
            sequence.add_metric(graph := Graph(), positions)
            graph.go_back()


def _go_through(
    model: Model, sequences: Sequence[BackwardSequence], batches: Sequence[_Batch], segment: Segment
) -> Iterator[float]:
    queries, first = [each.rows.query for each in sequences], sequences[0].rows
    kept = SegmentContext(first.num_positions, first.query.reruns.num_attentions)
    for batch in batches[:-1]:
        yield segment_cost(queries, [range(len(part)) for part in batch.parts], segment, model.decoder)
        with torch.no_grad():
            _Rerun(sequences, batch, segment).run(model, kept.for_part(batch.parts[0], None))
    for batch in reversed(batches):
        yield (cost := segment_cost(queries, batch.parts, segment, model.decoder))
        rerun = _Rerun(sequences, batch, segment)
        with differentiating():
            rerun.run(model, kept.for_part(batch.parts[0], rerun.graph) if batches[1:] else no_context)
        yield cost
        rerun.graph.go_back()


def _batch_of(model: Model, device: AutogradDevice, requests: Sequence[GradientRows], parts: Sequence[range]) -> _Batch:
    computations, lengths = [each.computation for each in requests], np.array(list(map(len, parts)))
    spans, token_ids = [], []
    for request, part, offset in zip(requests, parts, starts_of(lengths).tolist(), strict=True):
        span = SequenceSpan(part.start, len(part), offset, prompt_length=request.num_positions)
        spans.append(span._replace(second_text=request.computation.second_text))
        token_ids += request.computation.token_ids[part.start : part.stop]
    adapted = AdaptedRows.of({index: each.adapter for index, each in enumerate(computations)}, lengths, device.upload)
    given = [(each.input_rows, span) for each, span in zip(computations, spans, strict=True) if each.input_rows]
    layout = PagedBatch.uncached(spans, device.upload(np.array(token_ids, np.int32).clip(0)))
    return _Batch(parts, *embed(model.decoder, given, layout, device.upload, adapted), adapted)
