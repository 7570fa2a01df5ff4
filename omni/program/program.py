"""A program: typed operations over sites. Whatever the server must know of one is derived here, once."""

from collections.abc import Sequence
from functools import cached_property
from hashlib import blake2b

import msgspec

from omni.program.device import Array, Device
from omni.program.operations import AnyOperation, Constant, Read, VectorEdit, Write
from omni.program.sites import Site


class Program(msgspec.Struct, frozen=True, eq=False, dict=True):
    """Its result is the value of its last operation. If that is a `Write`, the program changes states."""

    operations: tuple[AnyOperation, ...]

    @cached_property
    def reads(self) -> list[Read]:
        """They all have `depth` sites."""
        return [each for each in self.operations if isinstance(each, Read)]

    @cached_property
    def sites(self) -> list[Site]:
        return [site for read in self.reads for site in read.sites]

    @property
    def depth(self) -> int:
        """How many rows it gives for one position."""
        return len(self.reads[0].sites)

    @property
    def written(self) -> Site | None:
        last = self.operations[-1]
        return last.site if isinstance(last, Write) else None

    @cached_property
    def vector_edit(self) -> VectorEdit | None:
        """If that is all that it does, which lets it be fused with others' and be part of a graph."""
        match self.operations:
            case Read(), VectorEdit() as edit, Write():
                return edit
        return None

    @property
    def keeps_dtype(self) -> bool:
        return all(each.keeps_dtype for each in self.operations)

    @cached_property
    def uses_head(self) -> bool:
        return any(each.uses_head for each in self.operations)

    @property
    def width(self) -> int:
        return self._widths[-1]

    @cached_property
    def cost(self) -> int:
        """Of one position, in multiply-adds."""
        return self.depth * sum(each.cost(*(self._widths[at] for at in each.inputs)) for each in self.operations)

    @cached_property
    def digest(self) -> bytes:
        return blake2b(b"".join(each.digest() for each in self.operations), person=b"program").digest()

    def run(self, device: Device, inputs: Sequence[Array]) -> Array:
        """`inputs` has the rows of each `Read`. They go through a few at a time if a value on the way is wide."""
        num_rows, size = len(inputs[0]), device.rows_at_once(self._widest)
        if num_rows <= size:
            return self._evaluate(device, inputs)
        # Filled in place: small results that lay between the freed wide values would keep their memory from reuse.
        result = None
        for start in range(0, num_rows, size):
            part = self._evaluate(device, [rows[start : start + size] for rows in inputs])
            result = device.empty((num_rows, self.width), part.dtype) if result is None else result
            device.copy(result[start : start + size], part)
        return result

    def _evaluate(self, device: Device, inputs: Sequence[Array]) -> Array:
        given, values = iter(inputs), {}
        for index, operation in enumerate(self.operations):
            if isinstance(operation, Read):
                values[index] = next(given)
            else:
                values[index] = operation.run(device, *(values[at] for at in operation.inputs))
            for at in operation.inputs:
                if self._last_uses[at] == index:
                    values.pop(at, None)
        return values[len(self.operations) - 1]

    @cached_property
    def _widths(self) -> list[int]:
        widths: list[int] = []
        for operation in self.operations:
            widths.append(operation.width(*(widths[at] for at in operation.inputs)))
        return widths

    @cached_property
    def _widest(self) -> int:
        """Of the values that it computes."""
        pairs = zip(self.operations, self._widths, strict=True)
        return max((width for operation, width in pairs if not isinstance(operation, Read | Constant)), default=1)

    @cached_property
    def _last_uses(self) -> dict[int, int]:
        return {at: index for index, operation in enumerate(self.operations) for at in operation.inputs}


class ProgramBuilder:
    def __init__(self) -> None:
        self._operations: list[AnyOperation] = []

    def add(self, operation: AnyOperation) -> int:
        """Gives the index of its value."""
        self._operations.append(operation)
        return len(self._operations) - 1

    def build(self) -> Program:
        return Program(tuple(self._operations))
