"""A CPU's formulas run in numpy, on torch's own memory. Its calls cost a fraction of torch's, and unlike torch's, they
give a row the same bits in any batch."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from omni.kernels.interface import HostKernels, Product
from omni.program.device import HOST, Device
from omni.program.operations import Constant
from omni.runner.torch_device import Head, TorchDevice
from omni.runtime.tensors import as_array


class CpuDevice(TorchDevice):
    def __init__(self, kernels: HostKernels, head: Head) -> None:
        super().__init__(kernels.device, head, kernels.dtype)
        self._numpy = _Numpy(kernels, head)

    @property
    def calculator(self) -> Device:
        return self._numpy

    def upload(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values)

    def upload_ints(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        return [torch.from_numpy(each.astype(np.int32)) for each in arrays]

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        """numpy asks for huge pages, and so takes far fewer faults than torch."""
        return torch.from_numpy(np.empty(shape, np.float32)) if dtype is torch.float32 else super().empty(shape, dtype)

    def copy_runs(self, target: Tensor, source: Tensor, runs: Sequence[tuple[int, int, int]]) -> None:
        HOST.copy_runs(as_array(target), as_array(source), runs)

    def to_calculator(self, rows: Tensor) -> np.ndarray:
        return rows.numpy()

    def from_calculator(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(rows)


class _Numpy(Device):
    def __init__(self, kernels: HostKernels, head: Head) -> None:
        self._kernels, self._head = kernels, head
        self._packed: WeakValueDictionary[bytes, Product] = WeakValueDictionary()  # so that requests share one

    def hold(self, matrix: Constant) -> None:
        if matrix.on_device is None and (packed := self._packed.get(matrix.digest())) is not None:
            matrix.on_device = packed
        elif matrix.on_device is None:
            packed = self._kernels.exact_linear(torch.from_numpy(matrix.values).T)
            matrix.on_device = self._packed[matrix.digest()] = packed

    def multiply(self, rows: np.ndarray, matrix: Constant) -> np.ndarray:
        self.hold(matrix)
        product: np.ndarray = matrix.on_device(_as_tensor(rows)).numpy()
        return product

    def final_norm(self, rows: np.ndarray) -> np.ndarray:
        return self._head.final_norm(_as_tensor(rows)).numpy()

    def logits(self, final: np.ndarray) -> np.ndarray:
        return self._head.logits(_as_tensor(final)).numpy()


def _as_tensor(rows: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(rows, requirements=["C", "W"]))
