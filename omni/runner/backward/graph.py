"""What autograd records of one piece of work."""

from collections.abc import Callable

import torch
from torch import Tensor


class Graph:
    """Terms whose sum is differentiated, and leaves that each hand their gradient to whoever made them."""

    def __init__(self) -> None:
        self.terms: list[Tensor] = []
        self._leaves: list[tuple[Tensor, Callable[[Tensor], object]]] = []

    def leaf(self, rows: Tensor, receive: Callable[[Tensor], object]) -> Tensor:
        self._leaves.append((rows.requires_grad_(), receive))
        return rows

    def probe(self, rows: Tensor, receive: Callable[[Tensor], object]) -> Tensor:
        """The same rows, whose gradient is wanted whether or not anything before them is."""
        return rows + self.leaf(rows.new_zeros(()).expand_as(rows), receive)

    def pass_back(self, rows: Tensor, gradient: Tensor) -> None:
        """Give rows the gradient that an earlier graph found for their saved copy."""
        self.terms.append((rows * gradient).sum())

    def go_back(self) -> None:
        if terms := [term for term in self.terms if term.requires_grad]:
            leaves, receivers = zip(*self._leaves, strict=True)
            gradients = torch.autograd.grad(torch.stack(terms).sum(), leaves, allow_unused=True)
            for gradient, receive in zip(gradients, receivers, strict=True):
                if gradient is not None:
                    receive(gradient.float())
