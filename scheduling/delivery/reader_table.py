"""The watermarks that make each position arrive exactly once, and the credit that paces them."""

from itertools import pairwise

import msgspec
import numpy as np

from scheduling.capture import ENDLESS
from scheduling.delivery.credit import CreditTable
from scheduling.delivery.reader import Reader, RowFormat
from scheduling.plan import Spans, Tap
from scheduling.table import Flags, Ints, Table, indices_of, ranges, starts_of


class Claims(msgspec.Struct):
    """What a step promised: one element for each open reader of each span. Each becomes a chunk, if there is news."""

    spans: Spans
    reader_slots: np.ndarray
    serials: np.ndarray
    span_indices: np.ndarray
    positions: np.ndarray  # of all the claims, back to back
    owners: np.ndarray  # for each of those, its claim
    counts: np.ndarray
    num_dropped: np.ndarray  # the first positions, which a lossy reader had no credit for
    taps: list[Tap] = []  # one for each format, even if it has no rows
    formats: list[RowFormat] = []
    array_indices: list[int] = []  # a claim's tap, and where its rows begin in what that reads
    row_starts: list[int] = []

    def to_read(self) -> list[tuple[Tap, RowFormat]]:
        """The taps that have rows."""
        pairs = zip(self.taps, self.formats, strict=True)
        return [(tap, row_format) for tap, row_format in pairs if len(tap.positions)]

    def share_recalled_rows(self) -> None:
        """Claims on the same rows of the state cache get the same rows of their tap. So a prefix is sent once."""
        counts = (self.counts - self.num_dropped).tolist()
        for tap_index, tap in enumerate(self.taps):
            if tap.cache_rows is None or tap.sum_indices is not None:
                continue
            num_fresh, kept = len(tap.rows), list[int]()  # of the recalled rows, which follow the fresh ones
            starts: dict[tuple[int, bytes], int] = {}
            for claim in indices_of(np.equal(self.array_indices, tap_index)):
                if (first := self.row_starts[claim] - num_fresh) < 0:
                    continue
                key = counts[claim], tap.cache_rows[:, first : first + counts[claim]].tobytes()
                if key not in starts:
                    starts[key] = num_fresh + len(kept)
                    kept += range(first, first + counts[claim])
                self.row_starts[claim] = starts[key]
            read = np.concatenate([np.arange(num_fresh), np.add(kept, num_fresh)])
            tap.positions, tap.span_indices = tap.positions[read], tap.span_indices[read]
            tap.cache_rows = tap.cache_rows[:, kept]


class ReaderTable(Table):
    """Rows are claimed when their span is scheduled, and received when its step is collected.

    A watermark only moves forward, so the rows that a preempted request computes again are claimed by no one. It
    passes a guessed token's row only once the guess is accepted.

    Methods take pairs: the slot of a reader, and the index of its request's span.
    """

    watermark: Ints  # the first position that may still be owed
    stop_position: Ints  # none is owed from here on
    has_gaps: Flags  # whether only some of the positions between those two are owed
    format_key: Ints
    row_bytes: Ints
    reserved_bytes: Ints  # for rows that are claimed and not yet received
    window: Ints  # its channel's slot in the credit table
    is_lossless: Flags
    is_plain: Flags
    feeds_gate: Flags

    def __init__(self, credit: CreditTable) -> None:
        super().__init__()
        self._credit = credit

    def add(self, reader: Reader) -> None:
        first, stop = (reader.positions[0], reader.positions[-1] + 1) if reader.positions else (0, 0)
        reader.slot = self.insert(
            reader,
            watermark=min(first, ENDLESS),
            stop_position=min(stop, ENDLESS),
            has_gaps=stop - first > len(reader.positions),
            format_key=reader.format.key,
            row_bytes=reader.format.row_bytes,
            window=reader.channel.window.slot,
            is_lossless=reader.lossless,
            is_plain=reader.is_plain,
            feeds_gate=reader.feeds_gate,
        )

    def remove(self, reader: Reader) -> None:
        self.reserve(reader, -int(self.reserved_bytes[reader.slot]))
        self.delete(reader.slot)
        reader.closed = True

    def reserve(self, reader: Reader, num_bytes: int) -> None:
        self.reserved_bytes[reader.slot] += num_bytes
        reader.channel.charge(num_bytes)

    def owed(self, reader: Reader) -> range:
        """The range of which the reader's positions are still unclaimed."""
        return range(0) if reader.closed else range(self.watermark[reader.slot], self.stop_position[reader.slot])

    def affordable(self, slots: np.ndarray, spans: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far toward `stops` credit lets each span run, and which spans have a reader with no credit at all."""
        is_blocked, row_bytes = np.zeros(len(stops), bool), self.row_bytes[slots]
        watermarks, wanted = self._unclaimed(slots, stops[spans])
        if self._credit.covers(self.window[slots], int((wanted + 1) @ row_bytes) + 1):
            return stops, is_blocked
        lossless = self.is_lossless[slots]
        slots, spans, row_bytes, watermarks = (each[lossless] for each in (slots, spans, row_bytes, watermarks))
        stops, windows = stops.copy(), self.window[slots]

        def cut_to(num_rows: np.ndarray) -> np.ndarray:
            is_short = (num_rows < self._unclaimed(slots, stops[spans])[1]) & (row_bytes > 0)
            np.minimum.at(stops, spans[is_short], (watermarks + num_rows)[is_short])
            return self._unclaimed(slots, stops[spans])[1]

        # First each reader alone, so that what a blocked request wants is not held against the others.
        alone = self._credit.affordable_rows(windows, row_bytes)
        for reader in self.member[slots[alone == 0]]:
            reader.channel.note_blocked()
        is_blocked[spans[alone == 0]] = True
        stops[is_blocked] = 0
        cut_to(self._credit.affordable_rows(windows, row_bytes, cut_to(alone)))
        return stops, is_blocked

    def claim(self, slots: np.ndarray, span_indices: np.ndarray, spans: Spans) -> Claims:
        """Move the watermarks over the spans, reserve the bytes of the rows that they pass, and say what to read."""
        order = self.format_key[slots].argsort(kind="stable")
        slots, span_indices = slots[order], span_indices[order]
        ends = spans.end_positions[span_indices]
        certain_ends = ends - spans.num_guesses[span_indices]
        positions, counts = self._pass_positions(slots, ends, certain_ends)
        num_dropped = self._reserve_rows(slots, counts)

        owners = np.arange(len(slots)).repeat(counts)
        claims = Claims(spans, slots, self.serial[slots], span_indices, positions, owners, counts, num_dropped)
        if len(slots):
            self._add_taps(claims, certain_ends)
        return claims

    def receive(self, claims: Claims, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Settle claims whose spans turned out to end at `ends`.

        Gives which readers are still open, and how many of the positions that each one claimed stand.
        """
        is_open = self.serial[claims.reader_slots] == claims.serials
        limits = np.minimum(ends[claims.span_indices], self.stop_position[claims.reader_slots])
        counts = np.bincount(claims.owners[claims.positions < limits[claims.owners]], minlength=len(limits))
        slots = claims.reader_slots[is_open]
        self.watermark[slots] = np.maximum(self.watermark[slots], limits[is_open])
        self._reserve(slots, (claims.num_dropped - claims.counts)[is_open])
        return is_open, counts

    def _add_taps(self, claims: Claims, certain_ends: np.ndarray) -> None:
        """One for each run of claims that have the same format."""
        spans, positions, owners = claims.spans, claims.positions, claims.owners
        if np.count_nonzero(claims.num_dropped):
            is_read = np.arange(len(owners)) >= (starts_of(claims.counts) + claims.num_dropped)[owners]
            positions, owners = positions[is_read], owners[is_read]
        span_indices = claims.span_indices[owners]
        rows = positions + (spans.offsets - spans.first_positions)[span_indices]
        keys, row_starts = self.format_key[claims.reader_slots], starts_of(claims.counts - claims.num_dropped)
        changes = [index + 1 for index in indices_of(keys[1:] != keys[:-1])]
        for first, stop in pairwise([0, *changes, len(keys)]):
            part = slice(row_starts[first], row_starts[stop] if stop < len(keys) else None)
            row_format = self.member[claims.reader_slots[first]].format
            tap = Tap(row_format.key, positions[part], span_indices[part], rows[part])
            starts = row_starts[first:stop] - part.start
            if row_format.pools and not row_format.is_refined and len(tap.positions):
                # A guessed token's row is summed with no other, since it may be rejected.
                begins_sum = tap.positions >= certain_ends[owners[part]]
                begins_sum |= np.diff(owners[part], prepend=-1) != 0
                tap.sum_indices = begins_sum.cumsum() - 1
                starts = np.append(tap.sum_indices, 0)[starts]
            claims.array_indices += [len(claims.taps)] * len(starts)
            claims.row_starts += starts.tolist()
            claims.taps.append(tap)
            claims.formats.append(row_format)

    def _unclaimed(self, slots: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each watermark, and the most positions that can be owed from there up to `stops`."""
        watermarks = self.watermark[slots]
        return watermarks, np.maximum(np.minimum(stops, self.stop_position[slots]) - watermarks, 0)

    def _pass_positions(
        self, slots: np.ndarray, ends: np.ndarray, certain_ends: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The positions owed before `ends`, back to back, and how many each reader has."""
        firsts, counts = self._unclaimed(slots, ends)
        self.watermark[slots] = np.maximum(firsts, certain_ends)
        listed = {}
        for index in indices_of(self.has_gaps[slots] & (counts > 0)):
            reader, first = self.member[slots[index]], firsts[index]
            listed[index] = reader.positions_in(first, first + counts[index])
            counts[index] = len(listed[index])
            self.watermark[reader.slot] = reader.first_position_from(self.watermark[reader.slot])
        positions = ranges(firsts, counts)
        for (index, own), start in zip(listed.items(), starts_of(counts)[list(listed)] if listed else (), strict=True):
            positions[start : start + counts[index]] = own
        return positions, counts

    def _reserve_rows(self, slots: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Gives how many rows each reader loses: a lossy one takes only the latest that it has credit for."""
        kept = counts * self.is_lossless[slots]
        self._reserve(slots, kept)
        if np.count_nonzero(is_lossy := kept < counts):
            lossy, wanted = slots[is_lossy], counts[is_lossy]
            granted = self._credit.affordable_rows(self.window[lossy], self.row_bytes[lossy], wanted)
            kept[is_lossy] = np.where(self.row_bytes[lossy] > 0, np.minimum(wanted, granted), wanted)
            self._reserve(lossy, kept[is_lossy])
        return np.asarray(counts - kept)

    def _reserve(self, slots: np.ndarray, num_rows: np.ndarray) -> None:
        num_bytes = num_rows * self.row_bytes[slots]
        self.reserved_bytes[slots] += num_bytes
        self._credit.charge(self.window[slots], num_bytes)
