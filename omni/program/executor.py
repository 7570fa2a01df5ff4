"""Runs one step's edits. The model shows it each site, and goes on from the rows that it gives back."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from omni.program.computation import Computation
from omni.program.device import Array, Device
from omni.program.formula import Formula
from omni.program.model_operations import VectorEdit
from omni.program.sites import LOGITS, Site, layer_site, visited_as
from omni.program.store import Store
from scheduling.plan import Spans

Editor = Callable[[Array, int], None]  # changes, in place, a site's rows of the batch from the given one on

_MAX_STACKED = 2**16  # values of one request's small constants, copied for each of its rows


class EarlyExit(Exception):
    """No one needs a deeper layer."""


class MissedSiteError(RuntimeError):
    """An edit reads a site that the model passed by."""


class Executor:
    """A visit has two stages, `steered(site)` and the site itself. At each, rows are edited and then stored."""

    def __init__(self, store: Store, editors: Mapping[str, Editor], last_layer: int | None = None) -> None:
        self.edited = set(map(visited_as, editors))
        self.sites = {*map(visited_as, store.sites), *self.edited}
        self._first_stages = {site: stage for stage in (*store.sites, *editors) if (site := visited_as(stage)) != stage}
        self._store, self._editors = store, editors
        self._last_site = None if last_layer is None else layer_site(last_layer)
        self.sites.update([self._last_site] if self._last_site else ())

    def visit(self, site: str, rows: Array, first_row: int = 0) -> Array:
        for stage in (self._first_stages[site], site) if site in self._first_stages else (site,):
            if stage in self._editors:
                self._editors[stage](rows, first_row)
            self._store.write(stage, rows, first_row)
        if site == self._last_site:
            raise EarlyExit
        return rows


class _Part(NamedTuple):
    """What one edit does in one step."""

    formula: Formula
    rows: list[int]  # of the batch, ascending
    num_earlier: int  # of the edit's positions, before those


class VectorChange(NamedTuple):
    """Any number of requests' vector edits, as one. Its memory follows the vectors, and not the rows."""

    rows: np.ndarray
    edit: VectorEdit

    @classmethod
    def of(cls, parts: Sequence[_Part]) -> Self:
        edits = [edit for part in parts if (edit := part.formula.vector_edit)]
        vectors, spared, choices, num_vectors = [], [], [], 0
        for (_, rows, num_earlier), edit in zip(parts, edits, strict=True):
            own = edit.vectors if len(edit.vectors) == 1 else edit.vectors[num_earlier : num_earlier + len(rows)]
            vectors.append(own)
            spared.append(np.broadcast_to(np.float32(0) if edit.spared is None else edit.spared, own.shape))
            choices.append(num_vectors + np.arange(len(rows)) % len(own))
            num_vectors += len(own)
        weights = np.concatenate([edit.weights for edit in edits]).repeat(list(map(len, choices)), axis=0)
        all_spared = np.concatenate(spared) if any(edit.spared is not None for edit in edits) else None
        return cls(
            _rows_of(parts), VectorEdit((), np.concatenate(vectors), weights, all_spared, np.concatenate(choices))
        )

    def run(self, device: Device, which: np.ndarray, read: Callable[[Site | None], Array]) -> Array:
        edit = self.edit
        assert edit.choices is not None
        return VectorEdit((), edit.vectors, edit.weights[which], edit.spared, edit.choices[which]).run(
            device, read(None)
        )


class _FormulaChange(NamedTuple):
    """Any number of requests' formulas of one form, as one. Each row is given its own request's constants."""

    rows: np.ndarray
    formula: Formula
    stacks: dict[int, np.ndarray]  # of each constant that differs, with an entry for each request
    choices: np.ndarray  # each row's entry

    @classmethod
    def of(cls, parts: Sequence[_Part]) -> Self:
        first, stacks = parts[0].formula, {}
        for index, constant in first.small_constants.items():
            constants = [part.formula.small_constants[index] for part in parts]
            if any(each.values_digest != constant.values_digest for each in constants):
                stacks[index] = np.array([each.values for each in constants])
        return cls(_rows_of(parts), first, stacks, np.arange(len(parts)).repeat([len(part.rows) for part in parts]))

    def run(self, device: Device, which: np.ndarray, read: Callable[[Site | None], Array]) -> Array:
        given = {index: read(rows.sites[0]) for index, rows in self.formula.reads.items()}
        given |= {index: device.take(device.upload(stack), self.choices[which]) for index, stack in self.stacks.items()}
        return self.formula.run(device, given)


class StepEdits:
    """A step's edits by stage, in rounds: each request's nth edit there comes before anyone's next."""

    def __init__(self, batch: Spans, computations: Mapping[int, Computation]) -> None:
        """`computations` are by span, and need hold only those that have edits."""
        # By stage, by round, and by what lets them run as one.
        self._parts: dict[str, dict[int, dict[Hashable, list[_Part]]]] = defaultdict(
            lambda: defaultdict(lambda: defaultdict(list))
        )
        self._rows_to_keep: dict[str, set[int]] = defaultdict(set)  # for edits at later sites
        self._kept: dict[str, Array] = {}
        for index, computation in computations.items():
            first, end, offset = batch.bounds(index)
            num_before: Counter[str] = Counter()
            for edit in computation.edits:
                low, high = bisect_left(edit.positions, first), bisect_left(edit.positions, end)
                if low < high:
                    stage, rows = edit.site.name, [position + offset - first for position in edit.positions[low:high]]
                    part = _Part(edit.formula, rows, low)
                    self._parts[stage][num_before[stage]][_batching_key(part)].append(part)
                    num_before[stage] += 1
                    for earlier in edit.earlier_sites:
                        self._rows_to_keep[earlier].update(rows)
        self.edits_logits = LOGITS in self._parts
        self.stages = frozenset({*self._parts, *self._rows_to_keep} - {LOGITS})

    @cached_property
    def changes(self) -> dict[str, list[VectorChange | _FormulaChange]]:
        """Of each stage, in order. A round is always met after the one before it."""
        return {
            stage: [
                (VectorChange if key is None else _FormulaChange).of(parts)
                for groups in rounds.values()
                for key, parts in groups.items()
            ]
            for stage, rounds in self._parts.items()
        }

    def editors(self, device: Device) -> dict[str, Editor]:
        return {stage: partial(self.edit_run, device, stage) for stage in self.stages}

    def edit_run(self, device: Device, stage: str, rows: Array, first_row: int = 0) -> None:
        if stage in self.stages:
            self.edit(device, stage, rows, np.arange(first_row, first_row + len(rows)))

    def edit(self, device: Device, stage: str, target: Array, batch_rows: np.ndarray) -> None:
        """In place. `target` holds the stage's values of these rows of the batch, which ascend."""
        device, target = device.calculator, device.to_calculator(target)
        rows = device.floats(target)  # so that a 16-bit model rounds once
        for change in self.changes.get(stage, ()):
            which, places = _find(change.rows, batch_rows)
            if len(which):
                read = partial(self._read, device, stage, rows, places, change.rows[which])
                device.put(rows, places, change.run(device, which, read))
        if rows is not target:
            device.copy(target, rows)
        if stage in self._rows_to_keep:
            wanted = self._kept_rows[stage]
            if stage not in self._kept:
                self._kept[stage] = device.empty((len(wanted), target.shape[1]), target.dtype)
            which, places = _find(wanted, batch_rows)
            device.put(self._kept[stage], which, device.take(target, places))

    @cached_property
    def _kept_rows(self) -> dict[str, np.ndarray]:
        return {stage: np.array(sorted(rows)) for stage, rows in self._rows_to_keep.items()}

    def _read(
        self, device: Device, stage: str, rows: Array, places: np.ndarray, batch_rows: np.ndarray, site: Site | None
    ) -> Array:
        """None is the site that is being edited."""
        if site is None or site.visited_as == visited_as(stage):
            return device.take(rows, places)
        if site.name not in self._kept:
            raise MissedSiteError(f"the model never reached the site {site.name!r}")
        return device.take(self._kept[site.name], self._kept_rows[site.name].searchsorted(batch_rows))


def _batching_key(part: _Part) -> bytes | None:
    formula = part.formula
    if formula.vector_edit:
        return None
    return formula.form if len(part.rows) * formula.num_small_values <= _MAX_STACKED else formula.digest


def _rows_of(parts: Sequence[_Part]) -> np.ndarray:
    return np.array([row for part in parts for row in part.rows])


def _find(wanted: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of the wanted rows are among those present, and where they are."""
    places = present.searchsorted(wanted)
    which = (present.take(places, mode="clip") == wanted).nonzero()[0]
    return which, places[which]
