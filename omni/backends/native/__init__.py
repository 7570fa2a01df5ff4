"""Our own scheduler and kernels, on a CPU or one GPU."""

from omni.backends.native.startup import load

__all__ = ["load"]
