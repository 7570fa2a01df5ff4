"""Which tokens make each word, and when each token was said, from where Whisper's cross-attention looked."""

import codecs
from collections.abc import Sequence

import numpy as np

_UNSPACED = {"zh", "yue", "ja", "th", "lo", "my"}  # each of their tokens that completes a character is a word
_SMOOTHED_POSITIONS = 7


def words_of(pieces: Sequence[bytes], language: str) -> list[tuple[str, int, int]]:
    """Each word's text, its first token, and the token after its last. Punctuation stays with the word before it."""
    words: list[tuple[str, int, int]] = []
    decoder, first = codecs.getincrementaldecoder("utf-8")("replace"), 0
    for stop, piece in enumerate(pieces, 1):
        if not (text := decoder.decode(piece, final=stop == len(pieces))):
            continue
        if words and not (text[0].isspace() or (language in _UNSPACED and text[0].isalnum())):
            earlier, first, _ = words.pop()
            text = earlier + text
        words.append((text, first, stop))
        first = stop
    return words


def token_ends(weights: np.ndarray) -> np.ndarray:
    """For `[tokens, heads, positions]`: the position at which attention moves on from each token's sound to the next.

    The row of a token predicts the one after it, so it looks at where that one begins.
    """
    scores = (weights - weights.mean(axis=0)) / np.maximum(weights.std(axis=0), np.finfo(np.float32).tiny)
    padded = np.pad(scores, [(0, 0), (0, 0), (_SMOOTHED_POSITIONS // 2,) * 2], "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, _SMOOTHED_POSITIONS, axis=2)
    return _first_columns(-np.median(windows, axis=3).mean(axis=1, dtype=np.float64))


def _first_columns(costs: np.ndarray) -> np.ndarray:
    """Dynamic time warping: where the cheapest path from corner to corner enters each row."""
    sums = costs.cumsum(axis=1)
    totals, entering = [sums[0]], [np.zeros(1)]
    for own, row_sums in zip(costs[1:], sums[1:], strict=True):
        from_above = np.minimum(totals[-1], np.append(np.inf, totals[-1][:-1]))
        entering.append(from_above - (row_sums - own))
        totals.append(row_sums + np.minimum.accumulate(entering[-1]))
    columns, last = np.zeros(len(costs), np.int64), costs.shape[1] - 1
    for row in range(len(costs) - 1, 0, -1):
        columns[row] = first = entering[row][: last + 1].argmin()
        last = first - (first > 0 and totals[row - 1][first - 1] < totals[row - 1][first])
    return columns
