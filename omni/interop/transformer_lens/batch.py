"""A padded batch of tokens, which runs as one request for each sequence."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from omni.client.chunks import check_not_filtered
from omni.client.client import Client
from omni.interop.transformer_lens.edits import Edit, request_options
from scheduling.capture import Capture, Layer, as_plain


class PaddedBatch:
    """Masked tokens are never sent, and their rows come back as zeros."""

    def __init__(self, client: Client, input_ids: Any, attention_mask: Any = None) -> None:
        self._client = client
        self.tokens = np.atleast_2d(as_plain(input_ids))
        if self.tokens.ndim != 2 or not self.tokens.size or self.tokens.dtype.kind != "i":
            given = f"{self.tokens.dtype} of shape {list(self.tokens.shape)}"
            raise ValueError(f"the input is {given}: it must be text, or token ids of shape [batch, pos]")
        mask = np.ones_like(self.tokens) if attention_mask is None else np.atleast_2d(as_plain(attention_mask))
        if mask.shape != self.tokens.shape:
            raise ValueError(f"attention_mask has shape {list(mask.shape)}: it must be {list(self.tokens.shape)}")
        self.spans = [_span_of(row) for row in mask]

    def run(self, sites: Sequence[Layer], edits: Sequence[Edit]) -> dict[Layer, np.ndarray]:
        """Each site's rows, as `[batch, pos, width]`."""
        info = self._client.info()
        rows = {site: np.zeros((*self.tokens.shape, info.site(site).width), np.float32) for site in sites}
        requests = (
            {"prompt": self.tokens[index, span].tolist(), **request_options(edits, index, span)}
            for index, span in enumerate(self.spans)
        )
        results = self._client.map(requests, max_tokens=0, capture=Capture(list(rows)) if rows else None)
        for index, (span, result) in enumerate(zip(self.spans, results, strict=True)):
            check_not_filtered([result])
            for site, whole in rows.items():
                whole[index, span] = result.hidden[site]
        return rows

    def pattern_sites(self, block: int) -> list[Layer]:
        return [f"q.{block}", self._client.info().attention[block].keys]

    def pattern(self, block: int, rows: Mapping[Layer, np.ndarray]) -> np.ndarray:
        """A block's attention weights as `[batch, heads, pos, pos]`, from the rows of its `pattern_sites`."""
        info, (batch_size, length) = self._client.info(), self.tokens.shape
        queries, keys = (rows[site] for site in self.pattern_sites(block))
        layout, num_heads = info.attention[block], info.heads[f"q.{block}"]
        weights = np.zeros((batch_size, num_heads, length, length), np.float32)
        for index, span in enumerate(self.spans):
            kept = slice(span.start, span.stop)
            weights[index, :, kept, kept] = layout.weights(queries[index, kept], keys[index, kept], num_heads)
        return weights


def _span_of(mask: np.ndarray) -> range:
    kept = np.flatnonzero(mask)
    if not kept.size or (mask[kept[0] : kept[-1] + 1] != 1).any():
        raise ValueError(f"attention_mask has the row {mask.tolist()!s:.100}: each must be one run of 1s, amid 0s")
    return range(kept[0], kept[-1] + 1)
