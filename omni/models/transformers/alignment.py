"""The site "alignment": where in its source each of a decoder's rows looks, by the heads that follow the source."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from omni.kernels.interface import SequenceSpan
from omni.models.transformers.cross_attention import CrossAttention
from omni.program.source import Source


class Alignment:
    def __init__(self, cross: CrossAttention, heads: Sequence[Sequence[int]]) -> None:
        self._cross, self._heads = cross, heads
        self._keys: WeakKeyDictionary[Source, Tensor] = WeakKeyDictionary()  # since reading them from pages is slow

    def weights(self, spans: Sequence[SequenceSpan], sources: Sequence[tuple[Source, Tensor]]) -> Tensor:
        """`[rows, heads * the source's positions]`, once every block has run on these spans. A source has its table."""
        queries = torch.stack([self._cross.queries[block][head] for block, head in self._heads]).float()
        each_span = zip(spans, sources, strict=True)
        scores = torch.cat([queries[:, span.rows] @ self._keys_of(*own).mT for span, own in each_span], dim=1)
        return scores.softmax(dim=2).transpose(0, 1).flatten(1)

    def _keys_of(self, source: Source, table: Tensor) -> Tensor:
        if source not in self._keys:
            blocks = {block for block, _ in self._heads}
            keys = {block: self._cross.scaled_keys(block, source.length, table) for block in blocks}
            self._keys[source] = torch.stack([keys[block][head] for block, head in self._heads])
        return self._keys[source]
