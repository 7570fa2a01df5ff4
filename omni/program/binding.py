"""A client's program, checked against one model and cut into a formula for each site that it assigns to."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec
import numpy as np

from omni.program.computation import Edit
from omni.program.formula import Formula, check_size, num_calls
from omni.program.model_operations import Rows, Unembed
from omni.program.model_sites import ModelSites
from omni.program.operations import MAX_VALUES, Constant, MatMul, Operation, Read, Reshape, Shape, Write
from omni.program.program import Program
from omni.program.sites import LOGITS, Site, is_new_name, steered
from omni.program.source import check_one_half
from omni.program.tape import MAX_OPERATIONS
from scheduling.capture import FINAL, Layer, check_positions

MAX_COST = 2**33  # of one position, in multiply-adds
MAX_HELD = 2**22  # values of one position, at any one time
_MAX_RUN = 4 * MAX_OPERATIONS  # of all its formulas, each of which computes for itself whatever it shares with others
_MAX_NAME = 200


class BoundProgram:
    """Raises a `ValueError` that names the operation at fault. Nothing is computed, so a refusal is quick."""

    def __init__(self, program: Program, model: ModelSites) -> None:
        check_positions(program.positions)
        self.program, self._model = program, model
        self._sites: dict[Layer, Site] = {}  # the model's own, by the program's names for them
        self._shapes: list[Shape] = []
        self._writes: dict[Layer, int] = {}  # the last of each site
        _check_calls(sum(map(num_calls, program.operations)))
        num_values = 0
        for index, operation in enumerate(program.operations):
            with self._blaming(index):
                self._shapes.append(self._shape_of(index, operation))
            num_values += 0 if isinstance(operation, Constant) else math.prod(self._shapes[-1])
            _check_cost(num_values * Operation.cost_of_a_value)  # already, since large shapes are slower to check
        self._check_names()
        self._edited = {self._sites[name]: self._writes[name] for name in program.edited}
        self._bound = [self._bind(index, each) for index, each in enumerate(program.operations)]

        self._num_run = 0
        new = {str(name): index for name, index in self._writes.items() if is_new_name(name)}
        self._named = {name: program.operations[index].inputs[0] for name, index in new.items()}
        self._edits = {site: self._edit_formula(site, index) for site, index in self._edited.items()}
        self._readable = {name: self._read_formula(index) for name, index in new.items()}
        self.widths = {name: formula.width for name, formula in self._readable.items()}  # of its new sites
        _check_cost(sum(each.cost for each in self.formulas))

    @property
    def formulas(self) -> list[Formula]:
        return [*self._edits.values(), *self._readable.values()]

    @property
    def matrices(self) -> list[Constant]:
        """Its large ones that a device multiplies by."""
        return [
            each for formula in self.formulas for each in (formula.halves[0] if formula.scans else formula).matrices
        ]

    def edits(self, positions_at: Callable[[Site], Sequence[int]]) -> list[Edit]:
        return [Edit(site, formula, positions_at(site)) for site, formula in self._edits.items()]

    def formula_for(self, site: Site, positions: Sequence[int] | str) -> Formula | None:
        """What gives a site's rows to a capture of these positions, if the program has any part in that."""
        index = self._edited.get(site) if site.name == LOGITS else self._writes.get(site.name)
        if index is None or (site.name != LOGITS and site.name not in self._readable):
            return None
        # An edit of the logits, or one that a later edit replaces, is kept nowhere, and so is computed again.
        if self.program.positions not in ("all", positions) and (name := self._unkept_edit_under(index)) is not None:
            raise ValueError(
                f"{site.name!r} holds an edit of {name!r} that applies only at the program's positions: capture it at "
                "those same positions, or assign the edit's value to a new site first"
            )
        return self._readable.get(site.name) or self._read_formula(index, counts=False)

    def _shape_of(self, index: int, operation: Operation) -> Shape:
        for at in operation.inputs:
            if not 0 <= at < index:
                raise ValueError(f"it takes the value of operation {at}, which isn't an earlier one, as in a cycle")
            is_matrix = isinstance(operation, MatMul) and at != operation.inputs[0]
            if math.prod(self._shapes[at]) > MAX_VALUES and not is_matrix:
                raise ValueError(f"an array of more than {MAX_VALUES} values can only be the right side of a product")
        shapes = [self._shapes[at] for at in operation.inputs]
        if isinstance(operation, Read | Write):
            return self._shape_at_site(index, operation, shapes)
        try:
            shape = operation.shape(*shapes)
        except (TypeError, ValueError, IndexError) as error:
            reason = "it takes another number of inputs" if isinstance(error, TypeError) else str(error)
            given = " and ".join(f"[{', '.join(map(str, ['rows', *each]))}]" for each in shapes[:8])
            reason = "they don't broadcast" if "broadcast" in reason else reason
            raise ValueError(f"it can't take {given or 'no inputs'}: {reason}") from None
        if not isinstance(operation, Constant):
            check_size(shape)
        elif np.isnan(operation.values).any():
            raise ValueError("its array holds NaN")
        return shape

    def _shape_at_site(self, index: int, operation: Read | Write, shapes: list[Shape]) -> Shape:
        name, is_write = operation.site, isinstance(operation, Write)
        if len(shapes) != is_write:
            raise ValueError(f"it takes {int(is_write)} inputs, and has {len(shapes)}")
        if is_write:
            self._writes[name] = index
        if is_write and is_new_name(name):
            if name in self._model.sites or len(str(name)) > _MAX_NAME:
                raise ValueError(f"{name!r:.200} is too long for a new site's name, or is one of this model's modules")
            return shapes[0]
        site = self._sites[name] = self._model.site(name)
        if is_write and shapes[0] != (site.width,):
            raise ValueError(f"{name!r} is {site.width} wide, and the value for it has the shape {list(shapes[0])}")
        return (site.width,)

    def _check_names(self) -> None:
        if not self._writes:
            raise ValueError("the program assigns to no site, so it would do nothing")
        for name in self.program.edited:
            for other, site in self._sites.items():
                if site == self._sites[name] and other != name:
                    raise ValueError(f"{name!r} and {other!r} are one site, which the program edits: name it one way")

    def _bind(self, index: int, operation: Operation) -> Operation:
        """Once an edit has been made, its site is read again, as the model really had it."""
        if not isinstance(operation, Read | Write):
            return operation
        site = self._sites.get(operation.site)
        if isinstance(operation, Read):
            assert site is not None
            return Rows((), (steered(site) if site in self._edited else site,))
        if site is not None and self._edited.get(site) == index and site.name != LOGITS:
            return Rows((), (site,))
        return _same_value(operation)

    def _edit_formula(self, site: Site, index: int) -> Formula:
        with self._blaming(index):
            value = {index: _same_value(self.program.operations[index])}
            # A new site that only reads this one back lies after the edit.
            named = {name: at for name, at in self._named.items() if at != index}
            formula = self._checked(Formula.of(self._bound, index, value, named))
            if formula.scans:
                raise ValueError("an edit can't mix positions: what runs along them may feed only new sites")
            check_one_half([site, *formula.sites])
            for source in formula.sites:
                if not self._model.reaches_in_order(source, site):
                    raise ValueError(f"it needs {source.label!r}, which this model computes later")
            return formula

    def _read_formula(self, index: int, *, counts: bool = True) -> Formula:
        """The logits are kept nowhere, so it computes them from the final layer."""
        final = self._model.site(FINAL)
        head: list[Operation] = [Rows((), (final,)), Unembed((0,), self._model.num_logits)]
        operations = head + [_after(each, len(head)) for each in self._bound]
        logits = self._edited.get(self._model.site(LOGITS), -1)  # as the program leaves them, or else the head's
        named = {name: at + len(head) for name, at in {**self._named, LOGITS: logits}.items()}
        with self._blaming(index):
            formula = Formula.of(operations, index + len(head), named=named)
            return self._checked(formula) if counts else formula

    def _checked(self, formula: Formula) -> Formula:
        self._num_run += formula.num_calls
        _check_calls(self._num_run)
        check_one_half(formula.sites)
        if not formula.reads or not all(half.reads for half in (formula.halves if formula.scans else ())):
            raise ValueError("its value must be computed from the model's sites")
        _check_held(max(each.num_held for each in (formula.halves if formula.scans else [formula])))
        return formula

    def _unkept_edit_under(self, index: int) -> Layer | None:
        needed = {index}
        for at in reversed(range(index + 1)):
            operation = self.program.operations[at]
            if at in needed and not isinstance(self._bound[at], Rows):
                if isinstance(operation, Write) and not is_new_name(operation.site):
                    return operation.site
                needed.update(operation.inputs)
        return None

    @contextmanager
    def _blaming(self, index: int) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            operation, lines = self.program.operations[index], self.program.lines
            name = getattr(operation, "function", None) or type(operation).__name__
            name += f" of {operation.site!r:.200}" if isinstance(operation, Read | Write) else ""
            line = f", from line {lines[index]}" if index < len(lines) else ""
            raise ValueError(f"the program's operation {index} ({name}{line}): {error}") from None


def check_captured(formulas: Sequence[Formula]) -> None:
    """A capture may name a site many times."""
    _check_cost(sum(each.cost for each in formulas))
    _check_calls(sum(each.num_calls for each in formulas))
    _check_held(sum(max(each.width, each.halves[0].width if each.scans else 0) for each in formulas))


def _check_calls(count: int) -> None:
    if count > _MAX_RUN:
        raise ValueError(f"each site computes all that it needs, and that is over {_MAX_RUN} operations in all")


def _check_held(count: int) -> None:
    if count > MAX_HELD:
        raise ValueError(f"it holds {count} values of a position at once, and the limit is {MAX_HELD}")


def _check_cost(cost: int) -> None:
    if cost > MAX_COST:
        raise ValueError(f"the program takes at least {cost:.3g} multiply-adds a position: the limit is {MAX_COST:.3g}")


def _same_value(write: Operation) -> Operation:
    return Reshape(write.inputs, 1, 1, ())


def _after(operation: Operation, count: int) -> Operation:
    """As it stands behind the two operations that give the logits."""
    if isinstance(operation, Rows) and operation.sites[0].visited_as == LOGITS:
        return Reshape((count - 1,), 1, 1, ())
    return (
        msgspec.structs.replace(operation, inputs=tuple(at + count for at in operation.inputs))
        if operation.inputs
        else operation
    )
