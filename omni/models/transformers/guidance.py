"""Classifier-free guidance: beside each sequence runs a *twin*, which has the same rows and a blank source."""

from typing import Any

import torch
from torch import Tensor

from omni.kernels.callbacks import in_python, outside_replays
from omni.kernels.interface import PagedBatch
from omni.models.interface import MediaBatch, Visitor, with_media
from omni.models.live_weights import LiveWeights
from omni.models.transformers.encoder_decoder import EncoderDecoder
from omni.program.source import EncoderInfo


class _WithoutTwins:
    """The `Visitor` of a batch whose second half no request may read or edit."""

    def __init__(self, visitor: Visitor, num_rows: int) -> None:
        self.sites, self.edited, self._visitor, self._num_rows = visitor.sites, visitor.edited, visitor, num_rows

    def visit(self, site: str, rows: Tensor, first_row: int = 0) -> Tensor:
        if first_row < self._num_rows:
            self._visitor.visit(site, rows[: self._num_rows - first_row], first_row)
        return rows


class Guided:
    """A `Decoder`. Each page has a second one for the twin, so the scheduler sees only the sequence."""

    twin_states: Tensor  # the final rows of the latest batch's twins

    def __init__(self, decoder: EncoderDecoder, encoder: EncoderInfo, live: LiveWeights) -> None:
        self._decoder, self._encoder = decoder, encoder
        self.kv_bytes_per_token = 2 * decoder.kv_bytes_per_token
        for product in live.products:
            product.takes_adapters = False  # an adapter knows only the rows of the first half
        live.norms.clear()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def allocate_cache(self, num_blocks: int) -> None:
        self._decoder.allocate_cache(2 * num_blocks)
        self._num_blocks = num_blocks

    def expect(self, batch: PagedBatch) -> None:
        count, sources = len(batch.positions), batch.sources if isinstance(batch, MediaBatch) else {}
        spans = [*batch.spans, *(span._replace(offset=span.offset + count) for span in batch.spans)]
        tables = batch.block_tables[: len(batch.spans)]
        blanks = {offset + count: self._encoder.blank_source(each.length) for offset, each in sources.items()}
        both = PagedBatch.of(spans, torch.cat([tables, tables + self._num_blocks]))
        self._decoder.expect(with_media(both, sources={**sources, **blanks}))

    def forward(self, inputs: Tensor, batch: PagedBatch, visitor: Visitor) -> Tensor:
        assert batch.token_ids is not None
        outside_replays(lambda: self.expect(batch))
        count, doubled = len(inputs), (torch.cat([inputs, inputs]), batch.token_ids.repeat(2))
        final = self._decoder.run(*doubled, batch.block_tables.shape[1], _WithoutTwins(visitor, count))
        in_python(setattr, self, "twin_states", final[count:])
        return final[:count]
