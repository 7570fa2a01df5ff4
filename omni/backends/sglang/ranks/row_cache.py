"""Which rows of earlier prompts the state cache holds. Every rank comes to the same answers."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b

import numpy as np

from omni.kernels.interface import BLOCK_SIZE
from scheduling.cache.blocks import BlockPool
from scheduling.plan import CacheWrite, Plane


def block_hashes(token_ids: Sequence[int], salt: str | None) -> list[bytes]:
    """Of each whole block. They are our own, so they hold however SGLang moves, shares or evicts its KV slots."""
    digest, hashes = blake2b(repr(salt).encode(), digest_size=16), []
    for stop in range(BLOCK_SIZE, len(token_ids) + 1, BLOCK_SIZE):
        digest.update(array("q", token_ids[stop - BLOCK_SIZE : stop]))
        hashes.append(digest.digest())
    return hashes


class RowCache:
    """Nothing is pinned: SGLang matches a prefix and runs its step with no other step in between."""

    def __init__(self, num_blocks: int) -> None:
        self.blocks = BlockPool(num_blocks)
        self._num_rows = [0] * num_blocks  # that each block has been filled with
        self._held: list[int] = []

    def first_missing(self, hashes: list[bytes], planes: Sequence[Plane], positions: Sequence[int]) -> int | None:
        """The first of these positions that lacks one of these planes."""
        at = 0
        while at < len(positions):
            index = positions[at] // BLOCK_SIZE
            blocks = [self.blocks.find((each, plane)) for each in hashes[index : index + 1] for plane in planes]
            num_rows = min((0 if block is None else self._num_rows[block] for block in blocks), default=0)
            at = bisect_left(positions, index * BLOCK_SIZE + num_rows, at)
            if num_rows < BLOCK_SIZE and at < len(positions) and positions[at] // BLOCK_SIZE == index:
                return positions[at]
        return None

    @contextmanager
    def step(self) -> Iterator[None]:
        """No block that a step reads or writes is given to another of its requests."""
        try:
            yield
        finally:
            self.blocks.release(self._held)
            self._held = []

    def rows(self, hashes: list[bytes], planes: Sequence[Plane], positions: Sequence[int]) -> np.ndarray:
        """`[planes, positions]`: where the cache has them."""
        if (missing := self.first_missing(hashes, planes, positions)) is not None:
            raise LookupError(f"SGLang skipped position {missing}, whose row is in no cache")
        indices, offsets = np.divmod(positions, BLOCK_SIZE)
        needed, which = np.unique(indices, return_inverse=True)
        blocks = np.array([[self.blocks.find((hashes[index], plane)) for plane in planes] for index in needed.tolist()])
        self._hold(blocks.ravel().tolist())
        return np.asarray(blocks.T[:, which] * BLOCK_SIZE + offsets)

    def writes(
        self, hashes: list[bytes], planes: Sequence[Plane], positions: Sequence[int], span: range, offset: int
    ) -> Iterator[CacheWrite]:
        """Copies of a span's rows in the blocks that have any of `positions`. A block may take several spans."""
        for index in range(span.start // BLOCK_SIZE, min(-(-span.stop // BLOCK_SIZE), len(hashes))):
            first = index * BLOCK_SIZE
            is_read = bisect_left(positions, first) < bisect_left(positions, first + BLOCK_SIZE)
            for plane in planes if is_read else ():
                if (block := self.blocks.find((hashes[index], plane))) is not None:
                    self._hold([block])
                elif span.start <= first and self.blocks.num_free:
                    self._held += self.blocks.allocate(1)
                    self._num_rows[block := self._held[-1]] = 0
                    self.blocks.publish(block, (hashes[index], plane))
                else:
                    continue
                start, stop = first + self._num_rows[block], min(span.stop, first + BLOCK_SIZE)
                if span.start <= start < stop:
                    self._num_rows[block] = stop - first
                    yield CacheWrite(
                        plane, offset + start - span.start, block * BLOCK_SIZE + start - first, stop - start
                    )

    def forget(self, writes: Sequence[CacheWrite]) -> None:
        """They were never made."""
        for write in writes:
            self._num_rows[write.cache_row // BLOCK_SIZE] = 0

    def _hold(self, blocks: list[int]) -> None:
        self.blocks.share(blocks)
        self._held += blocks
