"""Runs an encoder-decoder's sequences. Each source goes through the encoder alone, and leaves its pages behind."""

import contextlib
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from omni.kernels.callbacks import in_python, outside_replays, recorded_batch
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


class _Decoding(NamedTuple):
    """The part of a span that is the decoder's."""

    source: Source | None
    table: Tensor
    first_position: int
    places: range  # of its rows in the batch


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
        self.graph_safe = packs and self._own.is_fused and not kernels.is_accelerator
        self._spare_block = 0
        self._sources: list[tuple[Source, Tensor, int]] = []  # that the batch has, each with its table and first row

    def offer_alignment(self, heads: Sequence[Sequence[int]], source_length: int) -> None:
        """For a model whose sources all have one length. Each of the `heads` is a block and a head in it."""
        self._alignment = Alignment(self._cross, heads)
        self.sites.add(ALIGNMENT, len(heads) * source_length, len(heads))

    def allocate_cache(self, num_blocks: int) -> None:
        self._own.allocate(num_blocks + 1)
        self._spare_block = num_blocks

    def expect(self, batch: PagedBatch) -> None:
        """A span that has no source is a recording's trial, which attends to whatever its first page holds."""
        sources = batch.sources if isinstance(batch, MediaBatch) else {}
        self._sources, decoding = [], list[_Decoding]()
        for span, table in zip(batch.spans, batch.block_tables, strict=False):
            source = sources.get(span.offset)
            origin = source.origin if source else 0
            if source and span.first_position < origin:  # then it has the whole source
                self._sources.append((source, table, span.offset))
            if (count := span.end_position - max(origin, span.first_position)) > 0:
                places = range(span.rows.stop - count, span.rows.stop)
                decoding.append(_Decoding(source, table, span.end_position - origin - count, places))
        self._groups = list(filter(None, [decoding] if self._packs else [[each] for each in decoding]))
        if self._is_one_run:
            self._expect_group(decoding)

    def forward(self, inputs: Tensor, batch: PagedBatch, visitor: Visitor) -> Tensor:
        assert batch.token_ids is not None
        outside_replays(lambda: self.expect(batch))
        return self.run(inputs, batch.token_ids, batch.block_tables.shape[1], visitor)

    def run(self, inputs: Tensor, token_ids: Tensor, table_width: int, visitor: Visitor) -> Tensor:
        """The batch that it expects. A recording can repeat this if the batch is all the decoder's."""
        if self._is_one_run:
            return self._decode(inputs, token_ids, table_width, visitor)
        for source, table, first_row in self._sources:
            with self._model.live.as_for(first_row):
                in_python(self._encode, source, table, visitor, first_row)
        final = inputs.new_zeros(len(inputs), self.final_size)
        for group in self._groups:
            places = [place for each in group for place in each.places]
            rows, scattered = upload(places, inputs.device), _Scattered(visitor, np.array(places))
            in_python(self._expect_group, group)
            with self._model.live.narrowed_to(places), contextlib.suppress(EarlyExit):
                final[rows] = self._decode(inputs[rows], token_ids[rows], table_width, scattered)
        return final

    @property
    def _is_one_run(self) -> bool:
        return not self._sources and len(self._groups) == 1

    def _encode(self, source: Source, table: Tensor, visitor: Visitor, first_row: int) -> None:
        """The decoder then runs one row, only so that its own code makes the source's keys and values."""
        encoded, ids = self._encoder.encode(source, visitor, first_row), table.new_zeros(1)
        self._positions.length = 0
        self._own.expect(spare := PagedBatch.of([SequenceSpan(0, 1, 0)], ids[None] + self._spare_block))
        with self._own.serving(spare), self._cross.writing(source.length, table):
            self._model.run(ids, self.embed(ids), ids, encoder_outputs=encoded, use_cache=False)

    def _expect_group(self, group: Sequence[_Decoding]) -> None:
        counts, tables = [len(each.places) for each in group], torch.stack([each.table for each in group])
        offsets = accumulate(counts, initial=0)
        spans = [SequenceSpan(each.first_position, len(each.places), next(offsets)) for each in group]
        first_pages = [[each.source.origin // BLOCK_SIZE if each.source else 0] for each in group]
        self._group, self._batch = group, PagedBatch.of(spans, tables_from(tables, upload(first_pages, tables.device)))
        self._own.expect(self._batch)
        lengths = np.repeat([each.source.length if each.source else 1 for each in group], counts).tolist()
        by_row = tables[upload(np.arange(len(group)).repeat(counts), tables.device)]
        self._cross.expect(lengths, by_row, self._spare_block)

    def _decode(self, inputs: Tensor, ids: Tensor, table_width: int, visitor: Visitor) -> Tensor:
        own = recorded_batch(lambda: self._batch, table_width)
        offsets = own.positions - torch.arange(len(ids), device=ids.device)
        self._positions.length = offsets if self._packs else own.spans[0].first_position
        visit = site_hook(visitor, own)

        def hook(site: str, states: Tensor) -> Tensor:
            if self._alignment and ALIGNMENT in visitor.sites and site == layer_site(self.num_layers + 1):
                sources = [(each.source, each.table) for each in self._group if each.source]
                visit(ALIGNMENT, in_python(self._alignment.weights, self._batch.spans, sources).to(states.dtype))
            return visit(site, states)

        with self._own.serving(own), self._cross.reading(table_width):
            return self._model.run(ids, inputs, own.positions, hook, visitor.sites, **self._options(ids))[0]

    def _options(self, ids: Tensor) -> dict[str, Any]:
        """Given no mask, some decoders would size one by the cache's length."""
        return {"use_cache": True, self._cache_name: self._filled, "decoder_attention_mask": torch.ones_like(ids)[None]}
