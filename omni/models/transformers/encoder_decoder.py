"""Runs an encoder-decoder's sequences. Each source goes through the encoder alone, and leaves its pages behind."""

import contextlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from omni.kernels.interface import BLOCK_SIZE, PagedBatch, SequenceSpan
from omni.kernels.upload import upload
from omni.models.config import UnsupportedError
from omni.models.interface import MediaBatch, Visitor
from omni.models.transformers.alignment import Alignment
from omni.models.transformers.attention import PagedAttention
from omni.models.transformers.cross_attention import CrossAttention, tables_from
from omni.models.transformers.encoder_half import EncoderHalf
from omni.models.transformers.hooked import GenericDecoder, HookedModel, site_hook
from omni.models.transformers.mixers import TRIAL_ROWS
from omni.program.executor import EarlyExit
from omni.program.sites import ALIGNMENT, layer_site
from omni.program.source import Source


class _Positions(DynamicCache):
    """What the decoder gets for its own cache. It adds the length to 0, 1, 2 and so on, to count its positions."""

    length: Any = 0  # a tensor, if its rows are several sequences'

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.length


class _Scattered:
    """The `Visitor` of rows that lie here and there in the batch."""

    def __init__(self, visitor: Visitor, places: np.ndarray) -> None:
        self.sites, self.edited, self._visitor = visitor.sites, visitor.edited, visitor
        edges = [0, *(np.flatnonzero(np.diff(places) != 1) + 1).tolist(), len(places)]
        self._runs = [(slice(start, stop), int(places[start])) for start, stop in pairwise(edges)]

    def visit(self, site: str, rows: Tensor, first_row: int = 0) -> Tensor:
        for run, place in self._runs[:-1]:
            with contextlib.suppress(EarlyExit):
                self._visitor.visit(site, rows[run], place)
        run, place = self._runs[-1]
        self._visitor.visit(site, rows[run], place)
        return rows


class EncoderDecoder(GenericDecoder):
    recurrent = None

    def __init__(
        self, model: HookedModel, encoder: EncoderHalf, max_positions: int, packs: bool, patches: contextlib.ExitStack
    ) -> None:
        """Unless it `packs`, the decoder too runs one sequence at a time. Closing `patches` restores the model."""
        super().__init__(model, max_positions)
        if model.cache_name is None:
            raise UnsupportedError("it has no cache")
        config, kernels = model.body.config, model.live.kernels
        patches.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        self._encoder, self._packs, self._cache_name = encoder, packs, model.cache_name
        self._own = PagedAttention(config, kernels)
        self._cross = CrossAttention(self._own, kernels, encoder.folds)
        self._alignment: Alignment | None = None
        self._positions = _Positions()
        # The trial fills it, and then the model makes no keys of a source.
        self._filled = EncoderDecoderCache(self._positions, DynamicCache())
        ids = torch.arange(TRIAL_ROWS, device=kernels.device)
        self._cross.find(model.body, lambda: model.run(ids, self.embed(ids), ids, **self._options(ids)))
        self.kv_bytes_per_token = self._own.bytes_per_token
        self._spare_block = 0

    def offer_alignment(self, heads: Sequence[Sequence[int]], source_length: int) -> None:
        """For a model whose sources all have one length. Each of the `heads` is a block and a head in it."""
        self._alignment = Alignment(self._cross, heads)
        self.sites.add(ALIGNMENT, len(heads) * source_length, len(heads))

    def allocate_cache(self, num_blocks: int) -> None:
        self._own.allocate(num_blocks + 1)
        self._spare_block = num_blocks

    def forward(self, inputs: Tensor, batch: PagedBatch, visitor: Visitor) -> Tensor:
        assert isinstance(batch, MediaBatch)
        final, decoding = inputs.new_zeros(len(inputs), self.final_size), []
        for index, span in enumerate(batch.spans):
            source = batch.sources[span.offset]
            if span.first_position < source.origin:  # then it has the whole source
                with self._model.live.as_for(span.offset):
                    self._encode(source, batch.block_tables[index], visitor, span.offset)
            if span.end_position > source.origin:
                decoding.append(index)
        for group in filter(None, [decoding] if self._packs else [[each] for each in decoding]):
            with contextlib.suppress(EarlyExit):
                self._decode(group, inputs, batch, visitor, final)
        return final

    def _encode(self, source: Source, table: Tensor, visitor: Visitor, first_row: int) -> None:
        """The decoder then runs one row, only so that its own code makes the source's keys and values."""
        encoded, ids = self._encoder.encode(source, visitor, first_row), table.new_zeros(1)
        self._positions.length = 0
        self._own.expect(spare := PagedBatch.of([SequenceSpan(0, 1, 0)], ids[None] + self._spare_block))
        with self._own.serving(spare), self._cross.writing(source.length, table):
            self._model.run(ids, self.embed(ids), ids, encoder_outputs=encoded, use_cache=False)

    def _decode(self, group: Sequence[int], inputs: Tensor, batch: MediaBatch, visitor: Visitor, final: Tensor) -> None:
        assert batch.token_ids is not None
        spans, places, lengths, device = list[SequenceSpan](), list[int](), list[int](), inputs.device
        sources = [batch.sources[batch.spans[index].offset] for index in group]
        for index, source in zip(group, sources, strict=True):
            whole = batch.spans[index]
            first = max(0, whole.first_position - source.origin)
            count = whole.end_position - source.origin - first
            spans.append(SequenceSpan(first, count, len(places)))
            places += range(whole.rows.stop - count, whole.rows.stop)
            lengths += [source.length] * count
        rows, tables = upload(places, device), batch.block_tables[upload(list(group), device)]
        ids, first_pages = batch.token_ids[rows], upload([[each.origin // BLOCK_SIZE] for each in sources], device)
        self._own.expect(own := PagedBatch.of(spans, tables_from(tables, first_pages)))
        offsets = own.positions - torch.arange(len(places), device=device)
        self._positions.length = offsets if self._packs else spans[0].first_position
        by_row = tables[upload([at for at, span in enumerate(spans) for _ in range(span.num_rows)], device)]
        visit = site_hook(_Scattered(visitor, np.array(places)), own)

        def hook(site: str, states: Tensor) -> Tensor:
            if self._alignment and ALIGNMENT in visitor.sites and site == layer_site(self.num_layers + 1):
                visit(ALIGNMENT, self._alignment.weights(spans, sources, tables).to(states.dtype))
            return visit(site, states)

        with (
            self._model.live.narrowed_to(places),
            self._own.serving(own),
            self._cross.reading(lengths, by_row, self._spare_block),
        ):
            final[rows], _ = self._model.run(
                ids, inputs[rows], own.positions, hook, visitor.sites, **self._options(ids)
            )

    def _options(self, ids: Tensor) -> dict[str, Any]:
        """Given no mask, some decoders would size one by the cache's length."""
        return {"use_cache": True, self._cache_name: self._filled, "decoder_attention_mask": torch.ones_like(ids)[None]}
