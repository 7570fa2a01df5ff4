"""Everything between the QKV projection and attention: the norm of each head, RoPE, and the write to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from omni.kernels.interface import BLOCK_SIZE, AttentionSpec, KVCache, PagedBatch, Rotary

_TILE_HEADS = 8


def rotate_and_cache(
    qkv: Tensor, cache: KVCache, batch: PagedBatch, spec: AttentionSpec, rotary: Rotary | None
) -> None:
    """Rotate the queries in place, and write the rotated keys and the values to their slots."""
    half = triton.cdiv(spec.head_dim, 2)
    tile_half = triton.next_power_of_2(half)
    _rotate_and_cache[len(qkv), triton.cdiv(spec.num_heads + 2 * spec.num_kv_heads, _TILE_HEADS)](
        qkv,
        cache.keys,
        cache.values,
        batch.positions,
        batch.slots,
        rotary.cos_sin if rotary else None,
        rotary.query_norm if rotary else None,
        rotary.key_norm if rotary else None,
        float(rotary.eps) if rotary else 0.0,
        HEADS=spec.num_heads,
        KV_HEADS=spec.num_kv_heads,
        HEAD_DIM=spec.head_dim,
        HALF=half,
        PAGE=BLOCK_SIZE,
        TILE_HEADS=_TILE_HEADS,
        TILE_HALF=tile_half,
        num_warps=max(tile_half // 32, 1),
        enable_fp_fusion=True,
    )


@triton.jit(do_not_specialize=["positions", "slots"])
def _rotate_and_cache(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cos_sin: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.float32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    PAGE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
) -> None:
    """One program takes a few of one row's heads, which may be queries, keys or values, each as two halves."""
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    dims = tl.arange(0, TILE_HALF)[None, :]
    exists = heads < HEADS + 2 * KV_HEADS
    is_query = heads < HEADS
    is_key = (heads >= HEADS) & (heads < HEADS + KV_HEADS)
    is_value = (heads >= HEADS + KV_HEADS) & exists
    in_low, in_high = dims < HALF, dims < HEAD_DIM - HALF

    slot = tl.load(slots + row).to(tl.int64)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM + dims
    low = tl.load(source, mask=exists & in_low, other=0.0)
    high = tl.load(source + HALF, mask=exists & in_high, other=0.0)

    kv_heads = tl.where(is_key, heads - HEADS, heads - HEADS - KV_HEADS)
    cached = ((slot // PAGE * KV_HEADS + kv_heads) * PAGE + slot % PAGE) * HEAD_DIM + dims
    # As `with_finite_values` does. A key's lanes look at its value, which another program may be writing.
    value = source + tl.where(is_key, KV_HEADS * HEAD_DIM, 0)
    value_low = tl.load(value, mask=(is_key | is_value) & in_low, other=0.0).to(tl.float32)
    value_high = tl.load(value + HALF, mask=(is_key | is_value) & in_high, other=0.0).to(tl.float32)
    is_finite = tl.sum(value_low * 0.0 + value_high * 0.0, axis=1)[:, None] == 0.0
    tl.store(values + cached, tl.where(is_finite, value_low, 0.0), mask=is_value & in_low)
    tl.store(values + cached + HALF, tl.where(is_finite, value_high, 0.0), mask=is_value & in_high)

    if cos_sin is not None:
        x, y = low.to(tl.float32), high.to(tl.float32)
        if query_norm is not None:
            x, y = _norm_heads(x, y, is_query, query_norm, eps, dims, HALF)
        if key_norm is not None:
            x, y = _norm_heads(x, y, is_key, key_norm, eps, dims, HALF)
        angles = cos_sin + tl.load(positions + row).to(tl.int64) * HEAD_DIM + dims
        cos = tl.load(angles, mask=in_low, other=0.0)
        sin = tl.load(angles + HALF, mask=in_high, other=0.0)
        low = (x * cos - y * sin).to(qkv.dtype.element_ty)
        high = (y * cos + x * sin).to(qkv.dtype.element_ty)
        tl.store(source, low, mask=is_query & in_low)
        tl.store(source + HALF, high, mask=is_query & in_high)

    tl.store(keys + cached, tl.where(is_finite, low.to(tl.float32), float("nan")), mask=is_key & in_low)
    tl.store(keys + cached + HALF, high, mask=is_key & in_high)


@triton.jit
def _norm_heads(
    x: tl.tensor,
    y: tl.tensor,
    chosen: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    dims: tl.tensor,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """RMS-norm the chosen heads, whose halves are `x` and `y`, and leave the others."""
    inverse_rms = tl.rsqrt(tl.sum(x * x + y * y, axis=1) / (2 * HALF) + eps)[:, None]
    x_gain = tl.load(weight + dims, mask=dims < HALF, other=0.0).to(tl.float32)
    y_gain = tl.load(weight + HALF + dims, mask=dims < HALF, other=0.0).to(tl.float32)
    return tl.where(chosen, x * inverse_rms * x_gain, x), tl.where(chosen, y * inverse_rms * y_gain, y)
