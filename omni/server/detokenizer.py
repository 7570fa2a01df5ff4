"""A request's text, up to its first stop string."""

from collections.abc import Sequence

from omni.tokenizer import TextDecoder


class Detokenizer:
    """Ends at the first stop string, and never lets a part of one out."""

    def __init__(self, decoder: TextDecoder, stop_strings: Sequence[str], min_tokens: int = 0) -> None:
        """A stop string that ends within the first `min_tokens` tokens doesn't count."""
        self.stopped = False
        self._decoder = decoder
        self._stop_strings = stop_strings
        self._num_unsearched = min_tokens
        self._held = ""

    def push(self, token_id: int) -> str:
        text = self._decoder.push(token_id)
        return self._filter(text) if self._stop_strings else text

    def finish(self, reason: str) -> str:
        if self.stopped:
            return ""
        text = self._filter(self._decoder.flush())
        return text + self._held

    def _filter(self, new_text: str) -> str:
        num_held, text, self._held = len(self._held), self._held + new_text, ""
        self._num_unsearched -= 1
        starts = (text.find(stop, max(0, num_held + 1 - len(stop))) for stop in self._stop_strings)
        if self._num_unsearched < 0 and (matches := [start for start in starts if start >= 0]):
            self.stopped = True
            return text[: min(matches)]
        for start in range(len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stop_strings):
                self._held = tail
                return text[:start]
        return text
