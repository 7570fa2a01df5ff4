"""Numbers each stream's chunks, and keeps them until they are acknowledged."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scheduling.delivery.chunks import ChunkBatch
from scheduling.delivery.credit import ByteLimit, CreditTable
from scheduling.table import indices_of

# Credit is handed out in whole rows, so the total can be exhausted a little below its limit.
_FULL_FRACTION = 0.9
# A consumer that acknowledged something this recently is reading, not stalled.
STALL_SECONDS = 2.0
_SLACK_BYTES = 1 << 20  # of acknowledged chunks, which are not worth a search


class _SentBatch(NamedTuple):
    chunks: ChunkBatch
    columns: np.ndarray  # for each chunk: its window's slot and serial, its number in that stream, and its size


class Channel:
    """One stream to one consumer. Its bytes count against its window, its client's share and the server's total."""

    def __init__(self, outbox: "Outbox", share: ByteLimit) -> None:
        self.window, self.share, self.total = ByteLimit(outbox.credit, outbox.window_bytes), share, outbox.total
        self.slot = self.window.slot
        outbox.credit.charged[self.slot] = self.slot, share.slot, self.total.slot
        self.next_seq = 0
        self.ended = False  # nothing more will be sent, though some of it may be unacknowledged
        self.unacknowledged: list[int] = []  # the size of each such chunk
        self.idle_since = outbox.clock()  # when it was last acknowledged, or last had nothing to acknowledge
        self.blocked_since: float | None = None  # when it began to hold a request back
        self._outbox = outbox
        self._waiters: list[Callable[[], None]] = []
        outbox.channels.add(self)

    @property
    def num_acknowledged(self) -> int:
        return self.next_seq - len(self.unacknowledged)

    def is_stalled(self, now: float) -> bool:
        return bool(self.unacknowledged) and self.idle_since <= now - STALL_SECONDS

    def has_room(self, num_bytes: int) -> bool:
        return not self.window.used or min(self.window.free, self.share.free, self.total.free) >= max(num_bytes, 1)

    def charge(self, num_bytes: int) -> None:
        for limit in (self.window, self.share, self.total):
            limit.table.free[limit.slot] -= num_bytes

    def note_blocked(self) -> None:
        if self.blocked_since is None:
            self.blocked_since = self._outbox.clock()

    def when_credited(self, wake: Callable[[], None]) -> None:
        """Call `wake` once, at the next acknowledgement or when the channel closes."""
        self._waiters.append(wake)

    def acknowledge(self, num_chunks: int) -> None:
        """The consumer is done with its first `num_chunks`. Saying so twice is harmless."""
        if sizes := self.unacknowledged[: max(0, num_chunks - self.num_acknowledged)]:
            del self.unacknowledged[: len(sizes)]
            self.charge(-sum(sizes))
            self._outbox.credit.num_acknowledged[self.slot] = self.num_acknowledged
            self.idle_since, self.blocked_since = self._outbox.clock(), None
            self._wake()

    def close(self) -> None:
        """Close its readers first: their reservations are theirs to give back."""
        self._outbox.channels.remove(self)
        self.acknowledge(self.next_seq)
        self._wake()
        self.window.close()

    def _wake(self) -> None:
        while self._waiters:
            self._waiters.pop()()


class Outbox:
    """Every open channel, under one total."""

    def __init__(
        self,
        window_bytes: int,
        total_bytes: int,
        clock: Callable[[], float] = time.monotonic,
        credit: CreditTable | None = None,
    ) -> None:
        self.credit = CreditTable() if credit is None else credit
        self.window_bytes = window_bytes
        self.total = ByteLimit(self.credit, total_bytes)
        self.share_bytes = total_bytes // 2  # so that no client can exhaust the total alone
        self.clock = clock
        self.num_bytes_put = 0
        self.channels: set[Channel] = set()
        self._sent: list[_SentBatch] = []
        self._held_bytes = 0

    @property
    def is_full(self) -> bool:
        return self.total.used >= _FULL_FRACTION * self.total.limit

    def new_share(self) -> ByteLimit:
        return ByteLimit(self.credit, self.share_bytes)

    def put(self, channels: Sequence[Channel], chunks: ChunkBatch) -> tuple[list[int], list[bool]]:
        """Keep one client's chunks. Gives each one's number, and whether its credit is now running low."""
        self.compact()
        sizes, now, seqs = chunks.sizes(), self.clock(), []
        for channel, size in zip(channels, sizes, strict=True):
            if not channel.unacknowledged:
                channel.idle_since = now
            channel.unacknowledged.append(size)
            seqs.append(channel.next_seq)
            channel.next_seq += 1
        windows, num_bytes = np.array([channel.slot for channel in channels]), sum(sizes)
        columns = np.array([windows, self.credit.serial[windows], seqs, sizes])
        self._sent.append(_SentBatch(chunks, columns))
        self.credit.charge(windows, columns[-1])
        self.num_bytes_put += num_bytes
        self._held_bytes += num_bytes
        return seqs, self.credit.is_half_used(windows).tolist()

    def resend(self, first_seqs: dict[Channel, int]) -> Iterator[tuple[Channel, int, ChunkBatch]]:
        """After a broken connection: each channel's chunks from the given number on, one by one."""
        by_slot, firsts = {channel.slot: channel for channel in first_seqs}, np.full(len(self.credit.serial), np.inf)
        firsts[list(by_slot)] = list(first_seqs.values())
        for chunks, (windows, serials, seqs, _) in self._sent if first_seqs else ():
            for index in indices_of((self.credit.serial[windows] == serials) & (seqs >= firsts[windows])):
                yield by_slot[windows[index]], int(seqs[index]), chunks.take([index])

    def compact(self) -> None:
        """Let go of acknowledged chunks once they are most of what is held, so that a search costs little a chunk."""
        if self._held_bytes <= 2 * self.total.used + _SLACK_BYTES:
            return
        windows, serials, seqs, sizes = np.concatenate([each.columns for each in self._sent], axis=1)
        is_kept = (self.credit.serial[windows] == serials) & (seqs >= self.credit.num_acknowledged[windows])
        sent, self._sent, self._held_bytes, start = self._sent, [], int(sizes @ is_kept), 0
        for chunks, columns in sent:
            kept, start = indices_of(is_kept[start : start + len(chunks)]), start + len(chunks)
            if kept:  # a batch's chunks share their arrays, so one stalled stream would keep all of them in memory
                remaining = chunks if len(kept) == len(chunks) else chunks.take(kept)
                self._sent.append(_SentBatch(remaining, columns[:, kept]))

    def evictions(self) -> Iterator[Channel]:
        """While the total is full, the channel stalled longest. The caller fails and closes each."""
        if self._needs_room():
            now = self.clock()
            stalled = [each for each in self.channels if each.is_stalled(now)]
            for channel in sorted(stalled, key=lambda each: each.idle_since):
                if self._needs_room() and channel in self.channels:
                    yield channel

    def _needs_room(self) -> bool:
        return self.is_full or self.total.wanted > self.total.free
