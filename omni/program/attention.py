"""Attention weights, rebuilt from queries and keys. The fast kernels never write them."""

import msgspec
import numpy as np


class AttentionLayout(msgspec.Struct, frozen=True, omit_defaults=True):
    """What turns a block's queries and keys into its attention weights."""

    keys: str  # the site of its keys, which is an earlier block's if the two share them
    scale: float
    causal: bool = True
    window: int | None = None  # a row sees this many positions, itself included
    chunk: int | None = None  # a row sees only its own chunk of this size
    softcap: float | None = None
    sinks: list[float] | None = None  # for each head, a logit that takes a share of the softmax

    def weights(self, queries: np.ndarray, keys: np.ndarray, num_heads: int) -> np.ndarray:
        """`[heads, T, T]`, from the float32 rows of the two sites at positions 0 to T - 1."""
        length, head_dim = len(queries), queries.shape[1] // num_heads
        queries, keys = (rows.reshape(length, rows.shape[1] // head_dim, head_dim) for rows in (queries, keys))
        scores = queries.transpose(1, 0, 2) @ keys.repeat(num_heads // keys.shape[1], axis=1).transpose(1, 2, 0)
        scores *= self.scale
        if self.softcap:
            scores = np.tanh(scores / self.softcap) * self.softcap
        scores[:, ~self._is_visible(length)] = -np.inf
        peaks = scores.max(axis=2, keepdims=True, initial=-np.inf)
        weights: np.ndarray = np.exp(np.subtract(scores, peaks, out=scores), out=scores)
        totals = weights.sum(axis=2, keepdims=True)
        if self.sinks is not None:
            with np.errstate(over="ignore"):
                totals += np.exp(np.array(self.sinks, np.float32)[:, None, None] - peaks)
        weights /= totals
        return weights

    def _is_visible(self, length: int) -> np.ndarray:
        query, key = np.arange(length)[:, None], np.arange(length)
        is_visible = (key <= query) | (not self.causal)
        if self.window:
            is_visible &= key > query - self.window
        if self.chunk:
            is_visible &= key // self.chunk == query // self.chunk
        return is_visible
