"""State kept in arrays, so that a step reads and advances it for all its requests at once."""

from itertools import count
from typing import Annotated, get_args, get_type_hints

import numpy as np

Ints = Annotated[np.ndarray, np.int64]
Floats = Annotated[np.ndarray, np.float64]
Flags = Annotated[np.ndarray, np.bool_]
Objects = Annotated[np.ndarray, np.object_]

_serials = count(1)


class Table:
    """Each annotated attribute is a column, and each member has one slot in every column.

    Slots are reused, so whoever keeps one across steps keeps its `serial` too, which is 0 once the member has left.
    """

    serial: Ints
    member: Objects

    def __init__(self) -> None:
        hints = get_type_hints(type(self), include_extras=True)
        self._columns = list(hints)
        self._free_slots: list[int] = []
        for name, hint in hints.items():
            setattr(self, name, np.zeros(0, get_args(hint)[1]))

    def __len__(self) -> int:
        return len(self.serial) - len(self._free_slots)

    def insert(self, member: object, **values: object) -> int:
        """The new member's slot. Columns that are not named hold 0."""
        if not self._free_slots:
            self._grow()
        slot = self._free_slots.pop()
        self.serial[slot], self.member[slot] = next(_serials), member
        for name in self._columns[2:]:
            getattr(self, name)[slot] = values.get(name, 0)
        return slot

    def delete(self, slot: int) -> None:
        """The slot's other columns keep their values until the next `insert`."""
        self.serial[slot], self.member[slot] = 0, None
        self._free_slots.append(slot)

    def _grow(self) -> None:
        size = len(self.serial)
        for name in self._columns:
            column = getattr(self, name)
            more = np.zeros_like(column, shape=(size + 8, *column.shape[1:]))
            setattr(self, name, np.concatenate([column, more]))
        self._free_slots = list(reversed(range(size, len(self.serial))))


def indices_of(flags: np.ndarray) -> list[int]:
    """Where Python has to step in."""
    indices: list[int] = flags.nonzero()[0].tolist()
    return indices


def starts_of(counts: np.ndarray) -> np.ndarray:
    """Where each run begins, if runs of these lengths lie back to back."""
    return counts.cumsum() - counts


def ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(first, first + count)` for each pair, back to back."""
    shifts = (firsts - starts_of(counts)).repeat(counts)
    return shifts + np.arange(len(shifts))


def as_lists(values: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> list[list[int]]:
    """A run of `values` for each start and count."""
    if np.count_nonzero(counts == 1) == len(counts):  # as in a step that only decodes
        return list(values[starts, None].tolist())
    listed = values.tolist()
    return [listed[start:stop] for start, stop in zip(starts.tolist(), (starts + counts).tolist(), strict=True)]
