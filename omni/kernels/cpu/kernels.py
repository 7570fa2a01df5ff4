"""The `Kernels` interface on a CPU."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from omni.errors import LaunchError
from omni.kernels.cpu import (
    amx,
    attention,
    attention_items,
    chain,
    elementwise,
    multiply,
    narrow,
    norm,
    pages,
    reductions,
    routing,
    transposed,
)
from omni.kernels.cpu.linear import Arithmetic, PackedLinear, ScreenedHead
from omni.kernels.cpu.low_rank import PackedLowRank
from omni.kernels.cpu.memory import Arena
from omni.kernels.cpu.replay.lowering import Lowering
from omni.kernels.cpu.replay.recording import Recording
from omni.kernels.cpu.simd import HAS_HALVES
from omni.kernels.errors import largest_error
from omni.kernels.interface import AttentionSpec, KVCache, LowRank, Product
from omni.kernels.masks import apply_bitmask
from omni.kernels.quantized import QuantizedWeight
from omni.kernels.schemes import STRIP
from omni.runtime.scopes import replacing

logger = logging.getLogger(__name__)

_KERNELS = (
    multiply.multiply,
    multiply.look_up,
    transposed.multiply_transposed,
    norm.add_and_normalize,
    attention_items.plan_items,
    pages.write_pages,
    attention.attend,
    attention.merge_chunks,
    elementwise.map_elements,
    reductions.reduce_rows,
    chain.run_in_order,
)


def _amx_works() -> bool:
    if not amx.is_available():
        return False
    weight, rows = torch.randn(2, 90, 96, generator=torch.Generator().manual_seed(0)).bfloat16()
    product = PackedLinear(Arena(slab_bytes=0), Arithmetic(bfloat16=True, amx=True), [weight])
    actual = torch.cat([product(part) for part in rows.float().split([1, 89])])
    if not (works := largest_error(actual, rows.float() @ weight.float().T) <= 1e-4):
        logger.warning("self-check: AMX gave a wrong product, so it isn't used")
    return works


class CpuKernels:
    """Rows are float32 between kernels, whatever the products compute in."""

    is_accelerator = False
    add_rms_norm = staticmethod(norm.add_rms_norm)
    attention = staticmethod(attention.attention)
    route = staticmethod(routing.route)
    mix = staticmethod(routing.mix)
    read_cache = staticmethod(pages.read_cache)
    record = Recording
    mask_logits = staticmethod(apply_bitmask)

    def __init__(
        self, dtype: torch.dtype = torch.float32, int8_activations: bool = False, kv_dtype: torch.dtype = torch.float32
    ) -> None:
        if dtype not in (torch.float32, torch.bfloat16):
            name = str(dtype).removeprefix("torch.")
            raise LaunchError(f"--dtype {name} is not supported on the CPU: use --dtype float32 or bfloat16")
        if (is_bfloat16 := dtype is torch.bfloat16) and not narrow.HAS_BFLOAT16:
            logger.warning("this CPU has no bfloat16 dot product, so --dtype bfloat16 is slower here than float32")
        if kv_dtype is torch.float16 and not HAS_HALVES:
            raise LaunchError("--kv-cache-dtype float16 needs a CPU that converts float16 (F16C), and this one doesn't")
        self.kv_dtype = kv_dtype
        self.device = torch.device("cpu")
        self.dtype = torch.float32
        self.arithmetic = "int8" if int8_activations else str(dtype).removeprefix("torch.")
        self._arithmetic = Arithmetic(is_bfloat16, int8_activations, amx=is_bfloat16 and _amx_works())
        self._arena = Arena()

    def exactly(self) -> AbstractContextManager[object]:
        return replacing(self._arithmetic, "is_suspended", True)

    def lowered(self) -> AbstractContextManager[object]:
        return Lowering().entered()

    def linear(self, weight: Tensor | Sequence[Tensor], bias: Tensor | None = None) -> Product:
        return PackedLinear(self._arena, self._arithmetic, [weight] if isinstance(weight, Tensor) else weight, bias)

    def exact_linear(self, weight: Tensor) -> Product:
        return PackedLinear(Arena(slab_bytes=0), Arithmetic(), [weight])

    def head(self, weight: Tensor) -> Product:
        if isinstance(weight, QuantizedWeight) or weight.shape[1] % STRIP:  # a copy would be no smaller
            return self.linear(weight)
        return ScreenedHead(self._arena, self._arithmetic, weight)

    def gated_linear(self, gate: Tensor, up: Tensor) -> Product:
        return PackedLinear(self._arena, self._arithmetic, [gate, up], is_gated=True)

    def low_rank(self, downs: Sequence[Tensor], ups: Sequence[Tensor]) -> LowRank:
        return PackedLowRank(downs, ups)

    def allocate_cache(self, num_blocks: int, spec: AttentionSpec) -> KVCache:
        for kernel in _KERNELS:
            kernel.compile()  # once the model is known to load, and before the first request
        return pages.allocate_cache(num_blocks, spec, self.dtype if self._arithmetic.is_suspended else self.kv_dtype)
