"""What a reader's rows are computed by, after the forward pass, from fresh and cached rows alike."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from hashlib import blake2b
from typing import Any

import numpy as np

from omni.program.device import HOST, Array, Device
from omni.program.formula import Formula, ScanStates
from omni.program.model_operations import Rows
from omni.program.sites import Site
from scheduling.delivery.outbox import Channel
from scheduling.delivery.reader import NO_ROWS, Reader, Refiner, RowFormat

Filter = Callable[[int], bool]  # whether a position is wanted, which may depend on the tokens up to it


class Readout:
    """Its formulas' rows are stacked, or lie side by side if their widths differ.

    If any formula scans, the device computes only what comes before the scans, and each reader does the rest.
    """

    def __init__(
        self,
        formulas: Sequence[Formula] = (),
        plane_width: int = 0,
        dtype: np.dtype | None = None,
        *,
        pools: bool = False,
        is_linear: bool = True,
        refuses_nan: bool = False,
        is_filtered: bool = False,
        takes_means: bool = False,
    ) -> None:
        """Without a `dtype`, the rows are not for a client, and so share their read with no client's.

        If it `is_filtered`, each reader chooses among the rows that were read, and only then are they pooled.
        If it `takes_means`, its formulas run on each reader's mean, all of whose rows must be in one step.
        """
        self.formulas = formulas
        self.options = {"pools": pools, "is_linear": is_linear, "refuses_nan": refuses_nan, "is_filtered": is_filtered}
        self.options["takes_means"] = takes_means
        is_linear = is_linear and not is_filtered
        self.scans = any(each.scans for each in formulas)
        self._sums_first = is_linear
        self._on_device = [each.halves[0] if self.scans else each for each in formulas]
        self._on_host = [each.halves[1] for each in formulas if self.scans]
        self.sites: list[Site] = [site for each in self._on_device for site in each.sites]
        self.uses_head = any(each.uses_head for each in formulas)
        # Of one position. If pooled rows are summed first, the formulas see only a few.
        self.cost = 0 if pools and is_linear else sum(each.cost for each in (*self._on_device, *self._on_host))
        self.num_calls = sum(each.num_calls for each in (*self._on_device, *self._on_host))
        # Credit bounds the rows that a reader is sent, and not those that are pooled or scanned first.
        is_unsent = self.scans or (pools and not is_linear)
        self._num_unsent_planes = sum(each.width for each in self._on_device) // plane_width if is_unsent else 0
        self.format, self._depth = NO_ROWS, 0
        if formulas:
            widths = [each.width for each in formulas for _ in range(each.depth)]
            is_stacked = len(set(widths)) == 1
            depth, width = (len(widths), widths[0]) if is_stacked else (1, sum(widths))
            self._depth = depth
            identity = dtype and dtype.name, self.options, [each.digest for each in formulas]
            self.format = RowFormat(
                key=int.from_bytes(blake2b(repr(identity).encode(), digest_size=7).digest()),
                planes=tuple(plane for site in self.sites for plane in site.planes(plane_width)),
                depth=1 if self.scans else depth,
                no_rows=None if dtype is None else np.empty((depth, 0, width), dtype),
                pools=pools,
                widths=None if is_stacked else widths,
                is_refined=self.scans or is_filtered,
                refuses_nan=refuses_nan,
            )

    @cached_property
    def num_extra_planes(self) -> int:
        """The memory that a row takes beyond the layers'."""
        layers = {site.name for site in self.sites if site.layer is not None}
        return self._num_unsent_planes + sum(name not in layers for name, _ in self.format.planes)

    def reader(
        self, channel: Channel, positions: Sequence[int], keeps: Filter | None = None, origin: int = 0, **options: Any
    ) -> Reader:
        """A scan needs every position up to the last that is wanted."""
        refine: Refiner | None = None
        if self.scans and positions:
            refine, positions = _Scanner(self._on_host, self._depth, positions), range(origin, positions[-1] + 1)
        if keeps is not None:
            refine = partial(_filtered, keeps, refine)
        return Reader(channel, self.format, positions, origin=origin, refine=refine, **options)

    def run(self, device: Device, planes: Array, sum_indices: np.ndarray | None = None) -> Array:
        """From `[planes, rows, plane width]` to `[depth, rows, width]`."""
        if sum_indices is not None and self._sums_first:
            planes = device.sum_runs(planes, sum_indices)
            if self.options["takes_means"]:  # a reader takes what it gets for a sum, and divides it
                counts = device.upload(np.bincount(sum_indices).astype(np.float32)[:, None])
                return self.run(device, planes / counts) * counts
        match self._on_device:
            case [only] if isinstance(only.operations[-1], Rows) and only.width == planes.shape[2]:
                rows = planes  # as for most captures
            case _:
                rows = device.from_calculator(self._compute(device.calculator, device.to_calculator(planes)))
        return rows if sum_indices is None or self._sums_first else device.sum_runs(rows, sum_indices)

    def _compute(self, device: Device, planes: Array) -> Array:
        (_, num_rows, plane_width), start, results = planes.shape, 0, []
        for formula in self._on_device:
            given = {}
            for index, read in formula.reads.items():
                stop = start + formula.depth * len(read.sites[0].planes(plane_width))
                by_site = planes[start:stop].reshape(formula.depth, -1, num_rows, plane_width)
                given[index] = by_site.swapaxes(1, 2).reshape(formula.depth * num_rows, -1)[:, : read.sites[0].width]
                start = stop
            results.append(formula.run(device, given).reshape(formula.depth, num_rows, -1))
        if self.format.widths or self.scans:
            return device.xp.concatenate([rows for result in results for rows in result], axis=1)[None]
        return device.xp.concatenate(results)  # even of one, which may be a view of wider planes


def deepest_layer(readouts: Iterable[Readout], num_layers: int) -> int | None:
    """That any of them reads, if a request that predicts nothing can skip the blocks after it."""
    deepest = max((site.depth for readout in readouts for site in readout.sites), default=num_layers)
    return deepest if deepest < num_layers else None


def _filtered(
    keeps: Filter, scan: Refiner | None, positions: Sequence[int], rows: np.ndarray
) -> tuple[list[int], np.ndarray]:
    positions, rows = (positions, rows) if scan is None else scan(positions, rows)
    kept = [index for index, position in enumerate(positions) if keeps(position)]
    return [positions[index] for index in kept], rows.take(kept, axis=1)


class _Scanner:
    """One reader's `Refiner`. It is given each of a request's positions once, in order."""

    def __init__(self, formulas: Sequence[Formula], depth: int, wanted: Sequence[int]) -> None:
        self._formulas, self._depth = formulas, depth
        self._states: list[ScanStates] = [{} for _ in formulas]
        self._wanted = wanted if isinstance(wanted, range) else frozenset(wanted)

    def __call__(self, positions: Sequence[int], rows: np.ndarray) -> tuple[list[int], np.ndarray]:
        start, results = 0, []
        for formula, states in zip(self._formulas, self._states, strict=True):
            own = rows[0, :, start : (start := start + formula.sites[0].width)]
            results.append(formula.run(HOST, {0: own}, states))
        kept = [index for index, position in enumerate(positions) if position in self._wanted]
        joined = np.concatenate(results, axis=1)[kept]
        by_site = joined.reshape(len(kept), self._depth, joined.shape[1] // self._depth).swapaxes(0, 1)
        return [positions[index] for index in kept], np.ascontiguousarray(by_site)
