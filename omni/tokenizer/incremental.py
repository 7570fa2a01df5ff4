"""Decodes a token at a time."""

import os

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_MAX_CHARACTER_BYTES = 4


class IncrementalDecoder:
    def __init__(self, codec: Tokenizer, lead: list[int], skip_special_tokens: bool) -> None:
        """`lead` is a word to decode after, since some decoders drop the space that a text begins with."""
        self._codec = codec
        self._lead = lead
        self._skip_special_tokens = skip_special_tokens
        self._stream = DecodeStream(lead, skip_special_tokens)
        self._held_ids: list[int] = []  # since the stream last gave text
        self._num_early = 0  # characters of those tokens that have gone out already

    def push(self, token_id: int) -> str:
        self._held_ids.append(token_id)
        try:
            text = self._stream.step(self._codec, token_id)
        except Exception:  # invalid bytes can change how earlier ones decode, which the stream refuses
            return self.flush()
        if text is None:
            return self._settled_text()
        text, self._num_early = text[self._num_early :], 0
        self._held_ids.clear()
        return text

    def flush(self) -> str:
        text = self._decode(self._held_ids)[self._num_early :] if self._held_ids else ""
        self._stream = DecodeStream(self._lead, self._skip_special_tokens)
        self._held_ids, self._num_early = [], 0
        return text

    def _settled_text(self) -> str:
        # The stream holds back any text that ends in U+FFFD, even a real one. What the last few tokens left
        # unchanged is no half-made character.
        count = len(self._held_ids)
        if count < _MAX_CHARACTER_BYTES:
            return ""
        texts = [self._decode(self._held_ids[: count - back]) for back in range(_MAX_CHARACTER_BYTES)]
        text = os.path.commonprefix(texts)[self._num_early :]  # noqa: RUF071
        self._num_early += len(text)
        return text

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._codec.decode(self._lead + token_ids, self._skip_special_tokens)
        lead: str = self._codec.decode(self._lead, self._skip_special_tokens)
        return text.removeprefix(lead)
