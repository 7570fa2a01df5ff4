"""A block's MLP: one gated MLP, or a mixture of them."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from omni.kernels.interface import Kernels, Linear
from omni.models.weights import ScopedWeights, Weights


def load_gated_mlp(weights: Weights, kernels: Kernels, hidden: int, inner: int) -> Linear:
    gate_up = kernels.gated_linear(*(weights.read(f"{name}_proj.weight", inner, hidden) for name in ("gate", "up")))
    down = kernels.linear(weights.read("down_proj.weight", hidden, inner))
    return lambda rows: down(gate_up(rows))


def load_dense(config: PreTrainedConfig, weights: Weights, kernels: Kernels) -> Linear:
    return load_gated_mlp(weights, kernels, config.hidden_size, config.intermediate_size)


def load_experts(config: PreTrainedConfig, weights: Weights, kernels: Kernels) -> Linear:
    """It reads the routing on the host, so it can't be part of a CUDA graph."""
    hidden, inner, top_k = config.hidden_size, config.moe_intermediate_size, config.num_experts_per_tok
    normalizes = config.norm_topk_prob
    router = kernels.linear(weights.read("gate.weight", config.num_experts, hidden))
    experts = [
        load_gated_mlp(ScopedWeights(weights, {"": f"experts.{index}."}), kernels, hidden, inner)
        for index in range(config.num_experts)
    ]

    def apply(rows: Tensor) -> Tensor:
        shares, chosen = router(rows).softmax(dim=1, dtype=torch.float32).topk(top_k, dim=1)
        if normalizes:
            shares /= shares.sum(dim=1, keepdim=True)
        # Sorted by expert, so that each runs once, on rows that lie together.
        order = chosen.flatten().argsort(stable=True)
        groups = rows[order // top_k].split(chosen.flatten().bincount().tolist())
        outputs = torch.cat([expert(group) for expert, group in zip(experts, groups, strict=False) if len(group)])
        by_row = torch.empty_like(outputs).index_copy_(0, order, outputs).view(len(rows), top_k, hidden)
        return (by_row * shares.to(rows.dtype)[..., None]).sum(dim=1)

    return apply
