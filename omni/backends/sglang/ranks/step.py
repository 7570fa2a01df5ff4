"""One of SGLang's steps as edits to make, taps to read and rows to cache."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from omni.backends.sglang.ranks.row_cache import RowCache
from omni.backends.sglang.relay_messages import Piece, Read
from omni.kernels.interface import BLOCK_SIZE
from omni.program.computation import Computation
from omni.program.executor import StepEdits
from omni.program.readout import Readout
from scheduling.plan import CacheWrite, Spans, Tap
from scheduling.table import starts_of

_RECALLED_AT_ONCE = 4096  # rows of one tap. Many requests that hit one long prefix would outgrow the device's memory


class Running:
    """A request, as the ranks know it."""

    def __init__(
        self, computation: Computation, reads: list[tuple[Readout, Sequence[int]]], hashes: list[bytes]
    ) -> None:
        self.request_id, self.computation, self.reads, self.hashes = computation.request_id, computation, reads, hashes
        self.watermark = 0  # no retraction moves it back, so no row is read twice

    def longest_prefix(self, cache: RowCache, limit: int) -> int:
        """That SGLang may skip: every row of it that is owed must be in the cache."""
        for readout, positions in self.reads:
            missing = cache.first_missing(self.hashes, readout.format.planes, _within(positions, self.watermark, limit))
            limit = limit if missing is None else missing
        return limit


class Span(NamedTuple):
    request: Running
    start: int
    stop: int
    num_retractions: int


@dataclass
class Gathering:
    """The rows that some readers of one format are owed, back to back."""

    index: int
    readout: Readout
    request_ids: list[str] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # of the batch
    cache_rows: list[np.ndarray] = field(default_factory=list)  # or else of the cache

    def __post_init__(self) -> None:
        self.is_summed = self.readout.format.pools and not self.readout.format.is_refined
        self.num_rows = 0

    def add(self, request_id: str, reader_index: int, count: int) -> Read:
        place = (len(self.counts), 1) if self.is_summed else (self.num_rows, count)
        self.request_ids.append(request_id)
        self.counts.append(count)
        self.num_rows += count
        return Read(reader_index, self.index, *place)

    def tap(self) -> Tap:
        nothing = np.zeros(0, np.int64)
        cache_rows = np.concatenate(self.cache_rows, axis=1) if self.cache_rows else None
        sum_indices = np.arange(len(self.counts)).repeat(self.counts) if self.is_summed else None
        return Tap(self.readout.format.key, nothing, nothing, np.array(self.rows, np.int64), cache_rows, sum_indices)


class Step:
    def __init__(self, spans: list[Span], cache: RowCache) -> None:
        self.spans, self._cache = spans, cache
        self.pieces: list[Piece] = []
        self.gatherings: list[Gathering] = []
        self.cache_writes: list[CacheWrite] = []
        self.errors: dict[str, str] = {}
        self._open: dict[tuple[int, bool], Gathering] = {}  # by format, and by whether it recalls
        starts, stops = np.array([(span.start, span.stop) for span in spans]).T
        self.batch = Spans(starts, starts, starts, stops, starts_of(stops - starts), stops > 0, 0 * starts)
        self.num_rows = int((stops - starts).sum())
        edited = {index: span.request.computation for index, span in enumerate(spans) if span.request.computation.edits}
        self.edits = StepEdits(self.batch, edited)
        with cache.step():
            for span in spans:  # first, so that no write takes the place of a row that is to be recalled
                while span.request.watermark < span.start:
                    self._recall(span)
            for span, offset in zip(spans, self.batch.offsets.tolist(), strict=True):
                self._compute(span, offset)
        self.taps = [each.tap() for each in self.gatherings]
        self.readouts = [each.readout for each in self.gatherings]

    def _recall(self, span: Span) -> None:
        request, start = span.request, span.request.watermark
        stop, reads = min(span.start, start + _RECALLED_AT_ONCE), []
        for index, (readout, positions) in enumerate(request.reads):
            if owed := _within(positions, start, stop):
                try:
                    cache_rows = self._cache.rows(request.hashes, readout.format.planes, owed)
                except LookupError as error:
                    self.errors[request.request_id] = str(error)
                    continue
                gathering = self._gathering(readout, recalls=True)
                gathering.cache_rows.append(cache_rows)
                reads.append(gathering.add(request.request_id, index, len(owed)))
        self.pieces.append(Piece(request.request_id, start, stop, span.num_retractions, reads, is_recalled=True))
        request.watermark = stop

    def _compute(self, span: Span, offset: int) -> None:
        request, start, stop, num_retractions = span
        reads = []
        for index, (readout, positions) in enumerate(request.reads):
            if owed := _within(positions, request.watermark, stop):
                gathering = self._gathering(readout, recalls=False)
                gathering.rows += [position + offset - start for position in owed]
                reads.append(gathering.add(request.request_id, index, len(owed)))
            if start < len(request.hashes) * BLOCK_SIZE:
                self.cache_writes += self._cache.writes(
                    request.hashes, readout.format.planes, positions, range(start, stop), offset
                )
        self.pieces.append(Piece(request.request_id, start, stop, num_retractions, reads))
        request.watermark = max(request.watermark, stop)

    def _gathering(self, readout: Readout, *, recalls: bool) -> Gathering:
        found = self._open.get(key := (readout.format.key, recalls))
        if found is None or (recalls and found.num_rows >= _RECALLED_AT_ONCE):
            found = self._open[key] = Gathering(len(self.gatherings), readout)
            self.gatherings.append(found)
        return found


def _within(positions: Sequence[int], start: int, stop: int) -> Sequence[int]:
    return positions[bisect_left(positions, start) : bisect_left(positions, stop)]
