"""Keeps guided text well-formed.

xgrammar takes an overlong form or a surrogate for one character. Decoded, it becomes several, and breaks a length.
"""

from collections.abc import Collection, Sequence

import numpy as np

from omni.guided.masks import bitmask_of

_NEVER = frozenset((0xC0, 0xC1, *range(0xF5, 0x100)))
_NOT_AFTER = {0xE0: range(0x80, 0xA0), 0xED: range(0xA0, 0xC0), 0xF0: range(0x80, 0x90), 0xF4: range(0x90, 0xC0)}


class Utf8Masks:
    """Only the joints between tokens need checking: a tokenizer learns its longer tokens from valid text."""

    def __init__(self, tokens: Sequence[bytes], vocab_size: int) -> None:
        high = {token_id: token for token_id, token in enumerate(tokens) if not token.isascii()}

        def without(first_bytes: Collection[int]) -> np.ndarray:
            return ~bitmask_of([token_id for token_id, token in high.items() if token[0] in first_bytes], vocab_size)

        self.at_start = without(_NEVER)
        after_byte = {lead: self.at_start & without(banned) for lead, banned in _NOT_AFTER.items()}
        self._after = {token_id: after_byte[token[-1]] for token_id, token in high.items() if token[-1] in after_byte}

    def after(self, token_id: int) -> np.ndarray:
        return self._after.get(token_id, self.at_start)
