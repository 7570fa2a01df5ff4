"""RoPE's angles, and the rotation by them."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from omni.kernels.interface import AttentionSpec, Rotary
from omni.kernels.plain import split_heads


def rope_table(config: PreTrainedConfig, head_dim: int, num_positions: int) -> Tensor:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        frequencies, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim), 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(gain)


def rotate(qkv: Tensor, cos_sin: Tensor, spec: AttentionSpec, rotary: Rotary) -> None:
    """In place, what the attention kernel does with `rotary`, but with one row of `cos_sin` for each row."""
    queries, keys, _ = split_heads(qkv, spec)
    for heads, norm in (queries, rotary.query_norm), (keys, rotary.key_norm):
        heads.copy_(rotated(heads if norm is None else F.rms_norm(heads, norm.shape, norm, rotary.eps), cos_sin))


def rotated(heads: Tensor, cos_sin: Tensor, sense: int = 1) -> Tensor:
    """A `sense` of -1 gives the transpose."""
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    first, second = heads.chunk(2, dim=-1)
    new_first, new_second = (turned := heads * cos.repeat(1, 1, 2)).chunk(2, dim=-1)
    new_first.sub_(second * sin, alpha=sense)  # `addcmul_` would round once, and the kernel rounds twice
    new_second.add_(first * sin, alpha=sense)
    return turned.to(heads.dtype)
