"""Joins one request's rows, from the plugin, with its tokens, from SGLang's stream. Either may come first."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from omni.backends.sglang.relay_messages import Piece, Update
from omni.options.sampling import Sampling, bad_logits_message
from scheduling.batch import Logprobs, Span, StepResult
from scheduling.delivery.reader import Reader
from scheduling.request import RequestState


class Joined(NamedTuple):
    span: Span
    result: StepResult
    rows: dict[Reader, np.ndarray]


class Progress:
    def __init__(self, request: RequestState, sampling: Sampling, readers: Sequence[Reader]) -> None:
        """`readers` are those whose rows the ranks read, in the order of their work."""
        self.request = request
        self.num_computed = 0  # a retraction doesn't lower it
        self.num_retractions = 0
        self.has_ended = False  # in SGLang
        self.error: str | None = None
        self._readers, self._sampling = readers, sampling
        self._pieces: deque[tuple[int, int, dict[Reader, np.ndarray]]] = deque()
        self._token_ids: deque[int] = deque()
        self._logprobs: deque[Logprobs] = deque()
        self._prompt_logprobs: list[Logprobs] | None = None
        self._ranks: list[int] = []  # by position: of the prompt token that follows it
        self._bad_positions: set[int] = set()  # whose logits are not finite

    def add_piece(self, piece: Piece, tapped: Sequence[np.ndarray]) -> None:
        self.num_retractions = piece.num_retractions
        if piece.stop > self.num_computed and self.error is None:
            rows = {
                self._readers[read.reader_index]: tapped[read.tap_index][:, read.start : read.start + read.count]
                for read in piece.reads
            }
            self._pieces.append((self.num_computed, piece.stop, rows))
            self.num_computed = piece.stop

    def add_ranks(self, first_position: int, ranks: list[int]) -> None:
        self._ranks[first_position : first_position + len(ranks)] = ranks

    def add_bad_logits(self, position: int) -> None:
        self._bad_positions.add(position)

    def add_update(self, update: Update) -> None:
        self._token_ids += update.token_ids
        self._logprobs += update.logprobs
        if update.prompt_logprobs is not None:
            self._prompt_logprobs = update.prompt_logprobs
        self.has_ended, self.error = update.ended, self.error or update.error

    def join(self, max_length: int) -> Joined | None:
        """The next piece, if its token has come too. Raises a `ValueError` if that never will."""
        if self.error is not None:
            raise ValueError(self.error)
        request = self.request
        request_id, num_known = request.request_id, len(request.token_ids)
        ended_early = f"SGLang ended the request early, after {num_known} of {max_length} tokens"
        if not self._pieces:
            if self.has_ended and not self._token_ids and num_known > request.num_prompt_tokens:
                raise ValueError(ended_early)
            return None
        start, stop, rows = self._pieces[0]
        if stop > num_known:
            raise ValueError(f"SGLang computed {stop} positions of a request that has {num_known} tokens")
        samples = stop == num_known < max_length
        # They come all at once. The first piece waits for them, since a monitor may end the request at any.
        scores = request.scores_prompt and not start
        if scores and self.num_computed < request.num_prompt_tokens:
            return None
        if (samples and not self._token_ids) or (scores and self._prompt_logprobs is None):
            if self.has_ended:
                raise ValueError(ended_early)
            return None
        self._pieces.popleft()
        result = StepResult([self._token_ids.popleft()] if samples else [])
        if samples and self._logprobs:
            result.logprobs[request_id] = [self._sampling.shown(self._logprobs.popleft())]
        bad = [stop - 1] if samples and stop - 1 in self._bad_positions else []
        if scores:
            result.prompt_logprobs[request_id] = entries = self._prompt_logprobs or []
            result.prompt_ranks[request_id] = self._ranks[: len(entries)]
            bad += [position for position, entry in enumerate(entries) if any(map(math.isnan, entry.values()))]
        if bad:
            result.errors[request_id] = bad_logits_message(min(bad))
        return Joined(Span(request_id, start, stop - start, 0, samples), result, rows)


def merged(results: Sequence[StepResult]) -> StepResult:
    return StepResult(
        [token_id for result in results for token_id in result.token_ids],
        logprobs={name: entry for result in results for name, entry in result.logprobs.items()},
        prompt_logprobs={name: entries for result in results for name, entries in result.prompt_logprobs.items()},
        errors={name: error for result in results for name, error in result.errors.items()},
        prompt_ranks={name: ranks for result in results for name, ranks in result.prompt_ranks.items()},
    )
