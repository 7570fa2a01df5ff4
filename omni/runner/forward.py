"""A plan's forward pass: replayed from a GPU's graph or a CPU's recording where one fits, and otherwise run eagerly."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from omni.kernels.interface import PagedBatch, SequenceSpan
from omni.models.adapters import AdaptedRows
from omni.models.interface import Model, with_media
from omni.models.multimodal.batch import can_replay, embed
from omni.program.computation import Computation, ComputationTable
from omni.program.executor import EarlyExit, Executor, StepEdits
from omni.program.readout import Readout
from omni.program.sites import ALIGNMENT, layer_site
from omni.program.store import StateCache, Store
from omni.runner.drafts import Drafter
from omni.runner.graphs import Graph, Graphs
from omni.runner.inputs import paged_inputs
from omni.runner.replays import Replays
from omni.runner.torch_device import TorchDevice
from scheduling.capture import ENDLESS
from scheduling.plan import Plan
from scheduling.table import ranges


class Forwarded(NamedTuple):
    token_ids: Tensor  # that the rows read
    final: Tensor  # no rows after an early exit
    store: Store
    adapted: AdaptedRows | None
    edits: StepEdits  # those of the logits are still to run


class ForwardPass:
    def __init__(self, model: Model, device: TorchDevice, state_cache: StateCache, drafter: Drafter | None) -> None:
        self.graphs: Graphs | None = None
        self.replays: Replays | None = None
        self._model, self._device, self._state_cache, self._drafter = model, device, state_cache, drafter
        # Tuned decoders need no spans, which take a loop over the requests to make.
        self._reads_spans = not (model.decoder.graph_safe and model.implementation == "tuned")

    @property
    def replayed_sizes(self) -> list[int]:
        return list(self.graphs.sizes) if self.graphs else [self.replays.max_rows] if self.replays else []

    def run(self, plan: Plan, table: ComputationTable, readouts: Sequence[Readout], last_sampled: Tensor) -> Forwarded:
        """`readouts` are those of the plan's taps."""
        decoder, slots = self._model.decoder, plan.batch.slots
        computations, special = table.members[slots], table.special(slots)
        edits, adapted = StepEdits(plan.batch, special), self._adapted_rows(plan, special)
        given = [(each.input_rows, _span(plan, index, each)) for index, each in special.items() if each.input_rows]
        graph, may_replay = None, can_replay(given, self._model.rope_axes)
        if self.graphs is not None and may_replay and plan.num_rows == len(computations) + plan.batch.num_guesses.sum():
            read = {site for readout in readouts for site, _ in readout.format.planes}
            read.update(write.plane[0] for write in plan.cache_writes)
            graph = self.graphs.prepare(plan.num_rows, read, edits, adapted)

        token_ids, batch = self._inputs(plan, computations, graph)
        self._fill_in_tokens(token_ids, plan, computations, last_sampled)
        embedded, batch = embed(decoder, given, batch, self._device.upload, adapted)
        if spoken := [(each.utterance, _span(plan, at, each)) for at, each in special.items() if each.utterance]:
            assert self._model.speaker is not None
            batch = self._model.speaker.fill(embedded, batch, spoken)
        if self._model.encoder is not None:
            batch = with_media(batch, sources={span.offset: special[at].source for at, span in enumerate(batch.spans)})
            may_replay &= all(span.first_position >= special[at].origin for at, span in enumerate(batch.spans))
        if self.graphs is not None and graph is not None:
            store = self.graphs.replay(graph, embedded, batch)
            final = store.rows_of(self.graphs.sites[layer_site(decoder.num_layers + 1)], plan.num_rows)
            return Forwarded(token_ids, final, store, adapted, edits)

        store = self._state_cache.store_for(plan, readouts, self._drafter.planes if self._drafter else ())
        depths = [each.last_layer for each in special.values() if each.last_layer is not None]
        last_layer = max(depths) if len(depths) == len(slots) else None
        final, executor = embedded[:0], Executor(store, edits.editors(self._device), last_layer)
        may_replay &= ALIGNMENT not in executor.sites
        forward = decoder.forward if self.replays is None else partial(self.replays.forward, may_replay=may_replay)
        with self._model.weights.adapting(adapted) if adapted else nullcontext(), suppress(EarlyExit):
            final = forward(embedded, batch, executor)
        return Forwarded(token_ids, final, store, adapted, edits)

    def _adapted_rows(self, plan: Plan, computations: Mapping[int, Computation]) -> AdaptedRows | None:
        by_span = {index: each.adapter for index, each in computations.items()}
        return AdaptedRows.of(by_span, plan.batch.num_rows, self._device.upload) if by_span else None

    def _inputs(self, plan: Plan, computations: np.ndarray, graph: Graph | None) -> tuple[Tensor, PagedBatch]:
        rows, counts, tables = (plan.token_ids, plan.positions), plan.batch.num_rows, plan.block_tables
        if self.graphs is None or graph is None:
            spans = [_span(plan, *each) for each in enumerate(computations)] if self._reads_spans else ()
            return paged_inputs(self._device, *rows, counts, tables, spans=spans)
        if plan.num_rows > len(counts):  # all keys are written before any are read, so each guess can be a sequence
            counts, tables = np.ones(plan.num_rows, np.int64), tables.repeat(counts, axis=0)
        padding = self.graphs.padding._replace(num_rows=graph.size - plan.num_rows)
        states = plan.running_indices if self._model.decoder.recurrent else None
        return paged_inputs(self._device, *rows, counts, tables, padding, states)

    def _fill_in_tokens(self, token_ids: Tensor, plan: Plan, computations: np.ndarray, last_sampled: Tensor) -> None:
        """Those that the host doesn't have: the previous step's samples, and guesses."""
        if len(plan.pending_rows):
            rows, sources = self._device.upload(np.stack([plan.pending_rows, plan.pending_sources]))
            token_ids.index_copy_(0, rows, last_sampled[sources].to(token_ids.dtype))
        if self._drafter is not None and len(guessing := plan.batch.num_guesses.nonzero()[0]):
            guesses = self._drafter.guess(plan, computations, guessing).to(token_ids.dtype)
            guessed_rows = ranges(plan.batch.offsets[guessing] + 1, plan.batch.num_guesses[guessing])
            self._device.put(token_ids, guessed_rows, guesses)


def _span(plan: Plan, index: int, computation: Computation) -> SequenceSpan:
    first, end, offset = plan.batch.bounds(index)
    last_layer = ENDLESS if computation.last_layer is None else computation.last_layer
    running_index = int(plan.running_indices[index])
    prompt = computation.num_prompt_tokens, computation.second_text
    return SequenceSpan(first, end - first, offset, running_index, last_layer, *prompt)
