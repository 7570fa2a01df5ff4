"""Runs the wrappers with no GPU, compiling each kernel that they launch for one in place of running it."""

import re
import subprocess
import tempfile
from functools import partial
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from omni.kernels.cuda import CudaKernels
from omni.kernels.cuda.coded import coded_product
from omni.kernels.interface import PagedBatch, Rotary
from omni.kernels.quantized import Coded


class Binary(NamedTuple):
    name: str
    shared_bytes: int
    registers: int
    stack_bytes: int  # spilled registers go here
    ptx: str


class AbsentGpu(NamedTuple):
    """As much of a Triton driver as compiling asks for."""

    capability: int

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps a target and a cache for each device

    def get_current_stream(self, device):
        return 0


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Binary(kernel.name, kernel.metadata.shared, registers, stack_bytes, kernel.asm["ptx"])


def run_layer(kernels, spec, hidden_size, mlp_size, head_norms, query_lens, table_width, misalignment):
    """Launch all that a decoder layer does. Meta tensors hold no values, so a wrapper that read one would raise."""
    num_rows, num_sequences = sum(query_lens), len(query_lens)

    def floats(*shape):
        return torch.empty(shape, dtype=kernels.dtype, device=kernels.device)

    def ints(count):
        return torch.empty(misalignment + count, dtype=torch.int32, device=kernels.device)[misalignment:]

    tables = ints(num_sequences * table_width).view(num_sequences, table_width)
    batch = PagedBatch(
        ints(num_rows), ints(num_rows), ints(num_sequences + 1), ints(num_sequences), tables, max(query_lens)
    )
    norm = floats(spec.head_dim) if head_norms else None
    rotary = Rotary(torch.empty(8, spec.head_dim, device=kernels.device), norm, norm, 1e-6)
    qkv = floats(num_rows, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
    kernels.attention(qkv, kernels.allocate_cache(2, spec), batch, spec, rotary)
    residual = floats(num_rows, hidden_size)
    kernels.add_rms_norm(residual, None, floats(hidden_size), 1e-6)
    kernels.add_rms_norm(residual, residual, floats(hidden_size), 1e-6)
    kernels.gated_linear(floats(mlp_size, 1), floats(mlp_size, 1))(floats(num_rows, 1))
    kernels.grouped_product(residual, floats(128, 1536, hidden_size), ints(129))
    weights, indices = floats(2, num_rows, 3).float(), ints(2 * num_rows).long().view(2, num_rows)
    kernels.steer(residual, weights, indices, *floats(2, 4, hidden_size).float())


def run_coded(dtype, scheme, num_rows, num_outputs, num_experts):
    def empty(width, *rest, dtype):
        return torch.empty(*[num_experts] * bool(num_experts), num_outputs, width, *rest, dtype=dtype, device="meta")

    count, inputs = 2 if scheme.shift else 1, 4096
    words = empty(inputs * scheme.bits // 32, dtype=torch.int32)
    factors = empty(inputs // scheme.group_size, count, dtype=scheme.factor_dtype)
    outer = scheme.outer_size and empty(inputs // scheme.outer_size, count, dtype=torch.float32)
    starts = words.new_empty(num_experts + 1) if num_experts else None
    coded_product(words.new_empty(num_rows, inputs, dtype=dtype), Coded(scheme, words, factors, outer), starts)


def compile_layer(capability, dtype, spec, hidden_size, mlp_size, head_norms, batches):
    kernels = CudaKernels(torch.device("meta"), dtype)
    return compile_each(capability, partial(run_layer, kernels, spec, hidden_size, mlp_size, head_norms), batches)


def compile_each(capability, launch, cases):
    """For each case in turn, the binaries that no earlier case needed."""
    triton.runtime.driver.set_active(AbsentGpu(capability))
    run, compiled = JITFunction.run, {}

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    try:
        binaries = []
        for case in cases:
            known = len(compiled)
            launch(*case)
            binaries.append([describe(kernel) for kernel in list(compiled.values())[known:]])
        return binaries
    finally:
        JITFunction.run = run
