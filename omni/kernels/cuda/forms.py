"""The fast forms of each operation: other libraries' where they suit the device, and then ours."""

import os
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from omni.errors import LaunchError
from omni.kernels import plain
from omni.kernels.cuda import attention, coded, experts, rotary, rowwise
from omni.kernels.cuda.self_check import Form, Forms
from omni.kernels.interface import AttentionSpec, KVCache, PagedBatch

# FlashAttention 3. Version 2 takes only pages of a multiple of 256 positions.
_FLASH_ATTENTION = "flash_attn_interface"
_GROUPED_MM_GENERATIONS = (9, 10)  # on others, torch reads the groups' sizes on the host
# A kernel that writes out of bounds can leave the device unusable, and then the self-check has nothing to fall back on.
_SKIP = "OMNI_SKIP_KERNELS"
_MAKERS = ("triton", "flash-attention", "torch", "xgrammar")


def xgrammar_mask(logits: Tensor, bitmask: Tensor) -> None:
    import_module("xgrammar").apply_token_bitmask_inplace(logits, bitmask, vocab_size=logits.shape[1])


OWN: dict[str, Form] = {
    "silu_mul": rowwise.silu_mul,
    "add_rms_norm": rowwise.add_rms_norm,
    "rotate_and_cache": rotary.rotate_and_cache,
    "paged_attention": attention.paged_attention,
    "grouped_product": experts.grouped_product,
    "coded_product": coded.coded_product,
    "steer": rowwise.steer,
    "mask_logits": xgrammar_mask,
}


def fast_forms(device: torch.device, dtype: torch.dtype) -> Forms:
    forms: dict[str, dict[str, Form]] = {name: {} for name in OWN}
    if dtype is not torch.float32 and find_spec(_FLASH_ATTENTION):
        forms["paged_attention"]["flash-attention"] = flash_attention
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None
    if dtype is torch.bfloat16 and generation in _GROUPED_MM_GENERATIONS:
        forms["grouped_product"]["torch"] = torch_grouped_product
    for name, form in OWN.items():
        forms[name]["xgrammar" if form is xgrammar_mask else "triton"] = form
    skipped = {name.strip() for name in os.environ.get(_SKIP, "").split(",")} - {""}
    if unknown := skipped.difference(known := (*_MAKERS, *forms)):
        raise LaunchError(f"{_SKIP} names {min(unknown)!r:.50}, and it takes these: {', '.join(known)}")
    return {
        operation: {name: form for name, form in own.items() if skipped.isdisjoint((operation, name))}
        for operation, own in forms.items()
    }


def flash_attention(qkv: Tensor, cache: KVCache, batch: PagedBatch, spec: AttentionSpec) -> Tensor:
    """It wants pages as `[blocks, positions, KV heads, head_dim]`, with any strides, so ours are passed as a view."""
    output: Tensor = import_module(_FLASH_ATTENTION).flash_attn_with_kvcache(
        plain.split_heads(qkv, spec)[0],
        *(pages.transpose(1, 2) for pages in cache),
        cache_seqlens=batch.context_lens,
        page_table=batch.block_tables,
        cu_seqlens_q=batch.query_starts,
        max_seqlen_q=batch.max_query_len,
        softmax_scale=spec.scale,
        causal=True,
        window_size=(-1, -1) if spec.window is None else (spec.window - 1, 0),
        softcap=spec.softcap or 0.0,
    )
    return output.flatten(1)


def torch_grouped_product(rows: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
    return torch._grouped_mm(rows.contiguous(), weights.mT, offs=starts[1:])
