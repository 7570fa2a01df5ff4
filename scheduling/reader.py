"""One consumer of one request: the watermark that makes each position arrive exactly once."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from scheduling.capture import ENDLESS, Capture, Layer
from scheduling.outbox import Channel
from scheduling.output import Output
from scheduling.tap import Tap


class Reader:
    """Rows are claimed when their span is scheduled, and received when its step is collected.

    Claims only move forward, so the rows that a preempted request computes again are claimed by no one.
    """

    def __init__(
        self,
        capture: Capture | None = None,
        layers: tuple[Layer, ...] = (),
        positions: Sequence[int] = (),
        *,
        channel: Channel | None = None,
        row_bytes: int = 0,
        lossless: bool = True,
    ) -> None:
        self.layers = layers
        self.channel = channel
        self.include_last = capture is not None and capture.include_last
        self.lens = capture.lens if capture else None
        self.closed = False
        self._positions = positions
        self._num_positions = len(positions)
        self._project = capture.project if capture else None
        self._pools = capture is not None and capture.pool is not None
        self.row_bytes = 0 if self._pools else row_bytes
        self.lossless = lossless
        self._num_claimed = 0
        self._watermark = positions[0] if positions else ENDLESS  # the first unclaimed position
        self._num_pooled = 0
        self._reserved_bytes = 0
        self._sum: np.ndarray | None = None
        self._held: Output | None = None

    def owed(self, start: int, stop: int) -> Sequence[int]:
        """The unclaimed positions in `start..stop`."""
        low = self._count_below(start, self._num_claimed)
        return self._positions[low : self._count_below(stop, low)]

    def _count_below(self, stop: int, low: int) -> int:
        if low == self._num_positions:
            return low
        # Positions are distinct, which bounds the search: most readers' have no end.
        high = min(self._num_positions, low + max(0, stop - self._positions[low]))
        return bisect_left(self._positions, stop, low, high)

    def affordable(self, stop: int) -> int:
        """How far toward position `stop` this reader's credit lets the request run; 0 if it has none."""
        if self.channel is None or not self.lossless:
            return stop
        num_rows = self.channel.credit(self.row_bytes)
        if not num_rows:
            self.channel.note_blocked()
            return 0
        if self._watermark + num_rows >= stop or not self.row_bytes:
            return stop
        first_unpaid = self._num_claimed + num_rows
        return min(stop, self._positions[first_unpaid]) if first_unpaid < self._num_positions else stop

    def is_blocked(self) -> bool:
        return not self.affordable(ENDLESS)

    def claim(self, stop: int) -> Tap | None:
        """Move the watermark to position `stop`, and reserve the bytes of the rows that it passes."""
        if stop <= self._watermark:
            return None
        first = self._num_claimed
        positions: Sequence[int]
        if stop == self._watermark + 1:  # as in every decode step
            end, positions = first + 1, [self._watermark]
        else:
            end = self._count_below(stop, first)
            positions = self._positions[first:end]
        self._num_claimed = end
        self._watermark = self._positions[end] if end < self._num_positions else ENDLESS
        dropped = 0
        if self.row_bytes and self.channel is not None:
            if not self.lossless:
                dropped = max(0, end - first - self.channel.credit(self.row_bytes))
                positions = positions[dropped:]
            self.reserve((end - first - dropped) * self.row_bytes)
        return Tap(positions, self.layers, self._project, self._pools, self.lens, dropped)

    def receive(self, tap: Tap, rows: np.ndarray | None, output: Output) -> None:
        """Put a claim's rows in `output`."""
        output.dropped = tap.dropped
        if rows is None:
            return
        if self._pools:
            self._num_pooled += len(tap.positions)
            self._sum = rows.copy() if self._sum is None else self._sum + rows
            if self._num_pooled == self._num_positions:
                self.receive_pooled(output)
        else:
            self.reserve(-len(tap.positions) * self.row_bytes)
            output.positions, output.rows = tap.positions, rows.copy()

    def receive_pooled(self, output: Output) -> None:
        """Put the mean of the rows so far, if there is one, in `output`."""
        if self._sum is not None:
            output.positions = [self._positions[self._num_pooled - 1]]
            output.rows, self._sum = self._sum / np.float32(self._num_pooled), None

    def release(self, output: Output) -> Output | None:
        """What to publish now. A lossy reader with no credit gets its tokens later, in one piece."""
        if self._held is not None:
            output.absorb(self._held)
            self._held = None
        if output.finish_reason or output.rows is not None:
            return output
        if not self.lossless and self.channel is not None and not self.channel.credit(self.row_bytes):
            self._held = output
            return None
        return output if output.token_ids or output.prompt_logprobs or output.dropped else None

    def close(self) -> None:
        self.reserve(-self._reserved_bytes)
        self.closed, self.channel, self._held = True, None, None
        self._num_positions, self._watermark = self._num_claimed, ENDLESS

    def reserve(self, num_bytes: int) -> None:
        if self.channel is not None:
            self._reserved_bytes += num_bytes
            self.channel.charge(num_bytes)
