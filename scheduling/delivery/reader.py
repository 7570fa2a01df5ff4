"""One consumer of one request. What changes on every step is in the `ReaderTable`."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, cast

import numpy as np

from scheduling.capture import ENDLESS
from scheduling.delivery.chunks import POSITION_BYTES, ChunkBatch, Details
from scheduling.delivery.outbox import Channel
from scheduling.plan import Plane


class RowFormat(NamedTuple):
    """All that scheduling knows of what a reader's rows are. Readers of one format share one read of the batch."""

    key: int = 0  # by which a runner knows how to compute them
    planes: tuple[Plane, ...] = ()  # that they are computed from
    depth: int = 0  # of the arrays that are read
    no_rows: np.ndarray | None = None  # of the shape and dtype to deliver. If None, rows go as they come
    pools: bool = False
    widths: list[int] | None = None  # of the sites, if they differ and so lie side by side
    is_refined: bool = False  # then nothing is summed on the device, and each reader's `Refiner` makes its rows
    refuses_nan: bool = False

    @property
    def row_bytes(self) -> int:
        """To reserve for each position."""
        if self.no_rows is None or self.pools:
            return 0
        return len(self.no_rows) * self.no_rows.shape[2] * self.no_rows.itemsize + POSITION_BYTES


NO_ROWS = RowFormat()

# Takes a reader's positions and what was read of them, each once and in order. Gives those to deliver, and their rows.
Refiner = Callable[[Sequence[int], np.ndarray], tuple[list[int], np.ndarray]]


@dataclass(eq=False)
class Reader:
    channel: Channel
    format: RowFormat = NO_ROWS
    positions: Sequence[int] = ()  # ascending
    _: KW_ONLY
    origin: int = 0  # the position that its consumer knows as 0
    include_last: bool = False
    lossless: bool = True
    opening: Details | None = None  # for its first chunk
    watched_id: str | None = None  # a watcher's, for every chunk
    feeds_gate: bool = False  # then its rows go to its request's `Gate`, and never leave the server
    refine: Refiner | None = None

    def __post_init__(self) -> None:
        if self.format.widths:
            self.opening = Details(**self.opening or {}, widths=self.format.widths)
        self.slot = -1
        self.closed = False
        self._sum: np.ndarray | None = None
        self._num_pooled = self._last_pooled = 0
        self._held: tuple[list[int], str, Details] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether its next chunk is right as the arrays give it, with no call to the methods below."""
        is_special = self.opening or self.format.pools or self.refine or self.watched_id is not None or self.feeds_gate
        return self.lossless and not (is_special or self.origin)

    def is_blocked(self) -> bool:
        return self.lossless and not self.closed and not self.channel.has_room(self.format.row_bytes)

    def positions_in(self, start: int, stop: int) -> Sequence[int]:
        return self.positions[bisect_left(self.positions, start) : bisect_left(self.positions, stop)]

    def first_position_from(self, start: int) -> int:
        index = bisect_left(self.positions, start)
        return min(self.positions[index], ENDLESS) if index < len(self.positions) else ENDLESS

    def empty_chunk(self) -> ChunkBatch:
        """With no more than what a first chunk must carry."""
        opening, self.opening = self.opening, None
        return ChunkBatch([[]], [""], [[]], [0], [0], [self.format.no_rows], {0: opening} if opening else {})

    def pool(self, chunks: ChunkBatch, index: int, num_sums: int, *, is_last: bool) -> None:
        """Take partial sums in place of its chunk's rows. Once no more can come, the chunk gets the mean."""
        if (sums := chunks.rows(index)) is not None and num_sums:
            self._num_pooled += len(chunks.positions[index])
            self._last_pooled = chunks.positions[index][-1]
            self._sum = sums[:, :num_sums].sum(axis=1, keepdims=True) + (0 if self._sum is None else self._sum)
        if self._sum is not None and (is_last or self._last_pooled == self.positions[-1]):
            mean, self._sum = self._sum / np.float32(self._num_pooled), None
            chunks.set_rows(index, [self._last_pooled], mean)
        else:
            chunks.set_rows(index, [], self.format.no_rows)

    def complete(self, chunks: ChunkBatch, index: int, details: Details) -> bool:
        """Give its chunk the details. False if nothing goes out, as to a lossy reader that has no credit."""
        if self._held is not None:
            (token_ids, text, earlier), self._held = self._held, None
            chunks.token_ids[index] = token_ids + chunks.token_ids[index]
            chunks.texts[index] = text + chunks.texts[index]
            details = _joined(earlier, details)
        if not ("finish_reason" in details or chunks.positions[index]):
            if not self.lossless and not self.channel.has_room(self.format.row_bytes):
                self._held = chunks.token_ids[index], chunks.texts[index], details
                return False
            if not (chunks.token_ids[index] or details):
                return False
        if self.origin:
            chunks.positions[index] = [position - self.origin for position in chunks.positions[index]]
        if self.opening:
            details, self.opening = details | self.opening, None
        if self.watched_id is not None:
            details["watched_id"] = self.watched_id
        if details:
            chunks.details[index] = details
        return True


def _joined(earlier: Details, later: Details) -> Details:
    """But for sound, whatever two chunks can both have is a list, a text or a count, and so can be added."""
    joined = {**earlier, **later}
    for name in (earlier.keys() & later.keys()) - {"data", "sample_rate"}:
        joined[name] = earlier[name] + later[name]  # type: ignore[literal-required]
    if "data" in earlier and "data" in later:
        joined["data"] = {name: np.concatenate([each, later["data"][name]]) for name, each in earlier["data"].items()}
    return cast(Details, joined)
