"""A mixture of experts, on our kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor

from omni.kernels import differentiable, plain
from omni.kernels.interface import Kernels, Linear, Product, Routing


class Stack(NamedTuple):
    """One product of every expert."""

    multiply: Callable[[Tensor, Tensor], Tensor]  # as `Product.grouped`
    biases: Tensor | None = None

    @classmethod
    def of(cls, product: Product, biases: Tensor | None) -> Self:
        def multiply(rows: Tensor, starts: Tensor) -> Tensor:
            if rows.requires_grad:
                return differentiable.multiply_groups(product, rows, starts)
            return product.grouped(rows, starts)

        return cls(multiply, biases)

    def __call__(self, rows: Tensor, routing: Routing, chosen: Tensor) -> Tensor:
        out = self.multiply(rows, routing.starts)
        if self.biases is None:
            return out
        return out.index_add_(0, routing.places.flatten(), self.biases[chosen.flatten()])


@dataclass(frozen=True)
class GroupedExperts:
    """Two grouped products, with no loop and nothing read on the host. `chosen` and `shares` are `[rows, top_k]`."""

    kernels: Kernels
    num_experts: int
    first: Stack
    activate: Linear
    second: Stack

    def __call__(self, rows: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        dtype, kernels = self.kernels.dtype, plain if rows.requires_grad or shares.requires_grad else self.kernels
        routing = kernels.route(rows.to(dtype), chosen, self.num_experts)
        outputs = self.second(self.activate(self.first(routing.rows, routing, chosen)).to(dtype), routing, chosen)
        return kernels.mix(outputs.to(rows.dtype), routing, shares.to(rows.dtype))
