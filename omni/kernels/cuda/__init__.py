"""Kernels for NVIDIA GPUs: cuBLAS for products, Triton for everything between them."""

from omni.kernels.cuda.kernels import CudaKernels

__all__ = ["CudaKernels"]
