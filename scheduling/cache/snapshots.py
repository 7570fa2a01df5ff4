"""Copies of recurrent states, from which a later request can resume. A state holds only its last position."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scheduling.cache.blocks import BlockPool
from scheduling.capture import ENDLESS
from scheduling.plan import RecurrentCopy
from scheduling.request import RequestState, RequestTable


class RecurrentConfig(NamedTuple):
    """For a model that keeps more of a request's past than pages: a recurrent state, or a cache of its own."""

    bytes_per_request: int
    bytes_per_token: int
    snapshot_bytes: int  # the budget for all snapshots

    def size_at(self, num_positions: int) -> int:
        return self.bytes_per_request + self.bytes_per_token * num_positions

    def max_snapshots(self, block_size: int) -> int:
        return self.snapshot_bytes // max(1, self.size_at(block_size))


class SnapshotPool(BlockPool):
    """Each block is one snapshot, found by the hash of the KV block at whose end it was taken."""

    def __init__(self, config: RecurrentConfig, block_size: int, max_num_seqs: int) -> None:
        super().__init__(config.max_snapshots(block_size))
        self.used_bytes = 0
        self._config = config
        self._first_index = max_num_seqs
        self._sizes: dict[int, int] = {}
        self._copies: list[RecurrentCopy] = []

    def could_hold(self, num_positions: int) -> bool:
        return self._config.size_at(num_positions) <= self._config.snapshot_bytes

    def restore(self, snapshot: int | None, running_index: int) -> None:
        """Start a request from a snapshot that it holds, or from nothing. It may release the snapshot at once."""
        self._copies.append(RecurrentCopy(None if snapshot is None else self._first_index + snapshot, running_index))

    def save(self, running_index: int, num_positions: int) -> tuple[int, RecurrentCopy] | None:
        """A new snapshot, held, and the copy that fills it after the step. None if the others are all held."""
        size = self._config.size_at(num_positions)
        if self.used_bytes + size > self._config.snapshot_bytes + sum(self._sizes[each] for each in self._idle):
            return None
        while self.used_bytes + size > self._config.snapshot_bytes:
            self._empty.append(self._evict())
            self._forget(self._empty[-1])
        (snapshot,) = self.allocate(1)
        self._sizes[snapshot] = size
        self.used_bytes += size
        return snapshot, RecurrentCopy(running_index, self._first_index + snapshot)

    def release(self, blocks: Sequence[int]) -> None:
        super().release(blocks)
        for snapshot in blocks:
            if not self._holders[snapshot] and snapshot not in self._idle:
                self._forget(snapshot)

    def discard(self, index: int) -> None:
        """Have the runner free a state. One of a fixed size has its own memory for good."""
        if self._config.bytes_per_token:
            self._copies.append(RecurrentCopy(None, index))

    def take_copies(self) -> list[RecurrentCopy]:
        """Those to make before the next step, in order."""
        copies, self._copies = self._copies, []
        return copies

    def _forget(self, snapshot: int) -> None:
        self.used_bytes -= self._sizes.pop(snapshot)
        self.discard(self._first_index + snapshot)


@dataclass(eq=False)
class ResumePoints:
    """The snapshot that one request resumes from, and where it leaves its own.

    Lengths are in blocks. The scheduler ends a span at the table's `next_snapshot`, which this keeps.
    """

    request: RequestState
    table: RequestTable
    pool: SnapshotPool
    block_size: int
    hash_of: Callable[[int], bytes]

    def __post_init__(self) -> None:
        self._held: int | None = None  # until its first span is planned
        self._num_shared = 0
        self._wanted: set[int] = set()
        self._saving: dict[int, int] = {}  # by length, until the step that fills them has succeeded

    def longest(self, num_cached: int) -> int:
        """How many of these cached blocks the request can skip."""
        self._num_shared = num_cached
        return next((length for length in range(num_cached, 0, -1) if self._find(length) is not None), 0)

    def start(self, num_skipped: int) -> None:
        self._held = self._find(num_skipped) if num_skipped else None
        self.pool.share([] if self._held is None else [self._held])
        # Where this prompt leaves those before it, and where the same prompt or the next turn of a chat would resume.
        lengths = self._num_shared, (self.request.num_prompt_tokens - 1) // self.block_size
        self._wanted = {each for each in lengths if each > num_skipped and self._can_save_at(each * self.block_size)}
        self._note_next()

    def promise(self, length: int) -> bool:
        """Take a snapshot for a request that waits for this one, unless it is too late."""
        position, slot = length * self.block_size, self.request.slot
        reached = max(self.table.num_computed_tokens[slot], self.table.num_cached_tokens[slot])
        if position > reached and self._can_save_at(position):
            self._wanted.add(length)
            self._note_next()
        return length in self._wanted or length in self._saving

    def restore(self) -> None:
        """As its first span is planned."""
        self.pool.restore(self._held, int(self.table.running_index[self.request.slot]))
        self._release_held()

    def save(self) -> list[RecurrentCopy]:
        """As a span that ends at `next_snapshot` is planned."""
        self._wanted.remove(length := min(self._wanted))
        self._note_next()
        running_index = int(self.table.running_index[self.request.slot])
        if self._find(length) is not None or not (saved := self.pool.save(running_index, length * self.block_size)):
            return []
        self._saving[length], copy = saved
        return [copy]

    def publish(self, num_computed: int) -> None:
        if (snapshot := self._saving.pop(num_computed, None)) is not None:
            self.pool.publish(snapshot, self.hash_of(num_computed - 1))
            self.pool.release([snapshot])

    def release(self) -> None:
        self._release_held()
        self.pool.release(list(self._saving.values()))
        self.pool.discard(int(self.table.running_index[self.request.slot]))
        self._saving = {}

    def _can_save_at(self, position: int) -> bool:
        return self.pool.could_hold(position) and self.request.run_around(position).start == position

    def _find(self, length: int) -> int | None:
        return self.pool.find(self.hash_of(length - 1))

    def _release_held(self) -> None:
        self.pool.release([] if self._held is None else [self._held])
        self._held = None

    def _note_next(self) -> None:
        position = min(self._wanted) * self.block_size if self._wanted else ENDLESS
        self.table.next_snapshot[self.request.slot] = position
