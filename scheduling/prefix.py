"""One request's dealings with the two caches: what it may skip, what it replays, and what it leaves behind."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np

from scheduling.batch import Span
from scheduling.blocks import BlockPool
from scheduling.capture import Layer
from scheduling.request import Request
from scheduling.state_cache import Key, StateCache
from scheduling.tap import Tap


class Prefix:
    def __init__(self, request: Request, block_size: int, blocks: BlockPool, states: StateCache) -> None:
        self._request = request
        self._block_size = block_size
        self._blocks = blocks
        self._states = states
        self._hashes: list[bytes] = []
        self._marks: dict[int, bytes] = {}  # by block
        for position, digest in request.marks:
            index = position // block_size
            self._marks[index] = self._marks.get(index, b"") + blake2b(b"%d " % position + digest).digest()
        self._num_published = 0
        self.pinned: list[Key] = []  # rows that were hit, and are not yet claimed by every reader
        self._kept_layers: tuple[Layer, ...] = ()
        self._kept_blocks = range(0)
        self._partial: tuple[int, np.ndarray] | None = None  # a kept block's first position, and its rows so far
        if states.limit_bytes:
            self._choose_kept_rows()

    def hash(self, index: int) -> bytes:
        """Covers everything that shaped block `index`, through the chain of its parents."""
        request, size = self._request, self._block_size
        while len(self._hashes) <= index:
            start = len(self._hashes) * size
            parent = self._hashes[-1] if self._hashes else bytes(16)
            tokens = array("q", request.token_ids[start : start + size]).tobytes()
            marks = self._marks.get(len(self._hashes), b"")
            self._hashes.append(blake2b(parent + tokens + marks, digest_size=16).digest())
        return self._hashes[index]

    @property
    def num_skippable_blocks(self) -> int:
        """The last position is always computed, as is each one that still has to go through the LM head."""
        request = self._request
        limit = min(len(request.token_ids), request.end_position) - 1
        if request.num_scored_tokens < request.num_prompt_tokens:
            limit = request.num_scored_tokens - 1
        for reader in request.readers:
            if reader.lens and (owed := reader.owed(0, limit)):
                limit = owed[0]
        return limit // self._block_size

    def owed_layers(self, index: int) -> set[Layer]:
        start = index * self._block_size
        readers = [reader for reader in self._request.readers if reader.owed(start, start + self._block_size)]
        return {layer for reader in readers for layer in reader.layers}

    def will_keep(self, index: int, layers: set[Layer]) -> bool:
        return not layers or (index in self._kept_blocks and layers.issubset(self._kept_layers))

    def find(self) -> tuple[list[int], list[Key]]:
        """The longest run of cached blocks whose owed rows are cached too, and those rows."""
        blocks: list[int] = []
        keys: list[Key] = []
        for index in range(self.num_skippable_blocks):
            block_hash = self.hash(index)
            block = self._blocks.find(block_hash)
            if block is None:
                break
            needed = [(block_hash, layer) for layer in self.owed_layers(index)]
            if not all(key in self._states for key in needed):
                break
            blocks.append(block)
            keys += needed
        return blocks, keys

    def take(self, blocks: Sequence[int], keys: list[Key]) -> None:
        self._blocks.share(blocks)
        self._states.pin(keys)
        self.pinned = keys
        self._num_published = len(blocks)

    def replay(self, tap: Tap | None) -> Tap | None:
        """Fill a claim on skipped positions from the pinned rows."""
        if tap is not None and tap.positions:
            indices, offsets = np.divmod(tap.positions, self._block_size)
            needed, slots = np.unique(indices, return_inverse=True)
            rows = slots * self._block_size + offsets
            hashes = [self._hashes[index] for index in needed]
            blocks = np.concatenate([self._states[each, layer] for layer in tap.layers for each in hashes])
            tap.cached = tap.reduce(blocks.reshape(len(tap.layers), -1, blocks.shape[1]).take(rows, axis=1))
        return tap

    def unpin(self) -> None:
        # Last first, so that a prefix's head outlives its tail.
        self._states.unpin(reversed(self.pinned))
        self.pinned = []

    def tap_for_cache(self, span: Span) -> Tap | None:
        stop = min(span.end_position, self._kept_blocks.stop * self._block_size)
        start = max(span.first_position, self._kept_blocks.start * self._block_size)
        return Tap(range(start, stop), self._kept_layers) if start < stop else None

    def keep(self, start: int, rows: np.ndarray) -> None:
        """Store the whole blocks among `rows`, which begin at position `start`; hold the rest for the next span."""
        size = self._block_size
        if self._partial is not None and self._partial[0] + self._partial[1].shape[1] == start:
            start, rows = self._partial[0], np.concatenate([self._partial[1], rows], axis=1)
        offset = -start % size
        while offset + size <= rows.shape[1]:
            block_hash = self.hash((start + offset) // size)
            for layer, block in zip(self._kept_layers, rows[:, offset : offset + size], strict=True):
                self._states.put((block_hash, layer), block)
            offset += size
        self._partial = (start + offset, rows[:, offset:].copy()) if offset < rows.shape[1] else None

    def publish(self, num_positions: int) -> None:
        """Offer the blocks that a collected step has filled. A step that fails must leave nothing behind."""
        block_ids = self._request.block_ids
        while self._num_published < min(num_positions // self._block_size, len(block_ids)):
            self._blocks.publish(block_ids[self._num_published], self.hash(self._num_published))
            self._num_published += 1

    def _choose_kept_rows(self) -> None:
        """Keep the prompt rows that the same request, sent again, would be owed for the blocks that it skips."""
        size, length = self._block_size, self._request.num_prompt_tokens
        stop = min(length // size * size, length - 1)
        readers = [reader for reader in self._request.readers if not reader.lens]
        owed = [(reader, positions) for reader in readers if (positions := reader.owed(0, stop))]
        if owed:
            self._kept_layers = tuple(dict.fromkeys(layer for reader, _ in owed for layer in reader.layers))
            first, last = min(positions[0] for _, positions in owed), max(positions[-1] for _, positions in owed)
            self._kept_blocks = range(first // size, last // size + 1)
