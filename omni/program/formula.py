"""The operations that give one value from a model's sites. What the server must know of them is derived here."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from hashlib import blake2b
from itertools import accumulate
from typing import Self

import msgspec
import numpy as np

from omni.program.device import Array, Device
from omni.program.model_operations import Product, Rows, VectorEdit
from omni.program.operations import (
    MAX_AXES,
    MAX_VALUES,
    Concatenate,
    Constant,
    MatMul,
    Operation,
    Reshape,
    Scan,
    Shape,
    Slice,
    Take,
)
from omni.program.sites import Site

# A constant up to this size is multiplied row by row, so requests that each have their own can still run as one.
SMALL_CONSTANT = 2**14

ScanStates = dict[int, np.ndarray]  # by each scan's index


class Formula:
    """Its result is the value of its last operation."""

    def __init__(self, operations: Sequence[Operation], named: Mapping[str, int] = {}) -> None:
        """`named` has the values that are a program's new sites, or the logits, whose gradients may be wanted."""
        self.operations, self.named = operations, named
        self.shapes: list[Shape] = []
        for operation in operations:
            self.shapes.append(operation.shape(*(self.shapes[at] for at in operation.inputs)))
        self.reads = {index: each for index, each in enumerate(operations) if isinstance(each, Rows)}
        self.scans = any(isinstance(each, Scan) for each in operations)
        self.keeps_dtype = all(each.keeps_dtype for each in operations)
        self.uses_head = any(each.uses_head for each in operations)
        self.num_calls = sum(map(num_calls, operations))
        self._last_uses = {at: index for index, operation in enumerate(operations) for at in operation.inputs}

    @classmethod
    def of(
        cls,
        operations: Sequence[Operation],
        result: int,
        replaced: Mapping[int, Operation] = {},
        named: Mapping[str, int] = {},
    ) -> Self:
        """Of only those that the value `result` needs, with some of them `replaced`."""
        needed, pending = {}, [result]
        while pending:
            if (index := pending.pop()) not in needed:
                needed[index] = replaced.get(index, operations[index])
                pending += needed[index].inputs
        places = {index: place for place, index in enumerate(sorted(needed))}
        kept = [with_inputs(needed[index], [places[at] for at in needed[index].inputs]) for index in places]
        named = {name: places[index] for name, index in named.items() if index in places}
        if any(isinstance(each, Scan) for each in kept):  # on the host, only a row's own product is always the same
            return cls(kept, named)
        products = {
            index: Product(each.inputs[:1], matrix)
            for index, each in enumerate(kept)
            if isinstance(each, MatMul) and isinstance(matrix := kept[each.inputs[1]], Constant)
            if matrix.values.size > SMALL_CONSTANT
        }
        return cls.of(kept, len(kept) - 1, products, named) if products else cls(kept, named)

    @cached_property
    def sites(self) -> list[Site]:
        return [site for read in self.reads.values() for site in read.sites]

    @cached_property
    def depth(self) -> int:
        """How many rows it gives for one position. Each of its reads has that many sites."""
        return len(self.sites) // len(self.reads)

    @cached_property
    def width(self) -> int:
        return math.prod(self.shapes[-1])

    @cached_property
    def vector_edit(self) -> VectorEdit | None:
        """If that is all that it does, which lets it be fused with others' and be part of a GPU's graph."""
        match self.operations:
            case Rows(), VectorEdit() as edit:
                return edit
        return None

    @property
    def matrices(self) -> list[Constant]:
        return [each.matrix for each in self.operations if isinstance(each, Product)]

    @cached_property
    def small_constants(self) -> dict[int, Constant]:
        constants = ((index, each) for index, each in enumerate(self.operations) if isinstance(each, Constant))
        return {index: each for index, each in constants if each.values.size <= SMALL_CONSTANT}

    @cached_property
    def num_small_values(self) -> int:
        return sum(each.values.size for each in self.small_constants.values())

    @cached_property
    def cost(self) -> int:
        """Of one position, in multiply-adds."""
        pairs = zip(self.operations, self.shapes, strict=True)
        return self.depth * sum(each.cost(shape, *(self.shapes[at] for at in each.inputs)) for each, shape in pairs)

    @cached_property
    def num_held(self) -> int:
        """The most numbers that it has computed and still needs at any one time, for one row."""
        changes = [0] * (len(self.operations) + 1)
        for index, (operation, shape) in enumerate(zip(self.operations, self.shapes, strict=True)):
            if not isinstance(operation, Rows | Constant):
                changes[index] += math.prod(shape)
                changes[self._last_uses.get(index, index) + 1] -= math.prod(shape)
        return max(1, *accumulate(changes))

    @cached_property
    def digest(self) -> bytes:
        return blake2b(b"".join(each.digest() for each in self.small_constants.values()) + self.form).digest()

    @cached_property
    def form(self) -> bytes:
        """A digest of all but the values of its small constants."""
        pairs = enumerate(zip(self.operations, self.shapes, strict=True))
        parts = [shape if index in self.small_constants else each.digest() for index, (each, shape) in pairs]
        return blake2b(msgspec.msgpack.encode(parts), person=b"formula").digest()

    def run(self, device: Device, given: Mapping[int, Array], states: ScanStates | None = None) -> Array:
        """`given` has the rows of each read, and of any constant that differs by row. The result is `[rows, width]`.

        Rows go through a few at a time if the values on the way are large.
        """
        num_rows, size = len(next(iter(given.values()))), device.rows_at_once(self.num_held)
        if num_rows <= size:
            return self._evaluate(device, given, num_rows, states)
        # Filled in place: small results that lay between the freed large values would keep their memory from reuse.
        result = None
        for start in range(0, num_rows, size):
            own = {index: rows[start : start + size] for index, rows in given.items()}
            part = self._evaluate(device, own, min(size, num_rows - start), states)
            result = device.empty((num_rows, self.width), part.dtype) if result is None else result
            device.copy(result[start : start + size], part)
        return result

    @cached_property
    def halves(self) -> tuple["Formula", "Formula"]:
        """What a device computes before any scan, as one row; and what the host then computes from that."""
        operations, last = list(self.operations), len(self.operations) - 1
        is_late: list[bool] = []
        for operation in operations:
            is_late.append(isinstance(operation, Scan) or any(is_late[at] for at in operation.inputs))
        used = {last, *(at for each, late in zip(operations, is_late, strict=True) if late for at in each.inputs)}
        late: list[Operation] = []
        places, flattened, width = dict[int, int](), [], 0
        for index in sorted(used.union(index for index, each in enumerate(is_late) if each)):
            operation, shape = operations[index], self.shapes[index]
            if is_late[index] or isinstance(operation, Constant):
                late.append(with_inputs(operation, [places[at] for at in operation.inputs]))
            else:
                flattened.append(Reshape((index,), 1, len(shape) + 1, (-1,)))
                columns = Slice(width, width := width + math.prod(shape))
                late += [Take((0,), 1, columns), Reshape((len(late) + 1,), 1, 2, shape)]
            places[index] = len(late)  # after the row that it reads
        operations += [*flattened, Concatenate(tuple(range(last + 1, last + 1 + len(flattened))), 1)]
        return Formula.of(operations, len(operations) - 1), Formula([Rows((), (Site("", width, 0),)), *late])

    def _evaluate(self, device: Device, given: Mapping[int, Array], num_rows: int, states: ScanStates | None) -> Array:
        values = {index: rows if self.keeps_dtype else device.floats(rows) for index, rows in given.items()}
        with np.errstate(all="ignore"):  # NaN is the request's own affair
            for index, operation in enumerate(self.operations):
                if index in given:
                    continue
                inputs = [values[at] for at in operation.inputs]
                if isinstance(operation, Constant):
                    values[index] = device.xp.broadcast_to(device.resident(operation), (num_rows, *self.shapes[index]))
                elif isinstance(operation, Scan):
                    assert states is not None
                    values[index], states[index] = operation.advance(states.get(index), *inputs)
                else:
                    values[index] = operation.run(device, *inputs)
                for at in operation.inputs:
                    if self._last_uses[at] == index:
                        values.pop(at, None)
        return values[len(self.operations) - 1].reshape(num_rows, self.width)


def num_calls(operation: Operation) -> int:
    """A concatenation's time grows with its inputs, however small they are."""
    return max(1, len(operation.inputs) - 2)


def with_inputs(operation: Operation, inputs: Sequence[int]) -> Operation:
    """A constant stays the one object, with its digest and its place on the device."""
    return operation if operation.inputs == tuple(inputs) else msgspec.structs.replace(operation, inputs=tuple(inputs))


def check_size(shape: Shape) -> None:
    if len(shape) >= MAX_AXES or math.prod(shape) > MAX_VALUES:
        raise ValueError(
            f"its result has the shape {list(shape)} at each position, and the limits are {MAX_VALUES} values and "
            f"{MAX_AXES - 1} axes"
        )
