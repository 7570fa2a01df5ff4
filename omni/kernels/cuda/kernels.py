"""The `Kernels` of a CUDA device.

Every call can be captured in a CUDA graph once it has run eagerly, and replayed with other context lengths: grids
come from tensor shapes and `max_query_len` alone. What is compiled depends on the model, never on the batch's size.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from omni.kernels import plain
from omni.kernels.cuda.attention import MAX_HEAD_DIM
from omni.kernels.cuda.forms import OWN, fast_forms
from omni.kernels.cuda.linear import CudaProduct
from omni.kernels.cuda.self_check import Forms, SelfCheck
from omni.kernels.interface import (
    BLOCK_SIZE,
    AttentionSpec,
    DenseLowRank,
    KVCache,
    LowRank,
    PagedBatch,
    Product,
    Rotary,
)
from omni.kernels.quantized import coded_of, widened
from omni.runtime import progress


@dataclass(eq=False, slots=True)
class CudaKernels:
    """With TRITON_INTERPRET=1 set before Triton is imported, `device` may be the CPU."""

    device: torch.device
    dtype: torch.dtype
    _graphs: list[torch.cuda.CUDAGraph] = field(default_factory=list)  # the first, which owns the pool
    # Of each operation's forms, the first that passes its check is used. With none, ours run unchecked.
    forms: Forms | None = field(default=None, kw_only=True)
    arithmetic: str = field(init=False)
    _check: SelfCheck = field(init=False)

    is_accelerator = True
    read_cache = staticmethod(plain.read_cache)
    route = staticmethod(plain.route)
    mix = staticmethod(plain.mix)

    def __post_init__(self) -> None:
        triton.knobs.compilation.listener = _report_cache_miss
        self.arithmetic = str(self.dtype).removeprefix("torch.")
        self._check = SelfCheck(self.forms or {})

    @classmethod
    def checked(cls, device: torch.device, dtype: torch.dtype) -> Self:
        return cls(device, dtype, forms=fast_forms(device, dtype))

    @property
    def kv_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def in_use(self) -> Mapping[str, str]:
        return self._check.in_use

    @property
    def faults(self) -> Sequence[str]:
        return self._check.faults

    def exactly(self) -> AbstractContextManager[object]:
        return nullcontext()

    def linear(self, weight: Tensor | Sequence[Tensor], bias: Tensor | None = None) -> Product:
        weights = [weight] if isinstance(weight, Tensor) else weight
        return CudaProduct(weights, bias, self._like, self._multiply, self.grouped_product)

    def head(self, weight: Tensor) -> Product:
        return self.linear(weight)

    def gated_linear(self, gate: Tensor, up: Tensor) -> Product:
        activation = partial(self._run, "silu_mul")
        return CudaProduct([gate, up], None, self._like, self._multiply, self.grouped_product, activation)

    def low_rank(self, downs: Sequence[Tensor], ups: Sequence[Tensor]) -> LowRank:
        return DenseLowRank(torch.cat(list(downs)).to(self._like), torch.block_diag(*ups).to(self._like))

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        return self._run("add_rms_norm", residual, update, weight, eps)

    def grouped_product(self, rows: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
        if coded := coded_of(weights):
            return self._run("coded_product", rows, coded, starts)
        return self._run("grouped_product", rows, widened(weights), starts)

    def steer(self, rows: Tensor, weights: Tensor, indices: Tensor, vectors: Tensor, spared: Tensor) -> None:
        self._run("steer", rows, weights, indices, vectors, spared)

    def mask_logits(self, logits: Tensor, bitmask: Tensor) -> None:
        self._run("mask_logits", logits, bitmask)

    def record(self, run: Callable[[], object]) -> Callable[[], object]:
        run()  # compiles and checks the kernels, which can't happen during capture
        if not self._graphs:
            with _never_waiting():  # a wait in a capture raises too, but can leave the allocator unusable
                run()
        graph = torch.cuda.CUDAGraph()
        # Graphs never run at the same time, and keep nothing between runs, so they share their memory.
        pool = self._graphs[0].pool() if self._graphs else None
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):  # media is encoded meanwhile
            run()
        self._graphs[:] = self._graphs or [graph]
        return graph.replay

    def allocate_cache(self, num_blocks: int, spec: AttentionSpec) -> KVCache:
        if spec.head_dim > MAX_HEAD_DIM:
            raise ValueError(
                f"head_dim {spec.head_dim} is too large: the CUDA kernels take up to {MAX_HEAD_DIM}; use --device cpu"
            )
        # Heads outside positions, so that one head's share of a page is one contiguous read.
        shape = (num_blocks, spec.num_kv_heads, BLOCK_SIZE, spec.head_dim)
        keys = torch.empty(shape, dtype=self.dtype, device=self.device)
        return KVCache(keys, torch.empty_like(keys))

    def attention(
        self, qkv: Tensor, cache: KVCache, batch: PagedBatch, spec: AttentionSpec, rotary: Rotary | None
    ) -> Tensor:
        self._run("rotate_and_cache", qkv, cache, batch, spec, rotary)
        return self._run("paged_attention", qkv, cache, batch, spec)

    def _run(self, operation: str, *args: Any) -> Tensor:
        # Triton launches on the thread's current device, wherever its arguments are.
        with torch.cuda.device_of(args[0]):
            form = OWN[operation] if self.forms is None else self._check.form_for(operation, args)
            return form(*args)

    def _multiply(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if (coded := coded_of(weight)) is None:
            return F.linear(rows, widened(weight), bias)
        out = self._run("coded_product", rows, coded, None)
        return out if bias is None else out.add_(bias)

    @property
    def _like(self) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device)


@contextmanager
def _never_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _report_cache_miss(*, cache_hit: bool, **_: object) -> None:
    if not cache_hit:
        progress.compiling("GPU")
