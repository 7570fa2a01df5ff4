"""Long-lived tensors on huge pages, where the system offers them."""

import math

import numpy as np
import torch
from torch import Tensor

from omni.runtime.tuning import return_freed_memory

CACHE_LINE = 64


class Arena:
    """Cuts tensors from large slabs. A slab is freed with its last tensor, and untouched pages cost no memory.

    numpy asks Linux for huge pages for a large array. torch doesn't, and most weights are too small to get their own.
    """

    def __init__(self, slab_bytes: int = 64 << 20) -> None:
        self._slab_bytes = slab_bytes
        self._free = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size + CACHE_LINE > len(self._free):
            if self._free.base is not None:
                return_freed_memory()  # what the last slab's weights were packed from, or they would be resident twice
            self._free = np.empty(max(size + CACHE_LINE, self._slab_bytes), np.uint8)
        start = -self._free.ctypes.data % CACHE_LINE
        taken, self._free = self._free[start : start + size], self._free[start + size :]
        return torch.from_numpy(taken).view(dtype).view(shape)
