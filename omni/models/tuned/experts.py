"""A block's MLP: one gated MLP, or a mixture of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from omni.kernels import differentiable, plain
from omni.kernels.interface import AcceleratorKernels, Kernels, Linear, Product, Routing
from omni.kernels.quantized import QuantizedWeight, widened
from omni.models.tuned.parts import PartLoader

Routed = Callable[[Tensor, Tensor, Tensor], Tensor]  # from rows, and their experts and shares as `[rows, top_k]`


class Mlp(NamedTuple):
    """In two halves, with its one site between them."""

    site: str
    width: int
    first: Linear
    second: Callable[[Tensor, Tensor], Tensor]  # from the input rows, and the site's

    def run(self, rows: Tensor) -> Tensor:
        return self.second(rows, self.first(rows))


def load_gated_mlp(parts: PartLoader, hidden: int, inner: int) -> Mlp:
    gate_up = parts.product("gated", ["gate_proj", "up_proj"], inner, hidden)
    down = parts.linear({"down_proj": hidden}, inner)
    return Mlp("mlp_act", inner, gate_up, lambda _, activations: down(activations))


def load_dense(config: PreTrainedConfig, parts: PartLoader) -> Mlp:
    return load_gated_mlp(parts, config.hidden_size, config.intermediate_size)


def load_experts(config: PreTrainedConfig, parts: PartLoader) -> Mlp:
    hidden, inner, top_k = config.hidden_size, config.moe_intermediate_size, config.num_experts_per_tok
    normalizes = config.norm_topk_prob
    router = parts.linear({"gate": config.num_experts}, hidden)
    run = _load_routed([parts.within(f"experts.{index}.") for index in range(config.num_experts)], hidden, inner)

    def apply(rows: Tensor, logits: Tensor) -> Tensor:
        shares, chosen = logits.softmax(dim=1, dtype=torch.float32).topk(top_k, dim=1)
        if normalizes:
            shares /= shares.sum(dim=1, keepdim=True)
        return run(rows, chosen, shares)

    return Mlp("router_logits", config.num_experts, router, apply)


def _load_routed(experts: Sequence[PartLoader], hidden: int, inner: int) -> Routed:
    kernels = experts[0].kernels
    if isinstance(kernels, AcceleratorKernels):
        gate_up = _stacked(experts, ["gate_proj", "up_proj"], inner, hidden)
        down = None if gate_up is None else _stacked(experts, ["down_proj"], hidden, inner)
        if gate_up is not None and down is not None:
            first = Stack(lambda rows, starts: kernels.grouped_product(rows, gate_up, starts))
            second = Stack(lambda rows, starts: kernels.grouped_product(rows, down, starts))
            return GroupedExperts(kernels, len(experts), first, plain.silu_mul, second)
    return partial(_apply_in_turn, kernels, [load_gated_mlp(parts, hidden, inner).run for parts in experts])


def _stacked(scopes: Sequence[PartLoader], names: Sequence[str], outputs: int, inputs: int) -> Tensor | None:
    """`[scopes, the named modules' outputs, inputs]`, or None if the weights are to stay quantised."""
    live, first_name = scopes[0].live, f"{names[0]}.weight"
    if live.rounding.bits or isinstance(scopes[0].source(first_name, outputs, inputs).tensor, QuantizedWeight):
        return None
    stack = torch.empty(len(scopes), len(names), outputs, inputs, dtype=live.kernels.dtype, device=live.kernels.device)
    for parts, own in zip(scopes, stack, strict=True):
        for name, weight in zip(names, own, strict=True):
            source = parts.source(f"{name}.weight", outputs, inputs)
            live.tensor(source._replace(tensor=weight.copy_(widened(source.tensor))))
    return stack.flatten(1, 2)


def _apply_in_turn(kernels: Kernels, experts: Sequence[Linear], rows: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """A `Routed` for experts that each have products of their own. It reads the routing on the host."""
    routing = kernels.route(rows, chosen, len(experts))
    groups = routing.rows.split(routing.starts.diff().tolist())
    outputs = torch.cat([expert(group) for expert, group in zip(experts, groups, strict=True) if len(group)])
    return kernels.mix(outputs, routing, shares.to(rows.dtype))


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
    """A `Routed` in two grouped products, with no loop and nothing read on the host."""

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
