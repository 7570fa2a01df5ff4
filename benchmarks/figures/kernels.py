"""Our CPU kernels against torch's, at the default model's shapes, over all its layers."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.reporting import Table, ratio, spread
from benchmarks.servers import Bench
from benchmarks.timing import in_turns, seconds
from omni.kernels.cpu import CpuKernels
from omni.kernels.cpu.narrow import HAS_BFLOAT16
from omni.kernels.interface import BLOCK_SIZE, AttentionSpec, PagedBatch, Rotary

LAYERS, HIDDEN, INNER = 30, 576, 1536
SPEC = AttentionSpec(num_heads=9, num_kv_heads=3, head_dim=64, scale=64**-0.5)
QKV = (SPEC.num_heads + 2 * SPEC.num_kv_heads) * SPEC.head_dim

Work = Callable[[], object]


def compare(label: str, ours: Work, theirs: Work, rounds: int) -> list[str]:
    own, other = in_turns({each: partial(seconds, each) for each in (ours, theirs)}, rounds).values()
    return [label, spread(1000 * own, " ms"), ratio(other, own)]


def products(dtype: torch.dtype, rounds: int) -> list[list[str]]:
    """Without the activation. Ours keep the bfloat16 weights; oneDNN gets them in `dtype`, packed in advance."""
    kernels = CpuKernels(dtype)
    shapes = [(QKV, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)] * LAYERS
    weights = [torch.randn(shape).bfloat16() for shape in shapes]
    ours = [kernels.linear(weight) for weight in weights]

    def of_rows(num_rows: int) -> list[str]:
        packed = [torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), num_rows) for weight in weights]
        by_width = {width: torch.randn(num_rows, width) for width in (HIDDEN, INNER)}
        inputs = [by_width[width] for _, width in shapes]
        their_inputs = [rows.to(dtype) for rows in inputs]

        def run_ours() -> None:
            for rows, linear in zip(inputs, ours, strict=True):
                linear(rows)

        def run_theirs() -> None:
            for rows, weight in zip(their_inputs, packed, strict=True):
                torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")

        label = f"Weight products in {str(dtype).removeprefix('torch.')}, rows: {num_rows}"
        return compare(label, run_ours, run_theirs, rounds)

    return [of_rows(count) for count in (1, 32, 512)]


def attention(kernels: CpuKernels, num_sequences: int, num_rows: int, context: int, rounds: int) -> list[str]:
    """Ours also applies RoPE and writes the pages. torch gets its keys and values contiguous."""
    tables = torch.arange(num_sequences * context // BLOCK_SIZE, dtype=torch.int32).view(num_sequences, -1)
    positions = torch.arange(context - num_rows, context, dtype=torch.int32)
    slots = tables[:, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    starts = torch.arange(num_sequences + 1, dtype=torch.int32) * num_rows
    lengths = torch.full((num_sequences,), context, dtype=torch.int32)
    batch = PagedBatch(positions.repeat(num_sequences), slots.flatten(), starts, lengths, tables, num_rows)
    caches = [kernels.allocate_cache(tables.numel(), SPEC) for _ in range(LAYERS)]
    for cache in caches:
        for pages in cache:
            pages.normal_()
    qkv, rotary = torch.randn(num_sequences * num_rows, QKV), Rotary(torch.rand(context, SPEC.head_dim))
    queries = torch.randn(num_sequences, SPEC.num_heads, num_rows, SPEC.head_dim)
    if num_rows == 1:  # a group's heads as rows, so that torch too reads each key once
        queries = queries.view(num_sequences, SPEC.num_kv_heads, -1, SPEC.head_dim)
    dense = torch.randn(LAYERS, 2, num_sequences, SPEC.num_kv_heads, context, SPEC.head_dim)
    mask = torch.arange(context) <= positions[:, None] if 1 < num_rows < context else None

    def run_ours() -> None:
        for cache in caches:
            kernels.attention(qkv, cache, batch, SPEC, rotary)

    def run_theirs() -> None:
        for keys, values in dense:
            F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=num_rows == context, enable_gqa=True)

    label = f"Attention, {num_sequences} x the last {num_rows} of {context:,} positions"
    return compare(label, run_ours, run_theirs, rounds)


@torch.inference_mode()
def measure(bench: Bench) -> Iterator[Table]:
    rounds, dtypes = 2 * bench.rounds, [torch.float32, *[torch.bfloat16] * HAS_BFLOAT16]
    rows = [row for dtype in dtypes for row in products(dtype, rounds)]
    rows += [attention(CpuKernels(), *shape, rounds) for shape in ((32, 1, 160), (4, 128, 128), (1, 512, 4096))]
    yield Table("kernels", ["over 30 layers", "ours", "our speed over torch's"], rows)
