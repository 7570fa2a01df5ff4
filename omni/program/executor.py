"""Runs one step's programs. The model shows it each site, and goes on from the rows that it gives back."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from omni.program.computation import Computation
from omni.program.device import Array, Device
from omni.program.operations import VectorEdit
from omni.program.program import Program
from omni.program.sites import layer_site
from omni.program.store import Store
from scheduling.plan import Spans

Editor = Callable[[Array, int], None]  # changes, in place, a site's rows of the batch from the given one on


class EarlyExit(Exception):
    """No one needs a deeper layer."""


class Executor:
    def __init__(self, store: Store, editors: Mapping[str, Editor], last_layer: int | None = None) -> None:
        self.edited = editors
        self.sites = {*store.sites, *editors}
        self._store = store
        self._last_site = None if last_layer is None else layer_site(last_layer)

    def visit(self, site: str, rows: Array, first_row: int = 0) -> Array:
        if site in self.edited:
            self.edited[site](rows, first_row)
        self._store.write(site, rows, first_row)
        if site == self._last_site:
            raise EarlyExit
        return rows


class _Part(NamedTuple):
    """What one edit does in one step."""

    program: Program
    rows: np.ndarray  # of the batch, ascending
    num_earlier: int  # of the edit's positions, before those

    def within(self, rows: range) -> "_Part":
        if rows.start <= self.rows[0] and self.rows[-1] < rows.stop:
            return self
        low, high = self.rows.searchsorted([rows.start, rows.stop]).tolist()
        return _Part(self.program, self.rows[low:high], self.num_earlier + low)


class StepEdits:
    """A step's edits by site, in rounds: each request's nth edit there comes before anyone's next."""

    def __init__(self, batch: Spans, computations: Mapping[int, Computation]) -> None:
        """`computations` are by span, and need hold only those that have edits."""
        self._rounds: dict[str, dict[int, list[_Part]]] = defaultdict(lambda: defaultdict(list))
        for index, computation in computations.items():
            first, end, offset = batch.bounds(index)
            num_before: Counter[str] = Counter()
            for edit in computation.edits:
                low, high = bisect_left(edit.positions, first), bisect_left(edit.positions, end)
                if low < high and (site := edit.program.written):
                    rows = np.array(edit.positions[low:high]) + (offset - first)
                    self._rounds[site.name][num_before[site.name]].append(_Part(edit.program, rows, low))
                    num_before[site.name] += 1
        self.sites = frozenset(self._rounds)

    def at(self, site: str, rows: range) -> Iterator[tuple[np.ndarray, Program | VectorEdit]]:
        """What changes which of these rows, in order. All the vector edits of a round are one."""
        for listed in self._rounds[site].values():  # a round is always met after the one before it
            parts = [part for each in listed if len((part := each.within(rows)).rows)]
            yield from ((part.rows, part.program) for part in parts if not part.program.vector_edit)
            if fused := [(part, edit) for part in parts if (edit := part.program.vector_edit)]:
                yield np.concatenate([part.rows for part, _ in fused]), _joined(fused)

    def editors(self, device: Device) -> dict[str, Editor]:
        return {site: partial(self._apply, device, site) for site in self.sites}

    def _apply(self, device: Device, site: str, rows: Array, first_row: int) -> None:
        edited = device.floats(rows)  # so that a 16-bit model rounds once
        for own, change in self.at(site, range(first_row, first_row + len(rows))):
            before = device.take(edited, own - first_row)
            after = change.run(device, [before]) if isinstance(change, Program) else change.run(device, before)
            device.put(edited, own - first_row, after)
        device.copy(rows, edited)


def _joined(parts: Sequence[tuple[_Part, VectorEdit]]) -> VectorEdit:
    """Its memory follows the vectors, and not the rows that they change."""
    vectors, spared, choices, num_vectors = [], [], [], 0
    for part, edit in parts:
        count = len(part.rows)
        own = edit.vectors if len(edit.vectors) == 1 else edit.vectors[part.num_earlier : part.num_earlier + count]
        vectors.append(own)
        spared.append(np.broadcast_to(np.float32(0) if edit.spared is None else edit.spared, own.shape))
        choices.append(num_vectors + np.arange(count) % len(own))
        num_vectors += len(own)
    weights = np.concatenate([edit.weights for _, edit in parts]).repeat(list(map(len, choices)), axis=0)
    any_spares = any(edit.spared is not None for _, edit in parts)
    all_spared = np.concatenate(spared) if any_spares else None
    return VectorEdit((0,), np.concatenate(vectors), weights, all_spared, np.concatenate(choices))
