"""A plan's forward pass: replayed where a recording fits the step, and otherwise run eagerly."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from omni.backends.native.adapters import adapted_rows
from omni.backends.native.drafts import Drafter
from omni.backends.native.graph_check import GraphCheck
from omni.backends.native.hook import StepHook
from omni.backends.native.inputs import PackedInputs, sequence_spans
from omni.backends.native.site_rows import SiteRows
from omni.backends.native.slab import Slab
from omni.backends.native.static_decode import Padding, Recorder, StaticDecode
from omni.backends.native.steering import edits_for
from omni.backends.native.transfers import Transfers
from omni.kernels.interface import AcceleratorKernels, PagedBatch
from omni.models.interface import Model
from omni.models.media.batch import can_replay, embed
from scheduling.plan import Plan
from scheduling.row_format import Plane
from scheduling.table import ranges


class ForwardPass:
    def __init__(self, model: Model, slab: Slab, transfers: Transfers, drafter: Drafter | None) -> None:
        self.padding = Padding(0, 0)  # until the caches are allocated
        self._model, self._slab, self._transfers, self._drafter = model, slab, transfers, drafter
        # Tuned decoders need no spans, which take a loop over the requests to make.
        self._reads_spans = not (model.decoder.graph_safe and model.implementation == "tuned")
        self._static: StaticDecode | None = None

    @property
    def replayed_sizes(self) -> Sequence[int]:
        return () if self._static is None else self._static.sizes

    @torch.inference_mode()
    def record_replays(self, sizes: Sequence[int], max_model_len: int, record: Recorder) -> None:
        """After the caches are allocated, since a graph keeps their addresses. If it raises, steps stay eager."""
        static = StaticDecode(self._model, self._slab, sizes, max_model_len, self.padding, record)
        if isinstance(self._model.weights.kernels, AcceleratorKernels):
            GraphCheck(self._model, static, self._slab, self._transfers).verify()
        self._static = static

    def forget_replays(self) -> None:
        if self._static is not None:
            self._static.forget()

    def restore_replays(self) -> None:
        """While no request is running: record again what an update left stale. If it raises, steps stay eager."""
        if (static := self._static) is not None and static.is_stale:
            self._static = None
            with torch.inference_mode():
                static.record_all()
            self._static = static

    def run(self, plan: Plan, last_sampled: Tensor, site_rows: SiteRows) -> tuple[Tensor, Tensor]:
        """The token ids that the rows read, and the final rows. The layers that the plan reads are left in the slab."""
        decoder = self._model.decoder
        given = [(request.input_rows, span) for request, span in plan.edited]
        edits, padded = edits_for(plan, self._transfers), None
        adapted = adapted_rows(plan, self._transfers) if plan.edited else None
        only_decodes = plan.num_rows == len(plan.block_tables) + plan.batch.num_guesses.sum()
        needs_python = site_rows.wanted or adapted or not can_replay(given, self._model.rope_axes)
        if self._static is not None and only_decodes and not needs_python:
            padded = self._static.padded_size(plan.num_rows, edits)
        token_ids, batch = self._inputs(plan, last_sampled, padded)
        embedded, batch = embed(decoder, given, batch, self._transfers.upload)
        if self._static is not None and padded:
            return token_ids, self._static.forward(embedded, batch, edits)
        tapped: set[Plane] = {layer for tap in plan.taps for layer in tap.format.layers}
        tapped.update((write.plane for write in plan.cache_writes), self._drafter.layers if self._drafter else ())
        hook = StepHook(self._slab, len(embedded), tapped, edits, plan.last_layer, site_rows)
        with self._model.weights.adapting(adapted):
            return token_ids, hook.run(decoder, embedded, batch)

    def _inputs(self, plan: Plan, last_sampled: Tensor, padded: int | None) -> tuple[Tensor, PagedBatch]:
        """The token ids and the batch, perhaps padded to a size that can be replayed."""
        spans, tables, upload = plan.batch, plan.block_tables, self._transfers.upload
        counts, guessing = spans.end_positions - spans.first_positions, spans.num_guesses.nonzero()[0]
        if padded and len(guessing):  # all keys are written before any are read, so each guess can be a sequence
            tables, counts = tables.repeat(counts, axis=0), np.ones(plan.num_rows, np.int64)
        num_padding = (padded or plan.num_rows) - plan.num_rows
        inputs = PackedInputs.of(plan.token_ids, plan.positions, counts, tables, num_padding, self.padding.block)
        token_ids, batch = inputs.on_device(
            upload(inputs.buffer), sequence_spans(plan) if self._reads_spans and not padded else ()
        )
        if padded and self._model.decoder.recurrent is not None:
            batch = replace(batch, recurrent_indices=upload(self.padding.states_after(plan.running_indices, padded)))
        if len(plan.pending_rows):
            rows, sources = upload(np.stack([plan.pending_rows, plan.pending_sources]))
            token_ids.index_copy_(0, rows, last_sampled[sources].to(token_ids.dtype))
        if self._drafter is not None and len(guessing):
            rows = upload(ranges(spans.offsets[guessing] + 1, spans.num_guesses[guessing]))
            token_ids.index_copy_(0, rows, self._drafter.guess(plan, guessing, self._transfers).to(token_ids.dtype))
        return token_ids, batch
