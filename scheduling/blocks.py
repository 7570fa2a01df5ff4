"""The pages of the KV cache: who holds each, and which finished ones can be found by hash."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders = [0] * num_blocks
        # A stack, so that a lightly loaded server keeps touching the same memory.
        self._empty = list(reversed(range(num_blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, held by no one, least recently used first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    def find(self, block_hash: bytes) -> int | None:
        return self._by_hash.get(block_hash)

    def can_allocate(self, count: int, shared: Sequence[int] = ()) -> bool:
        return count + sum(block in self._idle for block in shared) <= self.num_free

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._idle.pop(block, None)

    def allocate(self, count: int) -> list[int]:
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        self.share(blocks)
        return blocks

    def publish(self, block: int, block_hash: bytes) -> None:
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
