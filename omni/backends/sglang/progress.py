"""Joins one request's rows, from the plugin, with its tokens, from SGLang's stream. Either may come first."""

import math
import sys
from collections import deque
from collections.abc import Sequence

import msgspec
import numpy as np

from omni.backends.sglang.relay_messages import Computed, StartRequest, Update
from omni.options.sampling import bad_logits_message
from scheduling.batch import Batch, Logprobs, Span, StepResult
from scheduling.capture import Layer
from scheduling.request import RequestState


class Progress:
    def __init__(self, request: RequestState, order: StartRequest) -> None:
        self.request = request
        self.num_computed = 0  # a retraction doesn't lower it
        self.num_joined = 0
        self.num_retractions = 0
        self.has_ended = False  # in SGLang
        self._layers = () if order.wanted is None else order.wanted.layers
        self._error: str | None = None
        self._rows: deque[tuple[int, np.ndarray]] = deque()  # by first position
        self._token_ids: deque[int] = deque()
        self._logprobs: deque[Logprobs] = deque()
        self._prompt_logprobs: list[Logprobs] | None = None
        self._ranks: list[int] = []  # by position: of the prompt token that follows it
        self._bad_positions: set[int] = set()  # whose logits are not finite

    @property
    def held_bytes(self) -> int:
        return sum(rows.nbytes for _, rows in self._rows)

    def add_span(self, span: Computed) -> None:
        self.num_computed = max(self.num_computed, span.stop)
        self.num_retractions = span.num_retractions

    def add_rows(self, first_position: int, rows: np.ndarray) -> None:
        self._rows.append((first_position, rows))

    def add_ranks(self, first_position: int, ranks: list[int]) -> None:
        self._ranks[first_position : first_position + len(ranks)] = ranks

    def add_bad_logits(self, position: int) -> None:
        self._bad_positions.add(position)

    def add_update(self, update: Update) -> None:
        self._token_ids += update.token_ids
        self._logprobs += update.logprobs
        if update.prompt_logprobs is not None:
            self._prompt_logprobs = update.prompt_logprobs
        self.has_ended, self._error = update.ended, update.error

    def next_span(self, max_length: int, end: int = sys.maxsize) -> tuple[Span, StepResult] | None:
        """The next span before `end` whose rows and token have both come. Raises a `ValueError` if they never will."""
        if self._error is not None:
            raise ValueError(self._error)
        request = self.request
        request_id, start, num_known = request.request_id, self.num_joined, len(request.token_ids)
        stop, hidden = self._cut(start, min(self.num_computed, num_known, end))
        if stop <= start:
            return None
        samples = stop == num_known < max_length
        scores = stop == request.num_prompt_tokens and request.scores_prompt
        if samples and stop - 1 in self._bad_positions:
            raise ValueError(bad_logits_message(stop - 1))
        if (samples and not self._token_ids) or (scores and self._prompt_logprobs is None):
            if self.has_ended:
                raise ValueError(f"SGLang ended the request early, after {num_known} of {max_length} tokens")
            return None
        if scores:
            _check_not_nan(self._prompt_logprobs or [])
        result = StepResult(
            [self._token_ids.popleft()] if samples else [],
            hidden,
            {request_id: [self._logprobs.popleft()]} if samples and self._logprobs else {},
            {request_id: self._prompt_logprobs or []} if scores else {},
            prompt_ranks={request_id: self._ranks[: stop - 1]} if scores else {},
        )
        self.num_joined = stop
        return Span(request_id, start, stop - start, 0, samples), result

    def _cut(self, start: int, stop: int) -> tuple[int, dict[Layer, np.ndarray]]:
        """Shorten a span until it has all of its rows or none. Rows computed again after a retraction are dropped."""
        while self._rows:
            first, rows = self._rows[0]
            end = first + rows.shape[1]
            if first > start:
                return min(stop, first), {}
            if end > start:
                return min(stop, end), dict(zip(self._layers, rows[:, start - first :], strict=True))
            self._rows.popleft()
        return stop, {}


def _check_not_nan(prompt_logprobs: Sequence[Logprobs]) -> None:
    for position, entry in enumerate(prompt_logprobs):
        if any(map(math.isnan, entry.values())):
            raise ValueError(bad_logits_message(position))


def packed(parts: Sequence[tuple[Span, StepResult]]) -> tuple[Batch, StepResult]:
    """Several requests' spans as one step. A span that has no rows takes no room in it."""
    spans, num_rows = [], 0
    for span, result in parts:
        spans.append(msgspec.structs.replace(span, offset=num_rows))
        num_rows += span.num_rows if result.hidden else 0
    hidden: dict[Layer, np.ndarray] = {}
    for span, (_, result) in zip(spans, parts, strict=True):
        for layer, rows in result.hidden.items():
            if layer not in hidden:
                hidden[layer] = np.empty_like(rows, shape=(num_rows, rows.shape[1]))
            hidden[layer][span.offset : span.offset + span.num_rows] = rows[: span.num_rows]
    return Batch(spans), StepResult(
        [token_id for _, result in parts for token_id in result.token_ids],
        hidden,
        {name: entry for _, result in parts for name, entry in result.logprobs.items()},
        {name: entries for _, result in parts for name, entries in result.prompt_logprobs.items()},
        prompt_ranks={name: ranks for _, result in parts for name, ranks in result.prompt_ranks.items()},
    )
