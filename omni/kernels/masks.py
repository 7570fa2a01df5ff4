"""Token bitmasks in xgrammar's layout: bit i % 32 of word i // 32 is set if token i is allowed."""

import math
from collections.abc import Collection
from contextlib import suppress

import numba
import numpy as np
from torch import Tensor


def full_bitmask(num_rows: int, vocab_size: int) -> np.ndarray:
    return np.full((num_rows, math.ceil(vocab_size / 32)), -1, np.int32)


def bitmask_of(token_ids: Collection[int], vocab_size: int) -> np.ndarray:
    words = np.zeros(math.ceil(vocab_size / 32), np.uint32)
    ids = np.fromiter(token_ids, np.uint32)
    np.bitwise_or.at(words, ids >> 5, np.uint32(1) << (ids & 31))
    return words.view(np.int32)


def apply_bitmask(logits: Tensor, bitmask: Tensor) -> None:
    """On a CPU, set the float32 logit of every token that isn't allowed to minus infinity."""
    _apply_on_cpu(logits.numpy(), bitmask.numpy())


def warm_up() -> None:
    """Compile the CPU kernel now, rather than inside a step."""
    _apply_on_cpu(np.zeros((1, 1), np.float32), full_bitmask(1, 1))


@numba.njit(nogil=True)
def _apply_on_cpu(logits: np.ndarray, bitmask: np.ndarray) -> None:
    # Most words allow all of their tokens or none, where xgrammar's kernel visits each cleared bit.
    for row in range(len(logits)):
        for index in range(bitmask.shape[1]):
            word = bitmask[row, index]
            if word != -1:
                group = logits[row, 32 * index : 32 * index + 32]
                for bit in range(len(group)):
                    group[bit] = group[bit] if word >> bit & 1 else -np.inf


with suppress(RuntimeError):  # there may be nowhere to keep the compiled code, as on a read-only install
    _apply_on_cpu.enable_caching()
