"""Which of a chat's tokens the assistant wrote."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import takewhile
from typing import Any

Chat = list[dict[str, Any]]
Tokenize = Callable[[Chat], list[int]]

_STAND_IN = {"role": "assistant", "content": "\x01"}  # shares no token with real text


class AssistantTurns:
    """A turn's tokens are those that change when it is swapped for another, and the marks that close it.

    That needs no knowledge of the template, and holds for those that render the last turn unlike the earlier ones,
    where comparing a chat with its own beginnings goes wrong.
    """

    def __init__(self, tokenize: Tokenize) -> None:
        self._tokenize = tokenize

    def mask(self, chat: Chat, token_ids: list[int], tokenize: Tokenize | None = None) -> list[bool]:
        """`tokenize` is what gave `token_ids`, if that had options of its own."""
        mask = [False] * len(token_ids)
        for index, message in enumerate(chat):
            if message.get("role") == "assistant":
                swapped = (tokenize or self._tokenize)([*chat[:index], _STAND_IN, *chat[index + 1 :]])
                start = _num_shared(token_ids, swapped)
                end = len(token_ids) - _num_shared(reversed(token_ids[start:]), reversed(swapped[start:]))
                end += _num_shared(token_ids[end:], self._closing_ids)
                mask[start:end] = [True] * (end - start)
        return mask

    @cached_property
    def _closing_ids(self) -> list[int]:
        one, other = (
            self._tokenize([{"role": "user", "content": "?"}, {"role": "assistant", "content": reply}])
            for reply in "ab"
        )
        return one[len(one) - _num_shared(reversed(one), reversed(other)) :]


def _num_shared(one: Iterable[int], other: Iterable[int]) -> int:
    return sum(takewhile(bool, map(int.__eq__, one, other)))
