"""One request's dealings with the caches: what it may skip, what it recalls, and what it leaves behind."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np

from scheduling.cache.blocks import BlockPool
from scheduling.cache.snapshots import ResumePoints, SnapshotPool
from scheduling.plan import CacheWrite, Plane
from scheduling.request import RequestState, RequestTable

StateBlocks = dict[tuple[int, Plane], int]  # blocks of the state cache, by a request's block index and a plane


@dataclass(eq=False)
class Prefix:
    request: RequestState
    table: RequestTable
    block_size: int
    kv_blocks: BlockPool
    state_blocks: BlockPool
    snapshots: SnapshotPool | None

    def __post_init__(self) -> None:
        request, size, pool = self.request, self.block_size, self.snapshots
        self.resume_points = ResumePoints(request, self.table, pool, size, self.hash) if pool else None
        self._hashes: list[bytes] = []
        self._extra_keys: dict[int, bytes] = {}  # by block
        for position, key in (*request.extra_keys, (0, b"weights %d" % request.weights_version)):
            start = request.run_around(position).start  # it shapes every position that sees this one
            index = start // size
            self._extra_keys[index] = self._extra_keys.get(index, b"") + blake2b(b"%d " % start + key).digest()
        self._num_published = 0
        self._pinned: StateBlocks = {}  # hits, until their rows are recalled
        self._filling: StateBlocks = {}  # written to, until the step that fills them has succeeded
        self._kept: dict[Plane, range] = {}  # the blocks whose rows go to the state cache
        if self.state_blocks.num_blocks:
            self._choose_kept_rows()

    def hash(self, index: int) -> bytes:
        """Covers everything that shaped block `index`, through the chain of its parents."""
        request, size = self.request, self.block_size
        while len(self._hashes) <= index:
            start = len(self._hashes) * size
            parent = self._hashes[-1] if self._hashes else bytes(16)
            tokens = array("q", request.token_ids[start : start + size]).tobytes()
            extra_keys = self._extra_keys.get(len(self._hashes), b"")
            self._hashes.append(blake2b(parent + tokens + extra_keys, digest_size=16).digest())
        return self._hashes[index]

    @property
    def num_skippable_blocks(self) -> int:
        """The last position is always computed, as is each one that still has to go through the LM head."""
        request = self.request
        limit = min(len(request.token_ids), int(self.table.end_position[request.slot])) - 1
        if request.num_scored_tokens < request.num_prompt_tokens:
            limit = max(request.origin, request.num_scored_tokens - 1)
        return limit // self.block_size

    def owed_planes(self, index: int) -> set[Plane]:
        start = index * self.block_size
        readers = [each for each in self.request.readers if self.table.owed(each, start, start + self.block_size)]
        return {plane for reader in readers for plane in reader.format.planes}

    def will_keep(self, index: int, planes: set[Plane]) -> bool:
        return all(index in self._kept.get(plane, ()) for plane in planes)

    def find(self) -> tuple[list[int], StateBlocks]:
        """The longest run of cached KV blocks from which every cache can resume, and the blocks of its owed rows."""
        blocks: list[int] = []
        states: StateBlocks = {}
        for index in range(self.num_skippable_blocks):
            if (block := self.kv_blocks.find(self.hash(index))) is None:
                break
            planes, found = self.owed_planes(index), {}
            for plane in planes:
                if (state_block := self.state_blocks.find((self.hash(index), plane))) is not None:
                    found[index, plane] = state_block
            if len(found) < len(planes):
                break
            blocks.append(block)
            states |= found
        if self.resume_points:
            blocks = blocks[: self.resume_points.longest(len(blocks))]
            states = {key: block for key, block in states.items() if key[0] < len(blocks)}
        return (blocks, states) if len(blocks) * self.block_size >= self.request.origin else ([], {})

    def take(self, blocks: Sequence[int], states: StateBlocks) -> int:
        """Hold what `find` found. Gives the position to go on from, which is the first to recall if there is one."""
        self.kv_blocks.share(blocks)
        self.state_blocks.share(states.values())
        self._pinned, self._num_published = states, len(blocks)
        if self.resume_points:
            self.resume_points.start(len(blocks))
        cached = len(blocks) * self.block_size
        owed = [self.table.owed(reader, 0, cached) for reader in self.request.readers]
        return min((positions[0] for positions in owed if positions), default=cached)

    def cache_rows(self, positions: np.ndarray, planes: Sequence[Plane]) -> np.ndarray:
        """`[planes, positions]`: where the state cache has these rows."""
        indices, offsets = np.divmod(positions, self.block_size)
        needed, which = np.unique(indices, return_inverse=True)
        blocks = np.array([[self._pinned[index, plane] for index in needed.tolist()] for plane in planes])
        return np.asarray(blocks[:, which] * self.block_size + offsets)

    def unpin(self) -> None:
        self.state_blocks.release(list(self._pinned.values()))
        self._pinned = {}

    def cache_writes(self, first_position: int, end_position: int, offset: int) -> Iterator[CacheWrite]:
        """Copies of a span's rows for the state cache, as far as it has room. A block may take several spans."""
        size, pool = self.block_size, self.state_blocks
        for index in range(first_position // size, -(-end_position // size)):
            start, stop = max(first_position, index * size), min(end_position, (index + 1) * size)
            for plane in (plane for plane, blocks in self._kept.items() if index in blocks):
                if start == index * size and pool.find((self.hash(index), plane)) is None and pool.can_allocate(1):
                    (self._filling[index, plane],) = pool.allocate(1)
                if (block := self._filling.get((index, plane))) is not None:
                    row = offset + start - first_position
                    yield CacheWrite(plane, row, block * size + start % size, stop - start)

    def publish(self, block_ids: np.ndarray, num_positions: int) -> None:
        """Offer the blocks that a collected step has filled. A step that fails must leave nothing behind."""
        # A stop in the middle of an accepted run leaves rows whose tokens the request never got.
        num_full = min(num_positions, len(self.request.token_ids)) // self.block_size
        for index in range(self._num_published, num_full):
            self.kv_blocks.publish(int(block_ids[index]), self.hash(index))
            for plane in self._kept if self._filling else ():
                if (block := self._filling.pop((index, plane), None)) is not None:
                    self.state_blocks.publish(block, (self.hash(index), plane))
                    self.state_blocks.release([block])
        self._num_published = max(self._num_published, num_full)
        if self.resume_points:
            self.resume_points.publish(num_full)

    def release(self) -> None:
        """Let go of all but pages. Steps run in order, so one in flight is done with a block before its next use."""
        self.unpin()
        self.state_blocks.release(list(self._filling.values()))
        self._filling = {}
        if self.resume_points:
            self.resume_points.release()

    def _choose_kept_rows(self) -> None:
        """Keep the prompt rows that the same request, sent again, would be owed for the blocks that it skips."""
        size, length = self.block_size, self.request.num_prompt_tokens
        stop = min(length // size * size, length - 1)
        for reader in self.request.readers:
            if positions := reader.positions_in(0, stop):
                own = range(positions[0] // size, positions[-1] // size + 1)
                for plane in reader.format.planes:
                    others = self._kept.get(plane, own)
                    self._kept[plane] = range(min(own.start, others.start), max(own.stop, others.stop))
