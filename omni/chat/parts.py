"""Which of a reply's positions are its thought's, for the readers that want only one part."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

from omni.chat.chat_format import Expected
from omni.chat.reader import ReplyReader
from omni.tokenizer import TextDecoder
from scheduling.capture import Capture


class ReplyParts:
    """It reads the tokens for itself, since a monitor must know their parts before their text is let out.

    A token's part depends on no later token. So one that could begin a thought's mark counts as the thought's.
    """

    def __init__(self, expected: Expected, num_prompt_tokens: int) -> None:
        self.token_ids: Sequence[int] = ()  # the request's own list, which grows
        self._expected, self._num_prompt_tokens = expected.for_parts or expected, num_prompt_tokens
        self._parts: list[str] = []
        self._text = ""

    def filter(self, capture: Capture | None) -> Callable[[int], bool] | None:
        part = None if capture is None else capture.part
        return None if part is None else lambda position: self._part_at(position) == part

    def _part_at(self, position: int) -> str:
        for token_id in self.token_ids[self._num_prompt_tokens + len(self._parts) : position + 1]:
            self._parts.append("reasoning" if self._is_thought(token_id) else "answer")
        return self._parts[position - self._num_prompt_tokens]

    def _is_thought(self, token_id: int) -> bool:
        if self._reader is None:
            return False
        piece = self._decoder.push(token_id)
        if not piece and self._expected.tokenizer.decode([token_id], skip_special_tokens=True):
            piece = "\ufffd"  # for part of a character, which is no part of a mark
        with suppress(ValueError):  # a call that can't be read is for the request's own reader to report
            self._reader.read(piece)
        self._text += piece
        framing = self._expected.form.framing if self._expected.preamble.start else None
        return self._reader.field == "reasoning" or (framing is not None and framing.may_begin(self._text))

    @cached_property
    def _decoder(self) -> TextDecoder:
        return self._expected.decoder()

    @cached_property
    def _reader(self) -> ReplyReader | None:
        return self._expected.reader()
