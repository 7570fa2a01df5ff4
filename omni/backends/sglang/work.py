"""What every rank is told of a request: the formulas that edit and read it, and how it samples, as data."""

from collections.abc import Mapping, Sequence
from typing import Self

import msgspec

from omni.options.bans import Bans
from omni.options.sampling import Sampling
from omni.program.computation import Computation, Edit
from omni.program.device import DTYPES
from omni.program.formula import Formula
from omni.program.model_operations import FinalNorm, Probability, Product, Rows, Unembed, VectorEdit
from omni.program.operations import AnyOperation, Constant, Operation
from omni.program.readout import Readout
from omni.program.sites import Site

Matrices = Mapping[int, Constant]  # that the ranks hold, by number
_SAMPLED_BY = ("temperature", "top_k", "top_p", "min_p", "logprobs", "logprob_token_ids", "logprobs_mode")


class HeldProduct(Operation):
    """A `Product` by a matrix of something loaded, which crossed to the ranks once."""

    number: int


class _Formula(msgspec.Struct, array_like=True):
    operations: list[AnyOperation | Rows | Product | HeldProduct | Probability | FinalNorm | Unembed | VectorEdit]

    @classmethod
    def of(cls, formula: Formula) -> Self:
        return cls(
            [
                HeldProduct(each.inputs, each.matrix.on_device.number)
                if isinstance(each, Product) and each.matrix.on_device
                else each
                for each in formula.operations
            ]
        )

    def opened(self, matrices: Matrices) -> Formula:
        return Formula(
            [
                Product(each.inputs, matrices[each.number]) if isinstance(each, HeldProduct) else each
                for each in self.operations
            ]
        )


class _Positions(msgspec.Struct, array_like=True):
    """A range, which may be endless, or a list."""

    bounds: tuple[int, int, int] | None
    listed: list[int]

    @classmethod
    def of(cls, positions: Sequence[int]) -> Self:
        if isinstance(positions, range):
            return cls((positions.start, positions.stop, positions.step), [])
        return cls(None, list(positions))

    def opened(self) -> Sequence[int]:
        return self.listed if self.bounds is None else range(*self.bounds)


class _Readout(msgspec.Struct, array_like=True):
    formulas: list[_Formula]
    dtype: str | None
    options: dict[str, bool]

    @classmethod
    def of(cls, readout: Readout) -> Self:
        dtype = None if (no_rows := readout.format.no_rows) is None else no_rows.dtype.name
        return cls(list(map(_Formula.of, readout.formulas)), dtype, readout.options)

    def opened(self, matrices: Matrices, plane_width: int) -> Readout:
        formulas = [each.opened(matrices) for each in self.formulas]
        return Readout(formulas, plane_width, None if self.dtype is None else DTYPES[self.dtype], **self.options)


class Work(msgspec.Struct, array_like=True):
    packed_edits: list[tuple[Site, _Formula, _Positions]]
    packed_reads: list[tuple[_Readout, _Positions]]  # one for each reader that is owed rows
    sampling: Sampling
    bans: Bans | None

    @classmethod
    def of(cls, computation: Computation, reads: Sequence[tuple[Readout, Sequence[int]]]) -> Self:
        return cls(
            [(edit.site, _Formula.of(edit.formula), _Positions.of(edit.positions)) for edit in computation.edits],
            [(_Readout.of(readout), _Positions.of(positions)) for readout, positions in reads],
            Sampling(**{name: getattr(computation.sampling, name) for name in _SAMPLED_BY}),
            computation.bans,
        )

    def computation(self, request_id: str, matrices: Matrices) -> Computation:
        edits = [Edit(site, formula.opened(matrices), own.opened()) for site, formula, own in self.packed_edits]
        return Computation(request_id, [], self.sampling, edits=edits, bans=self.bans, seed=0)

    def reads(self, matrices: Matrices, plane_width: int) -> list[tuple[Readout, Sequence[int]]]:
        return [(readout.opened(matrices, plane_width), own.opened()) for readout, own in self.packed_reads]
