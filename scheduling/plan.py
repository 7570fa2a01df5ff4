"""A batch together with everything that was promised when it was formed."""

import msgspec

from scheduling.batch import Batch, Span
from scheduling.request import Request
from scheduling.tap import Tap


class Work(msgspec.Struct, gc=False):
    """One request's part in a step."""

    request: Request
    span: Span | None  # None for rows replayed from the state cache
    claims: list[Tap | None]  # one for each of the request's readers
    keep: Tap | None = None  # rows for the state cache
    scored: range | None = None  # positions whose rows predict a prompt token that is owed its logprobs


class Plan:
    def __init__(self, step: int = 0) -> None:
        self.step = step
        self.work: list[Work] = []  # in the order of delivery
        self.computed: list[tuple[Span, Work]] = []  # the part of `work` that needs the model
        self.taps: list[Tap] = []  # what the runner must read, in the order of `StepResult.tapped`
        self.num_rows = 0
        self.num_sampling = 0  # spans

    @property
    def batch(self) -> Batch:
        return Batch([span for span, _ in self.computed])

    def add_span(self, request: Request, span: Span) -> Work:
        """Claim the span's rows for every reader that is owed them."""
        end = span.first_position + span.num_rows
        work = Work(request, span, [])
        for reader in request.readers:
            work.claims.append(self.add_tap(reader.claim(end), span))
        self.work.append(work)
        self.computed.append((span, work))
        self.num_rows = span.offset + span.num_rows
        self.num_sampling += span.samples
        return work

    def add_tap(self, tap: Tap | None, span: Span) -> Tap | None:
        if tap is not None and tap.positions:
            tap.shift, tap.index = span.offset - span.first_position, len(self.taps)
            self.taps.append(tap)
        return tap
