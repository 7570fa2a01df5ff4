"""One consumer of one request: the watermark that makes each position arrive exactly once."""

import sys
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from scheduling.capture import Capture, Layer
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
        self._project = capture.project if capture else None
        self._pools = capture is not None and capture.pool is not None
        self.row_bytes = 0 if self._pools else row_bytes
        self.lossless = lossless
        self._num_claimed = 0
        self._num_received = 0
        self._reserved_bytes = 0
        self._sum: np.ndarray | None = None
        self._held: Output | None = None

    def owed(self, start: int, stop: int) -> Sequence[int]:
        """The unclaimed positions in `start..stop`."""
        low = self._count_below(start, self._num_claimed)
        return self._positions[low : self._count_below(stop, low)]

    def _count_below(self, stop: int, low: int) -> int:
        positions = self._positions
        distance = stop - positions[low] if low < len(positions) else 0
        if distance <= 1:  # as in every decode step
            return low + (distance == 1)
        return bisect_left(positions, stop, low + 1, min(len(positions), low + distance))

    def affordable(self, stop: int) -> int:
        """How far toward position `stop` this reader's credit lets the request run; 0 if it has none."""
        if self.channel is None or not self.lossless:
            return stop
        num_rows = self.channel.credit(self.row_bytes)
        if not num_rows:
            self.channel.note_blocked()
            return 0
        first_unpaid = self._num_claimed + num_rows
        if self.row_bytes and first_unpaid < stop and first_unpaid < len(self._positions):
            return min(stop, self._positions[first_unpaid])
        return stop

    def is_blocked(self) -> bool:
        return not self.affordable(sys.maxsize)

    def claim(self, stop: int) -> Tap | None:
        """Move the watermark to position `stop`, and reserve the bytes of the rows that it passes."""
        first = self._num_claimed
        self._num_claimed = end = self._count_below(stop, first)
        if end == first:
            return None
        dropped = 0
        if self.channel is not None and self.row_bytes:
            if not self.lossless:
                dropped = max(0, end - first - self.channel.credit(self.row_bytes))
            self.reserve((end - first - dropped) * self.row_bytes)
        return Tap(self._positions[first + dropped : end], self.layers, self._project, self._pools, self.lens, dropped)

    def receive(self, tap: Tap, rows: np.ndarray | None, output: Output) -> None:
        """Put a claim's rows in `output`."""
        self._num_received += tap.dropped + len(tap.positions)
        output.dropped = tap.dropped
        if rows is None:
            return
        if self._pools:
            self._sum = rows.copy() if self._sum is None else self._sum + rows
            if self._num_received == len(self._positions):
                self.receive_pooled(output)
        else:
            self.reserve(-len(tap.positions) * self.row_bytes)
            output.positions, output.rows = tap.positions, rows.copy()

    def receive_pooled(self, output: Output) -> None:
        """Put the mean of the rows so far, if there is one, in `output`."""
        if self._sum is not None:
            output.positions = [self._positions[self._num_received - 1]]
            output.rows, self._sum = self._sum / np.float32(self._num_received), None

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
        self.closed, self.channel, self._positions, self._held = True, None, (), None

    def reserve(self, num_bytes: int) -> None:
        if self.channel is not None:
            self._reserved_bytes += num_bytes
            self.channel.charge(num_bytes)
