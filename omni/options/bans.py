"""The tokens that a request may not sample, by `allowed_token_ids`, `min_tokens` and `bad_words`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Self

import msgspec
import numpy as np

from omni.options.sampling import Sampling


class Bans(msgspec.Struct, dict=True):
    """Its bitmasks are those of `omni.kernels.masks`, in which an allowed token's bit is set."""

    num_prompt_tokens: int
    least_length: int  # of the prompt and the reply, before a stop token may come
    early: np.ndarray  # the bitmask until then
    later: np.ndarray
    words: list[list[int]]  # the last token of each is banned where the reply ends with its others

    @classmethod
    def of(
        cls, options: Sampling, length: int, stops: Collection[int], vocab_size: int, encode: Callable[[str], list[int]]
    ) -> Self | None:
        """`length` is the prompt's. A tokenizer may have ids that the model never predicts."""
        if options.allowed_token_ids is None and not options.min_tokens and not options.bad_words:
            return None
        is_allowed = np.full(-(-vocab_size // 32) * 32, options.allowed_token_ids is None)
        is_allowed[options.allowed_token_ids or []] = True
        # A word has other tokens after a space than at the start of a text.
        spellings = (encode(space + word.lstrip()) for word in options.bad_words for space in ("", " "))
        words = [each for each in spellings if each and max(each) < vocab_size]
        is_allowed[[word[0] for word in words if len(word) == 1]] = False
        later = np.packbits(is_allowed, bitorder="little").view(np.int32)
        is_allowed[[each for each in stops if each < vocab_size]] = False
        early = np.packbits(is_allowed, bitorder="little").view(np.int32)
        return cls(length, length + options.min_tokens, early, later, [word for word in words if len(word) > 1])

    def bitmask_at(self, length: int) -> np.ndarray:
        """All of the bans but those of `words`."""
        return self.early if length < self.least_length else self.later

    def narrow(self, bitmask: np.ndarray, token_ids: Sequence[int], guesses: Sequence[int]) -> None:
        """Clear the bits of the tokens that can't follow a request's prompt and reply, and then these guesses."""
        bitmask &= self.bitmask_at(len(token_ids) + len(guesses))
        for token_id in self._word_ends(token_ids, guesses):
            bitmask.view(np.uint32)[token_id >> 5] &= ~np.uint32(1 << (token_id & 31))

    def allow(self, token_id: int, token_ids: Sequence[int]) -> bool:
        is_in_mask = self.bitmask_at(len(token_ids)).item(token_id >> 5) >> (token_id & 31) & 1
        return bool(is_in_mask) and token_id not in self._word_ends(token_ids, ())

    def check(self, token_id: int, token_ids: Sequence[int]) -> None:
        """A sampler gives some token even from a row in which all are banned."""
        if not self.allow(token_id, token_ids):
            causes = "allowed_token_ids, min_tokens and bad_words, with any guide, bias or program"
            raise ValueError(f"{causes}, left no token to sample")

    def _word_ends(self, token_ids: Sequence[int], guesses: Sequence[int]) -> Iterator[int]:
        start = max(self.num_prompt_tokens, len(token_ids) - max(self._endings, default=0))
        tail = (*token_ids[start:], *guesses)
        for size, endings in self._endings.items():
            yield from endings.get(tail[-size:], ())

    @cached_property
    def _endings(self) -> dict[int, dict[tuple[int, ...], list[int]]]:
        """Each word's last token, by the number of its others and then by those."""
        endings: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
        for *beginning, last in self.words:
            endings[len(beginning)][tuple(beginning)].append(last)
        return endings
