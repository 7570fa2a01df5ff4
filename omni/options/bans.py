"""The tokens that a request may not sample, by `allowed_token_ids`, `min_tokens` and `bad_words`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Self

import msgspec

from omni.options.sampling import Sampling

NO_TOKEN_LEFT = "allowed_token_ids, min_tokens and bad_words, with any guide, bias or program, left no token to sample"


class Bans(msgspec.Struct, dict=True):
    num_prompt_tokens: int
    allowed: frozenset[int] | None
    stops: frozenset[int]  # banned while the request has fewer than `least_length` tokens
    least_length: int
    words: list[list[int]]  # the last token of each is banned where the reply ends with its others

    @classmethod
    def of(
        cls, options: Sampling, num_prompt_tokens: int, stops: Collection[int], encode: Callable[[str], list[int]]
    ) -> Self | None:
        if options.allowed_token_ids is None and not options.min_tokens and not options.bad_words:
            return None
        allowed = None if options.allowed_token_ids is None else frozenset(options.allowed_token_ids)
        # A word has other tokens after a space than at the start of a text.
        spellings = (encode(space + word.lstrip()) for word in options.bad_words for space in ("", " "))
        words = list(filter(None, spellings))
        return cls(num_prompt_tokens, allowed, frozenset(stops), num_prompt_tokens + options.min_tokens, words)

    def at_length(self, length: int) -> frozenset[int]:
        return self.stops if length < self.least_length else frozenset()

    def after(self, token_ids: Sequence[int], guesses: Sequence[int] = ()) -> frozenset[int]:
        """Those that can't follow a request's prompt and reply, and then these guesses, even if they are `allowed`."""
        start = max(self.num_prompt_tokens, len(token_ids) - max(self._endings, default=0))
        tail = (*token_ids[start:], *guesses)
        found = (own.get(tail[len(tail) - size :], ()) for size, own in self._endings.items() if size <= len(tail))
        return self.at_length(len(token_ids) + len(guesses)).union(*found)

    def allow(self, token_id: int, token_ids: Sequence[int]) -> bool:
        return (self.allowed is None or token_id in self.allowed) and token_id not in self.after(token_ids)

    @cached_property
    def _endings(self) -> dict[int, dict[tuple[int, ...], list[int]]]:
        """Each word's last token, by the number of its others and then by those."""
        endings: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
        for *beginning, last in self.words:
            endings[len(beginning)][tuple(beginning)].append(last)
        return endings
