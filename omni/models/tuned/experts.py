"""A block's MLP: one gated MLP, or a mixture of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from omni.kernels.interface import Kernels, Linear
from omni.kernels.plain import silu_mul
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
    if kernels.is_accelerator:
        gate_up = _stacked(experts, ["gate_proj", "up_proj"], inner, hidden)
        down = None if gate_up is None else _stacked(experts, ["down_proj"], hidden, inner)
        if gate_up is not None and down is not None:
            return GroupedExperts(kernels, Stack(lambda: gate_up), silu_mul, Stack(lambda: down))
    return partial(apply_experts, [load_gated_mlp(parts, hidden, inner).run for parts in experts])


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


def apply_experts(experts: Sequence[Linear], rows: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """A `Routed` that runs each expert once, on rows that lie together. It reads the routing on the host."""
    order = chosen.flatten().argsort(stable=True)
    groups = rows[order // chosen.shape[1]].split(chosen.flatten().bincount().tolist())
    outputs = torch.cat([expert(group) for expert, group in zip(experts, groups, strict=False) if len(group)])
    return _mixed(outputs, order, shares.to(rows.dtype))


class Stack(NamedTuple):
    weights: Callable[[], Tensor]  # [experts, outputs, inputs]. An update may store them another way
    biases: Tensor | None = None


@dataclass(frozen=True)
class GroupedExperts:
    """A `Routed` in two grouped products, with no loop and nothing read on the host."""

    kernels: Kernels
    first: Stack
    activate: Linear
    second: Stack

    def __call__(self, rows: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort(stable=True)
        bounds = torch.arange(len(self.first.weights()) + 1, dtype=experts.dtype, device=rows.device)
        starts = torch.searchsorted(experts, bounds, out_int32=True)

        def product(stack: Stack, own: Tensor) -> Tensor:
            out = self.kernels.grouped_product(own.to(self.kernels.dtype), stack.weights(), starts)
            return out if stack.biases is None else out.add_(stack.biases[experts])

        outputs = product(self.second, self.activate(product(self.first, rows[order // chosen.shape[1]])))
        return _mixed(outputs.to(rows.dtype), order, shares.to(rows.dtype))


def _mixed(outputs: Tensor, order: Tensor, shares: Tensor) -> Tensor:
    by_row = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, shares.shape)
    return (shares[:, None] @ by_row)[:, 0]
