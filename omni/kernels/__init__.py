"""The operations that models are built from, once for each kind of device."""

from typing import Any

import torch

from omni.kernels.interface import Kernels


def kernels_for(device: torch.device, dtype: torch.dtype, **cpu_options: Any) -> Kernels:
    """The options are those of `CpuKernels`."""
    # Imported here because each set needs a compiler that the other's machine may lack.
    if device.type == "cuda":
        from omni.kernels.cuda import CudaKernels

        return CudaKernels.checked(device, dtype)
    from omni.kernels.cpu import CpuKernels

    return CpuKernels(dtype, **cpu_options)
