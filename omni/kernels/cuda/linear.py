"""A weight product on a GPU: by cuBLAS for floats, and by our own kernel for quantised weights."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.kernels.interface import Addend
from omni.kernels.quantized import QuantizedWeight, coded_of, joined_where_alike, split_as, widened, widened_transposed

Multiply = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # as `F.linear`


class CudaProduct:
    """A `Product`. Quantised weights stay coded."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        bias: Tensor | None,
        like: Tensor,
        multiply: Multiply,
        multiply_groups: Callable[[Tensor, Tensor, Tensor], Tensor],
        activation: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`like` has the model's dtype and device."""
        self._widths, self._multiply, self._activation = [len(each) for each in weights], multiply, activation
        self._multiply_groups = multiply_groups
        self._parts = joined_where_alike([_contiguous(each.detach().to(like.device, like.dtype)) for each in weights])
        self._bias = None if bias is None else bias.detach().to(like, copy=True)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._tensors())

    def __call__(self, rows: Tensor, addends: Sequence[Addend] = ()) -> Tensor:
        out = self.unactivated(rows)
        for addend in addends:
            out.index_add_(0, *addend)
        return out if self._activation is None else self._activation(out)

    def grouped(self, rows: Tensor, starts: Tensor) -> Tensor:
        (stack,) = self._parts
        return self._multiply_groups(rows, stack, starts)

    def unactivated(self, rows: Tensor) -> Tensor:
        if len(self._parts) == 1:
            return self._multiply(rows, self._parts[0], self._bias)
        out = torch.cat([self._multiply(rows, part, None) for part in self._parts], dim=1)
        return out if self._bias is None else out.add_(self._bias)

    def transposed(self, gradients: Tensor, starts: Tensor | None = None) -> Tensor:
        """With `starts`, it reads the groups' sizes on the host."""
        if starts is not None:
            (stack,), groups = self._parts, gradients.split(starts.diff().tolist())
            return torch.cat([group @ widened(stack[index]) for index, group in enumerate(groups) if len(group)])
        pieces = gradients.split(list(map(len, self._parts)), dim=1)
        return reduce(torch.add, map(widened_transposed, pieces, self._parts))

    def greedy(self, rows: Tensor) -> Tensor:
        return self(rows)

    def weight_rows(self, ids: Tensor) -> Tensor:
        (table,) = self._parts
        return F.embedding(ids, table)

    def weights(self) -> list[Tensor]:
        return split_as(self._parts, self._widths)

    def exchange(self, other: Any) -> bool:
        """In place if the two are laid out alike, so that CUDA graphs stay right."""
        if self._layout() != other._layout():
            self.__dict__, other.__dict__ = other.__dict__, self.__dict__
            return True
        for own, theirs in zip(self._tensors(), other._tensors(), strict=True):
            old = own.clone()
            own.copy_(theirs)
            theirs.copy_(old)
        return False

    def _layout(self) -> list[object]:
        schemes = [coded.scheme for part in self._parts if (coded := coded_of(part))]
        return [*schemes, *((each.shape, each.dtype) for each in self._tensors())]

    def _tensors(self) -> list[Tensor]:
        tensors: list[Tensor | None] = [self._bias]
        for part in self._parts:
            tensors += [*coded.tensors, coded.order] if (coded := coded_of(part)) else [part]
        return [each for each in tensors if each is not None]


def _contiguous(weight: Tensor) -> Tensor:
    """A quantised weight always says that it is, whatever the strides of its codes."""
    if isinstance(weight, QuantizedWeight):
        return weight.like(weight.coded.map(Tensor.contiguous))
    return weight.contiguous()
