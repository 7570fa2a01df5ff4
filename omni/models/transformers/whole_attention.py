"""An encoder's attention, in which every row sees every other, without the matrix of weights that eager code makes."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from omni.kernels.cpu.pages import MAX_HEAD_DIM
from omni.kernels.interface import BLOCK_SIZE, AttentionSpec, Kernels, KVCache, PagedBatch
from omni.models.transformers.points import uses_attention_interface

_NAME = "omni_whole"
_APPLIED_OR_HARMLESS = {"scaling", "dropout", "output_attentions", "use_cache", "position_ids"}

AttentionInterface.register(_NAME, lambda module, *args, **kwargs: module.attend_whole(module, *args, **kwargs))
AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["eager"])


def attend_whole_in(encoder: nn.Module, kernels: Kernels) -> None:
    """A call that has a mask, a bias or a cap stays with the model's own code."""
    attention = _WholeAttention(kernels)
    for module in filter(uses_attention_interface, encoder.modules()):
        eager = inspect.unwrap(type(module).forward).__globals__["eager_attention_forward"]
        module.attend_whole = partial(attention.attend, eager)  # type: ignore[assignment]
        module.config._attn_implementation = _NAME  # type: ignore[union-attr]


class _WholeAttention:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._scratch: dict[AttentionSpec, tuple[int, KVCache]] = {}  # with its number of pages

    def attend(self, eager: Any, module: nn.Module, *args: Any, **rest: Any) -> tuple[Tensor, None]:
        query, key, value, *masks = args
        given = {name for name, each in rest.items() if each is not None}
        if any(each is not None for each in masks) or given - _APPLIED_OR_HARMLESS:
            return eager(module, *args, **rest)
        num_heads, head_dim = query.shape[1], query.shape[3]
        spec = AttentionSpec(num_heads, key.shape[1], head_dim, rest.get("scaling") or head_dim**-0.5)
        if self._kernels.is_accelerator or not value.shape[3] == head_dim <= MAX_HEAD_DIM:
            output = nn.functional.scaled_dot_product_attention(query, key, value, scale=spec.scale, enable_gqa=True)
            return output.transpose(1, 2), None
        qkv = torch.cat([heads[0].transpose(0, 1) for heads in (query, key, value)], dim=1).flatten(1)
        return self._on_pages(qkv, spec).view(1, -1, num_heads, head_dim), None

    def _on_pages(self, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        """Each row writes its own key, and then attends as the last one would."""
        count, num_pages = len(qkv), -(-len(qkv) // BLOCK_SIZE)
        if spec not in self._scratch or self._scratch[spec][0] < num_pages:
            self._scratch[spec] = num_pages, self._kernels.allocate_cache(num_pages, spec)
        starts = torch.arange(count + 1, dtype=torch.int32)
        lengths, tables = torch.full((count,), count, dtype=torch.int32), starts[:num_pages].repeat(count, 1)
        batch = PagedBatch(lengths - 1, starts[:count], starts, lengths, tables, 1)
        return self._kernels.attention(qkv, self._scratch[spec][1], batch, spec, None)
