"""Byte credits, and the chunks that wait for acknowledgement."""

import time
from collections.abc import Callable, Iterator
from typing import Any

# Credit is handed out in whole rows, so the total can be exhausted a little below its limit.
_FULL_FRACTION = 0.9
# A consumer that acknowledged something this recently is reading, not stalled.
STALL_SECONDS = 2.0


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.wanted = 0  # by a request that can start only once its whole output fits


class Channel:
    """One stream to one consumer. Its bytes count against its window, its client's share and the server's total."""

    def __init__(self, window_bytes: int, share: Budget, total: Budget, clock: Callable[[], float]) -> None:
        self.used = 0
        self.next_seq = 0
        self.idle_since = clock()  # when it was last acknowledged, or last had nothing to acknowledge
        self.blocked_since: float | None = None  # when it began to hold a request back
        self.window_bytes = window_bytes
        self.share = share
        self.total = total
        self._clock = clock
        self._unacknowledged: list[Any] = []
        self._sizes: list[int] = []  # of each
        self._waiters: list[Callable[[], None]] = []

    def credit(self, row_bytes: int) -> int:
        """How many more rows fit. An empty window admits one, so no reader depends on another to make progress."""
        share, total = self.share, self.total
        free = self.window_bytes - self.used
        if share.limit - share.used < free:
            free = share.limit - share.used
        if total.limit - total.used < free:
            free = total.limit - total.used
        num_rows = free // (row_bytes or 1)
        return num_rows if num_rows > 0 else int(not self.used)

    def charge(self, num_bytes: int) -> None:
        self.used += num_bytes
        self.share.used += num_bytes
        self.total.used += num_bytes

    def note_blocked(self) -> None:
        if self.blocked_since is None:
            self.blocked_since = self._clock()

    def when_credited(self, wake: Callable[[], None]) -> None:
        """Call `wake` once, at the next acknowledgement or when the channel closes."""
        self._waiters.append(wake)

    def put(self, chunk: Any, num_bytes: int) -> bool:
        """Keep the chunk numbered `next_seq` until it is acknowledged. True if half of some limit is now used."""
        if not self._unacknowledged:
            self.idle_since = self._clock()
        self._unacknowledged.append(chunk)
        self._sizes.append(num_bytes)
        self.next_seq += 1
        self.charge(num_bytes)
        share, total = self.share, self.total
        return 2 * self.used > self.window_bytes or 2 * share.used > share.limit or 2 * total.used > total.limit

    @property
    def num_unacknowledged(self) -> int:
        return len(self._unacknowledged)

    def acknowledge(self, num_chunks: int) -> None:
        """The consumer is done with its first `num_chunks`. Saying so twice is harmless."""
        kept = self._unacknowledged
        newly = min(len(kept), num_chunks - (self.next_seq - len(kept)))
        if newly > 0:
            self.charge(-sum(self._sizes[:newly]))
            del kept[:newly], self._sizes[:newly]
            self.idle_since, self.blocked_since = self._clock(), None
            self._wake()

    def chunks_from(self, seq: int) -> list[Any] | None:
        """The chunks to send again after a broken connection, or None if some are no longer held."""
        skipped = seq - (self.next_seq - len(self._unacknowledged))
        if not 0 <= skipped <= len(self._unacknowledged):
            return None
        return self._unacknowledged[skipped:]

    def discard(self) -> None:
        self.acknowledge(self.next_seq)
        self._wake()

    def _wake(self) -> None:
        if self._waiters:
            waiters, self._waiters = self._waiters, []
            for wake in waiters:
                wake()


class Outbox:
    """Every open channel, under one total."""

    def __init__(self, window_bytes: int, total_bytes: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._window_bytes = window_bytes
        self._total = Budget(total_bytes)
        self._clock = clock
        self._channels: set[Channel] = set()

    @property
    def buffered_bytes(self) -> int:
        return self._total.used

    @property
    def is_full(self) -> bool:
        return self._total.used >= _FULL_FRACTION * self._total.limit

    def new_share(self) -> Budget:
        """One client's share: half of the total, so that no client can exhaust it alone."""
        return Budget(self._total.limit // 2)

    def open(self, share: Budget) -> Channel:
        channel = Channel(self._window_bytes, share, self._total, self._clock)
        self._channels.add(channel)
        return channel

    def close(self, channel: Channel) -> None:
        """Close its readers first: their reservations are theirs to give back."""
        self._channels.remove(channel)
        channel.discard()

    def evictions(self) -> Iterator[Channel]:
        """While the total is full, the channel stalled longest. The caller fails and closes each."""
        if self._needs_room():
            cutoff = self._clock() - STALL_SECONDS
            stalled = [each for each in self._channels if each.num_unacknowledged and each.idle_since <= cutoff]
            for channel in sorted(stalled, key=lambda each: each.idle_since):
                if self._needs_room() and channel in self._channels:
                    yield channel

    def _needs_room(self) -> bool:
        return self.is_full or self._total.used + self._total.wanted > self._total.limit
