"""A launch says that it is compiling when it is, and only then."""

import copy
import logging.handlers

import numba
import torch

from omni.kernels.cpu.routing import spread_rows
from omni.runtime import progress
from tests.kernels.triton_worker import start_workers


def lines_said(compile_kernel):
    """For each of two launches."""
    said = []
    for _ in range(2):
        handler = logging.handlers.BufferingHandler(100)
        logging.getLogger("omni.progress").addHandler(handler)
        progress.compiling.cache_clear()
        compile_kernel()
        logging.getLogger("omni.progress").removeHandler(handler)
        said.append([record.getMessage().partition(",")[0] for record in handler.buffer])
    return said


def test_cpu_kernels_say_so_until_they_are_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def compile_kernel():
        kernel = copy.copy(spread_rows)
        kernel._compiled = None
        kernel.compile()

    assert lines_said(compile_kernel) == [["compiling kernels for this CPU"], []]


def test_gpu_kernels_say_so_until_they_are_cached(tmp_path):
    with start_workers(1, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)) as worker:
        assert worker.submit(lines_said, compile_for_a_gpu).result() == [["compiling kernels for this GPU"], []]


def compile_for_a_gpu():
    import triton

    from omni.kernels.cuda import CudaKernels, rowwise
    from tests.kernels.triton_compiler import AbsentGpu

    triton.runtime.driver.set_active(AbsentGpu(90))
    kernel = rowwise._silu_mul
    kernel.device_caches.clear()
    kernel.run = lambda *arguments, warmup, **options: type(kernel).run(kernel, *arguments, warmup=True, **options)
    weight = torch.empty(16, 1, device="meta")
    CudaKernels(weight.device, weight.dtype).gated_linear(weight, weight)(weight)
