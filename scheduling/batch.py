"""The layout of one forward pass, and what comes back from it."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec
import numpy as np

from scheduling.capture import Layer

Logprobs = dict[int, float]


class Span(msgspec.Struct, frozen=True, gc=False):
    """One request's rows in a packed batch.

    They begin at row `offset` of the batch, and hold `num_rows` of the request's positions from `first_position` on.
    `samples` says whether the last of them yields a token.
    """

    request_id: str
    first_position: int
    num_rows: int
    offset: int
    samples: bool  # whether the last row yields a token

    @property
    def end_position(self) -> int:
        """The position after the span's last."""
        return self.first_position + self.num_rows


class Batch(msgspec.Struct, frozen=True):
    """The layout of one forward pass: a `Span` for each request, in row order. Rows in no span are padding."""

    spans: Sequence[Span]

    @classmethod
    def pack(cls, runs: Iterable[tuple[str, int, int, bool]]) -> "Batch":
        """Make a batch with no padding, from each span's `(request_id, first_position, num_rows, samples)`."""
        spans, offset = [], 0
        for request_id, first_position, num_rows, samples in runs:
            spans.append(Span(request_id, first_position, num_rows, offset, samples))
            offset += num_rows
        return cls(spans)

    @property
    def num_rows(self) -> int:
        """The number of rows up to the end of the last span."""
        return self.spans[-1].offset + self.spans[-1].num_rows if self.spans else 0

    def check(self) -> None:
        """Raise unless every row belongs to at most one request, and every request has one span."""
        seen, next_row = set(), 0
        for span in self.spans:
            if span.request_id in seen:
                raise ValueError(f"request {span.request_id!r} has two spans in one batch")
            if span.offset < next_row:
                raise ValueError(f"{span} starts before row {next_row}, where the span before it ends")
            if span.first_position < 0 or span.num_rows < span.samples:
                raise ValueError(f"{span} has a negative position or too few rows")
            seen.add(span.request_id)
            next_row = span.offset + span.num_rows


class StepResult(msgspec.Struct):
    """What a forward pass produced.

    For `OutputProcessor`, give `token_ids` a token for each span that samples, and `hidden` each layer's packed
    `[rows, width]`. The caller may reuse the arrays of `hidden` afterwards, but not those of `tapped`.
    """

    token_ids: Sequence[int] = ()  # for each span that samples, in order: its accepted guesses, then one token more
    hidden: Mapping[Layer, np.ndarray] = {}  # layer -> packed [rows, width]
    logprobs: dict[str, list[Logprobs]] = {}  # by request: for each of its tokens
    prompt_logprobs: dict[str, list[Logprobs]] = {}  # by request: the prompt tokens scored in this step
    tapped: list[np.ndarray] = []  # in place of `hidden`, from a runner that read a plan's taps on its device
    errors: dict[str, str] = {}  # by request: faults that concern that request alone
    num_accepted: Sequence[int] = ()  # guesses, for each span that samples. Empty if the step had none
    prompt_ranks: dict[str, list[int]] = {}  # beside `prompt_logprobs`: each token's rank, where 1 is the top
    data: dict[str, dict[str, np.ndarray]] = {}  # by request: named arrays for its chunk, such as sound
    sample_rate: int = 0  # of that sound
