"""Reads Whisper's reply to one window: its segments, how far it got, and how sure it was. Times count samples."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from omni.client.chunks import Result
from omni.options.transcription import TranscriptionInfo
from omni.pipeline.transcription.words import token_ends, words_of
from omni.program.sites import ALIGNMENT


class Word(NamedTuple):
    text: str
    start: int
    end: int


class Segment(NamedTuple):
    text: str
    token_ids: list[int]
    start: int
    end: int
    words: list[Word]  # if the reply has its alignment


class Window:
    def __init__(self, whisper: TranscriptionInfo, reply: Result, spellings: Mapping[int, bytes], length: int) -> None:
        """`spellings` has the bytes of the reply's text tokens, and `length` is the sound's."""
        self._whisper, self._reply, self._spellings, self._length = whisper, reply, spellings, length
        self._prompt = reply.prompt_token_ids or []
        self.language = whisper.language_in(self._prompt + reply.token_ids)
        marks = range(whisper.end_of_text, whisper.first_timestamp)
        self._first = next((at for at, each in enumerate(reply.token_ids) if each not in marks), len(reply.token_ids))
        written = [each for each in reply.token_ids if each not in marks]
        kept, self.num_samples = self._finished(written)
        self.segments = list(self._segments(kept, self._token_ends(marks)))
        self.text = "".join(segment.text for segment in self.segments)

    def scores(self) -> dict[str, float]:
        """Under the names that OpenAI gives them. The reply must have its logprobs, and its prompt's."""
        reply, start = self._reply, self._prompt.index(self._whisper.start_of_transcript)
        chosen = [entry[each] for each, entry in zip(reply.token_ids, reply.logprobs, strict=True)][self._first :]
        after_start = [*reply.prompt_logprobs[1:], *reply.logprobs][start] or {}
        return {
            "avg_logprob": float(np.mean(chosen)),
            "no_speech_prob": float(np.exp(after_start[self._whisper.no_speech])),
            "compression_ratio": len(self.text.encode()) / len(zlib.compress(self.text.encode())),
        }

    def _finished(self, token_ids: list[int]) -> tuple[list[int], int]:
        """The words and timestamps to keep, and the samples that they cover."""
        first, whole = self._whisper.first_timestamp, self._whisper.window_samples
        # Two timestamps in a row close a segment. Unless a lone one ends the window, speech ran past its edge:
        # the open segment is dropped, and the next window starts with it.
        closed = [index for index, pair in enumerate(pairwise(token_ids)) if min(pair) >= first]
        if closed and not token_ids[-2] < first <= token_ids[-1]:
            return token_ids[: closed[-1] + 1], self._time(token_ids[closed[-1]]) or whole
        return token_ids, whole

    def _token_ends(self, marks: range) -> list[int] | None:
        if (rows := self._reply.hidden.get(ALIGNMENT)) is None or not self._spellings:
            return None
        whisper, is_written = self._whisper, [each not in marks for each in self._reply.token_ids]
        by_head = rows[is_written].reshape(sum(is_written), -1, whisper.window_samples // whisper.position_samples)
        heard = by_head[..., : self._length // whisper.position_samples]
        return [int(each) * whisper.position_samples for each in token_ends(heard)]

    def _segments(self, token_ids: list[int], ends: list[int] | None) -> Iterator[Segment]:
        stamps = [index for index, each in enumerate(token_ids) if each >= self._whisper.first_timestamp]
        for before, after in pairwise([-1, *stamps, len(token_ids)]):
            if own := token_ids[before + 1 : after]:
                start = self._time(token_ids[before]) if before >= 0 else 0
                end = self._time(token_ids[after]) if after < len(token_ids) else self._length
                pieces = [self._spellings[each] for each in own]
                words = [] if ends is None else self._words(pieces, [0, *ends][before + 1 :])
                text = b"".join(pieces).decode(errors="replace")
                yield Segment(text, own, min(start, self._length), min(end, self._length), words)

    def _words(self, pieces: Sequence[bytes], edges: Sequence[int]) -> list[Word]:
        found = words_of(pieces, self.language.code if self.language else "en")
        return [Word(text, edges[first], edges[stop]) for text, first, stop in found]

    def _time(self, timestamp: int) -> int:
        return (timestamp - self._whisper.first_timestamp) * self._whisper.position_samples
