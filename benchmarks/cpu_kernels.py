"""Our CPU kernels against torch's, at the default model's shapes, over all its layers."""

import argparse
import statistics
import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F

from omni.kernels.cpu import CpuKernels
from omni.kernels.cpu.narrow import HAS_BFLOAT16
from omni.kernels.interface import BLOCK_SIZE, AttentionSpec, PagedBatch, Rotary

LAYERS, HIDDEN, INNER = 30, 576, 1536
SPEC = AttentionSpec(num_heads=9, num_kv_heads=3, head_dim=64, scale=64**-0.5)
QKV = (SPEC.num_heads + 2 * SPEC.num_kv_heads) * SPEC.head_dim

Work = Callable[[], object]


def report(label: str, ours: Work, theirs: Work, rounds: int) -> None:
    times = [[timeit.timeit(work, number=1) for work in (ours, theirs)] for _ in range(rounds)]
    ours_ms, theirs_ms = (1000 * statistics.median(column) for column in zip(*times, strict=True))
    print(f"{label:52} {ours_ms:7.1f} ms, torch {theirs_ms:7.1f} ms", flush=True)


def products(dtype: torch.dtype, rounds: int) -> None:
    """Without the activation. Ours keep the bfloat16 weights; oneDNN gets them in `dtype`, packed in advance."""
    kernels = CpuKernels(dtype)
    shapes = [(QKV, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)] * LAYERS
    weights = [torch.randn(shape).bfloat16() for shape in shapes]
    ours = [kernels.linear(weight) for weight in weights]

    def compare(num_rows: int) -> None:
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

        report(f"weight products in {dtype}, {num_rows} rows", run_ours, run_theirs, rounds)

    for num_rows in (1, 8, 32, 128, 512):
        compare(num_rows)


def attention(kernels: CpuKernels, num_sequences: int, num_rows: int, context: int, rounds: int) -> None:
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

    report(f"attention, {num_sequences} x the last {num_rows} of {context} positions", run_ours, run_theirs, rounds)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, kernels = parser.parse_args().rounds, CpuKernels()
    for dtype in (torch.float32, torch.bfloat16) if HAS_BFLOAT16 else (torch.float32,):
        products(dtype, rounds)
    for shape in (32, 1, 160), (4, 128, 128), (1, 512, 4096):
        attention(kernels, *shape, rounds)


if __name__ == "__main__":
    main()
