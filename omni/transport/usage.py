"""What requests have used: the record of one, and the totals of a key's."""

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from omni.transport.caller import ANYONE, Caller
from scheduling.delivery.chunks import Details

BUCKET_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)


@dataclass(slots=True, eq=False)
class Usage:
    """It holds none of the request's content. Times are in nanoseconds since 1970, and 0 until they have come."""

    caller: Caller = ANYONE
    arrived_at: int = field(default_factory=time.time_ns)
    admitted_at: int = 0  # when it first left a model's queue
    first_token_at: int = 0  # or the first sound, or a stage's first chunk
    ended_at: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    outcome: str = ""  # its finish reason, or the kind of its failure
    has_failed: bool = False
    span: Any = None  # OpenTelemetry's, if traces are on
    on_end: Callable[["Usage"], None] | None = None

    def note_admitted(self) -> None:
        self.admitted_at = self.admitted_at or time.time_ns()

    def note_output(self) -> None:
        self.first_token_at = self.first_token_at or time.time_ns()

    def note_chunk(self, token_ids: Sequence[int], details: Details | None) -> None:
        self.generated_tokens += len(token_ids)
        if details is not None:
            self.prompt_tokens += len(details.get("prompt_token_ids", ())) + len(details.get("encoder_token_ids", ()))
        if not self.first_token_at and (token_ids or (details and "data" in details)):
            self.note_output()

    def end(self, outcome: str, *, has_failed: bool = False) -> None:
        """Only the first call counts."""
        if not self.ended_at:
            self.ended_at, self.outcome, self.has_failed = time.time_ns(), outcome, has_failed
            if self.on_end is not None:
                self.on_end(self)

    def seconds_until(self, moment: int) -> float | None:
        return max(0, moment - self.arrived_at) / 1e9 if moment else None


class Histogram(msgspec.Struct):
    counts: list[int] = msgspec.field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    total: float = 0.0

    def observe(self, seconds: float | None) -> None:
        if seconds is not None:
            self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
            self.total += seconds


class Totals(msgspec.Struct):
    """Of one key's requests that have ended."""

    requests: int = 0
    failed_requests: int = 0
    limited_requests: int = 0  # not among the others, since they are usually sent again
    prompt_tokens: int = 0
    generated_tokens: int = 0
    queue_time: Histogram = msgspec.field(default_factory=Histogram)
    time_to_first_token: Histogram = msgspec.field(default_factory=Histogram)
    request_duration: Histogram = msgspec.field(default_factory=Histogram)

    def add(self, usage: Usage) -> None:
        if usage.outcome == "overloaded":
            self.limited_requests += 1
            return
        self.requests += 1
        self.failed_requests += usage.has_failed
        self.prompt_tokens += usage.prompt_tokens
        self.generated_tokens += usage.generated_tokens
        self.queue_time.observe(usage.seconds_until(usage.admitted_at))
        self.time_to_first_token.observe(usage.seconds_until(usage.first_token_at))
        if not usage.has_failed and usage.outcome != "abort":
            self.request_duration.observe(usage.seconds_until(usage.ended_at))
