"""The rows of sites that stay on the device, in planes: those that one step keeps, and the state cache."""

import math
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from omni.program.device import Array, Device
from omni.program.readout import Readout
from omni.program.sites import Site
from scheduling.plan import CacheWrite, Plan, Plane, Tap

_FEW_PLANES = 4  # to copy so few whole is quicker than to pick out their rows


class Reading(Protocol):
    """What a step reads of its batch, as a `Plan` says."""

    taps: list[Tap]
    cache_writes: list[CacheWrite]

    @property
    def num_rows(self) -> int: ...


class Store:
    """Some of a batch's rows of some planes, back to back in one array, so that one gather reads any of them."""

    def __init__(
        self,
        device: Device,
        planes: Collection[Plane],
        num_rows: int,
        memory: Array,
        is_kept: np.ndarray | None = None,
        *,
        is_reused: bool = False,
    ) -> None:
        """`is_kept` is `[planes, num_rows]`, or None to keep them all. `memory` has a row for each that is kept."""
        self._device, self._is_reused, self._num_rows = device, is_reused, num_rows
        self._indices = {plane: index for index, plane in enumerate(planes)}
        self._is_kept = is_kept
        self._memory = memory
        self._written: set[str] = set()
        self.sites: dict[str, list[Plane]] = {}
        for plane in self._indices:
            self.sites.setdefault(plane[0], []).append(plane)

    @cached_property
    def _places(self) -> np.ndarray:
        shape = len(self._indices), self._num_rows
        return (np.arange(math.prod(shape)) if self._is_kept is None else self._is_kept.cumsum() - 1).reshape(shape)

    @classmethod
    def of_whole_sites(cls, device: Device, sites: Iterable[Site], num_rows: int, memory: Array) -> Self:
        planes = [plane for site in sites for plane in site.planes(memory.shape[1])]
        return cls(device, planes, num_rows, memory, is_reused=True)

    def rows_of(self, site: Site, count: int) -> Array:
        """The batch's first rows of a site that is kept whole. For a layer, it is a view."""
        starts = [self._places[self._indices[plane], 0] for plane in self.sites[site.name]]
        pieces = [self._memory[start : start + count] for start in starts]
        return (pieces[0] if len(pieces) == 1 else self._device.xp.concatenate(pieces, axis=1))[:, : site.width]

    def write(self, site: str, rows: Array, first_row: int = 0) -> None:
        """Keep what is wanted of a site's rows of the batch, from `first_row` on."""
        plane_width = self._memory.shape[1]
        self._written.add(site)
        for plane in self.sites.get(site, ()):
            index, first, piece = self._indices[plane], first_row, rows
            if rows.shape[1] > plane_width:
                piece = rows[:, plane[1] * plane_width : (plane[1] + 1) * plane_width]
            if self._is_kept is not None:
                if not len(kept := self._is_kept[index, first : first + len(rows)].nonzero()[0]):
                    continue
                first, piece = first + kept[0], piece if len(kept) == len(rows) else self._device.take(piece, kept)
            start, (count, width) = self._place_of(plane, int(first)), piece.shape
            target = self._memory[start : start + count]
            self._device.copy(target if width == plane_width else target[:, :width], piece)

    def read(self, planes: Sequence[Plane], rows: np.ndarray) -> Array:
        """`[planes, rows, plane width]`, which nothing will write again. It is no copy if it is all that is kept."""
        indices, memory = list(map(self._index_of, planes)), self._memory
        is_all = indices == list(range(len(self._indices))) and len(indices) * len(rows) == memory.shape[0]
        if self._is_reused or not is_all or np.count_nonzero(rows[1:] <= rows[:-1]):
            memory = self._device.take(memory, self._places[np.array(indices)[:, None], rows].ravel())
        return memory.reshape(len(indices), len(rows), memory.shape[1])

    def copy_into(self, cache: Array, writes: Sequence[CacheWrite]) -> None:
        runs = [(write.cache_row, self._place_of(write.plane, write.row), write.num_rows) for write in writes]
        self._device.copy_runs(cache, self._memory, runs)

    def _place_of(self, plane: Plane, row: int) -> int:
        index = self._index_of(plane)
        return index * self._num_rows + row if self._is_kept is None else self._places.item(index, row)

    def _index_of(self, plane: Plane) -> int:
        if plane[0] not in self._written:  # its memory holds whatever an earlier step left there
            raise RuntimeError(f"the model never reached the site {plane[0]!r}")
        return self._indices[plane]


class StateCache:
    """Rows of cached prefixes. It makes each step's `Store`, and reads the step's taps from the two."""

    def __init__(self, device: Device, num_rows: int, plane_width: int, dtype: Any) -> None:
        self._device = device
        self._rows = device.empty((num_rows, plane_width), dtype)

    def store_for(self, plan: Reading, readouts: Sequence[Readout], whole: Sequence[Plane] = ()) -> Store:
        """One that keeps what the plan reads or caches, and every row of the `whole` planes."""
        complete, wanted = set(whole), dict[Plane, list[np.ndarray | slice]]()
        for tap, readout in zip(plan.taps, readouts, strict=True):
            for plane in readout.format.planes if len(tap.rows) else ():
                wanted.setdefault(plane, []).append(tap.rows)
            if 0 < plan.num_rows <= len(tap.rows):  # or several readers want the same rows, and then a few are spare
                complete.update(readout.format.planes)
        for write in plan.cache_writes:
            if write.plane not in complete:
                wanted.setdefault(write.plane, []).append(slice(write.row, write.row + write.num_rows))
        wanted |= {plane: [slice(None)] for plane in (*whole, *complete)}
        is_kept, num_kept = None, len(wanted) * plan.num_rows
        if len(wanted) > max(_FEW_PLANES, len(complete)):
            is_kept = np.zeros((len(wanted), plan.num_rows), bool)
            for flags, parts in zip(is_kept, wanted.values(), strict=True):
                for rows in parts:
                    flags[rows] = True
            num_kept = int(np.count_nonzero(is_kept))
        memory = self._device.empty((num_kept, self._rows.shape[1]), self._rows.dtype)
        return Store(self._device, wanted, plan.num_rows, memory, is_kept)

    def read(self, store: Store, tap: Tap, readout: Readout) -> Array:
        """What the tap's readers are owed, in an array that nothing will write again."""
        if tap.cache_rows is None:
            planes = store.read(readout.format.planes, tap.rows)
        else:  # gathered with room for the step's own rows, since to join the two would copy a whole prefix again
            places = np.pad(tap.cache_rows, ((0, 0), (len(tap.rows), 0)))
            planes = self._device.take(self._rows, places.ravel()).reshape(*places.shape, -1)
            if len(tap.rows):
                self._device.copy(planes[:, : len(tap.rows)], store.read(readout.format.planes, tap.rows))
        return readout.run(self._device, planes, tap.sum_indices)

    def write(self, store: Store, writes: Sequence[CacheWrite]) -> None:
        if writes:
            store.copy_into(self._rows, writes)


def readouts_of(plan: Plan, computations: np.ndarray) -> list[Readout]:
    """Of each tap. `computations` are those of the plan's spans."""
    return [computations[tap.span_indices[0]].readouts[tap.format_key] for tap in plan.taps]
