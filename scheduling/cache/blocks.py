"""The blocks of a paged cache: who holds each, and which finished ones can be found by hash."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders = [0] * num_blocks
        # A stack, so that a lightly loaded server keeps touching the same memory.
        self._empty = list(reversed(range(num_blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, held by no one, least recently used first
        self._by_hash: dict[Hashable, int] = {}
        self._hash_of: dict[int, Hashable] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def num_held(self) -> int:
        return self.num_blocks - self.num_free

    @property
    def num_filled(self) -> int:
        return self.num_blocks - len(self._empty)

    def find(self, block_hash: Hashable) -> int | None:
        return self._by_hash.get(block_hash)

    def can_allocate(self, count: int, shared: Sequence[int] = ()) -> bool:
        return count + sum(map(self._idle.__contains__, shared)) <= self.num_free

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._idle.pop(block, None)

    def allocate(self, count: int) -> list[int]:
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        self.share(blocks)
        return blocks

    def publish(self, block: int, block_hash: Hashable) -> None:
        """Make a full block findable, unless another already has the same contents."""
        if block_hash not in self._by_hash:
            self._by_hash[block_hash] = block
            self._hash_of[block] = block_hash

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: a sequence's tail is useless without its head, so it should be evicted sooner.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_hash[self._hash_of.pop(block)]
        return block


class BlockTables:
    """A row for each running request: the blocks that hold its positions, in order."""

    def __init__(self, num_rows: int) -> None:
        self.lengths = np.zeros(num_rows, np.int64)
        self._blocks = np.zeros((num_rows, 1), np.int32)
        self._free_rows = list(reversed(range(num_rows)))

    def __getitem__(self, row: int) -> np.ndarray:
        return self._blocks[row, : self.lengths.item(row)]

    def open(self) -> int:
        return self._free_rows.pop()

    def extend(self, row: int, blocks: Sequence[int]) -> None:
        start = self.lengths.item(row)
        stop = start + len(blocks)
        if stop > self._blocks.shape[1]:
            self._blocks = np.pad(self._blocks, ((0, 0), (0, stop)))
        self._blocks[row, start:stop], self.lengths[row] = blocks, stop

    def close(self, row: int) -> list[int]:
        """Gives the blocks that it held."""
        blocks: list[int] = self[row].tolist()
        self.lengths[row] = 0
        self._free_rows.append(row)
        return blocks

    def copy_of(self, rows: np.ndarray) -> np.ndarray:
        """Past its length, a row holds blocks of no meaning."""
        return self._blocks[rows, : max(self.lengths[rows].tolist(), default=1)]
