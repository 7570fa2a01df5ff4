"""What autograd records of one piece of work."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge


class Graph:
    """Rows whose gradients are known, and leaves that each hand their own to whoever made them."""

    def __init__(self) -> None:
        self._known: list[tuple[GradientEdge, Tensor]] = []
        self._leaves: list[tuple[Tensor, Callable[[Tensor], object]]] = []

    def leaf(self, rows: Tensor, receive: Callable[[Tensor], object]) -> Tensor:
        self._leaves.append((rows.requires_grad_(), receive))
        return rows

    def probe(self, rows: Tensor, receive: Callable[[Tensor], object]) -> Tensor:
        """The same rows, whose gradient is wanted whether or not anything before them is."""
        return rows + self.leaf(rows.new_zeros(()).expand_as(rows), receive)

    def pass_back(self, rows: Tensor, gradient: Tensor) -> None:
        """Give rows a gradient, as they are now: the model may go on to overwrite them."""
        if rows.requires_grad:
            self._known.append((get_gradient_edge(rows), gradient.to(rows.dtype)))

    def go_back(self) -> None:
        if self._known:
            edges, given = zip(*self._known, strict=True)
            leaves, receivers = zip(*self._leaves, strict=True)
            gradients = torch.autograd.grad(edges, leaves, given, allow_unused=True)
            for gradient, receive in zip(gradients, receivers, strict=True):
                if gradient is not None:
                    receive(gradient.float())
