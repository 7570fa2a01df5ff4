"""Runs a user's function once, on stand-ins for the model's sites, and gives the operations that it did."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from omni.program import numpy_functions as numpy_functions  # which teaches traced values numpy's functions
from omni.program.formula import with_inputs
from omni.program.operations import Operation, Read, Scan, Write
from omni.program.sites import is_later, is_new_name
from omni.program.tape import Tape, refusal
from omni.program.traced import Traced
from scheduling.capture import Layer, as_plain


class Sites:
    """What a program's function is given. `sites[name]` is `[rows, width]`, and an assignment copies its value."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._held: dict[Layer, Traced] = {}
        self._sources: list[frozenset[Layer | None]] = []  # the sites that each value needs. None stands for a scan

    def __getitem__(self, name: Layer) -> Any:
        if (name := _checked(name)) not in self._held:
            self._hold(name, Traced(self._tape, self._tape.add(Read((), name))))
        return self._held[name]

    def __setitem__(self, name: Layer, value: Any) -> None:
        if value is self._held.get(name := _checked(name)):  # as after `+=`, which has written it
            return
        if not isinstance(value, Traced) and is_new_name(name):
            raise refusal(f"the new site {name!r} must be computed from the model's sites")
        if not isinstance(value, Traced):
            value = self[name].filled_with(value)
        if value.tape is not self._tape:
            raise refusal("this value comes from the tracing of another program")
        if value.ndim != 2 and not is_new_name(name):
            raise refusal(f"the site {name!r} is [rows, width], and this value has {value.ndim} axes")
        if name in self._held:
            self._held[name].on_change = None
        self._hold(name, Traced(self._tape, self._write(name, value.index), value.ndim, is_bool=value.is_bool))

    def __iter__(self) -> NoReturn:
        raise refusal("the client doesn't know a model's sites while it traces: client.info().sites lists them")

    def _hold(self, name: Layer, value: Traced) -> None:
        value.on_change = partial(self._write, name)
        self._held[name] = value

    def _write(self, name: Layer, index: int) -> int:
        for operation in self._tape.operations[len(self._sources) :]:
            self._sources.append(
                frozenset(_own_sources(operation)).union(*(self._sources[at] for at in operation.inputs))
            )
        for source in () if is_new_name(name) else self._sources[index]:
            if source is None:
                raise refusal(f"the edit of {name!r} mixes positions: what runs along them may feed only new sites")
            if is_later(source, name):
                raise refusal(f"the edit of {name!r} needs {source!r}, which the model computes later")
        return self._tape.add(Write((index,), name))


def trace(function: Callable[[Sites], object]) -> tuple[list[Operation], list[int]]:
    """The operations that some site needs, and the line that made each."""
    tape = Tape()
    with np.errstate(all="ignore"):
        returned = function(Sites(tape))
    if isinstance(returned, Traced):
        raise refusal('the function returns a traced value, which goes nowhere: assign it, as in sites["name"] = value')
    needed = set({each.site: index for index, each in enumerate(tape.operations) if isinstance(each, Write)}.values())
    if not needed:
        raise refusal("the function assigns to no site, so the program would do nothing")
    for index in reversed(range(len(tape.operations))):
        needed.update(tape.operations[index].inputs if index in needed else ())
    places = {index: place for place, index in enumerate(sorted(needed))}
    operations = [
        with_inputs(tape.operations[at], [places[each] for each in tape.operations[at].inputs]) for at in places
    ]
    return operations, [tape.lines[index] for index in places]


def _own_sources(operation: Operation) -> list[Layer | None]:
    if isinstance(operation, Read | Write):
        return [] if isinstance(operation, Write) and is_new_name(operation.site) else [operation.site]
    return [None] if isinstance(operation, Scan) else []


def _checked(name: Any) -> Layer:
    if not isinstance(name := as_plain(name), int | str):
        raise refusal(f"a site is named by one layer or one text, and not by {name!r:.100}")
    return name
