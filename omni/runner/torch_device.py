"""A CPU or a GPU as torch has it. No copy to or from it makes the host wait, until the host asks for the result."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from omni.config import MB
from omni.errors import LaunchError
from omni.kernels.upload import upload
from omni.program.device import Device
from omni.program.operations import Constant
from omni.runtime.tensors import as_array
from scheduling.table import ranges

Download = Callable[[], list[np.ndarray]]

_RESIDENT_MB = 64  # of requests' own arrays, so that each step doesn't upload them again
_GAP = np.zeros(4, np.int32)  # between arrays, up to the 16 bytes that Triton's fastest loads need


def resolve_device(name: str) -> str:
    """What --device means here: cpu, cuda or cuda:N."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return name
    kind, _, number = name.partition(":")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise LaunchError(f"--device {name} is unknown: use auto, cpu, cuda or cuda:N")
    if int(number or 0) >= torch.cuda.device_count():
        raise LaunchError(f"--device {name}: torch finds {torch.cuda.device_count()} CUDA devices here")
    return name


class Head(Protocol):
    """What follows a model's last block."""

    def final_norm(self, rows: Tensor) -> Tensor: ...

    def logits(self, final: Tensor) -> Tensor: ...


class TorchDevice(Device):
    xp = torch

    def __init__(self, location: torch.device, head: Head | None = None, dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is that of the rows that the `head` takes."""
        self.location, self._head, self._dtype = location, head, dtype
        self.max_values = Device.max_values if location.type == "cpu" else 2**26
        self._copy_stream = torch.cuda.Stream(location) if location.type == "cuda" else None
        self._recent: LRUCache[bytes, Tensor] = LRUCache(_RESIDENT_MB * MB, lambda tensor: tensor.nbytes)

    def upload(self, values: np.ndarray) -> Tensor:
        return upload(values, self.location)

    def upload_ints(self, arrays: Sequence[np.ndarray]) -> Sequence[Tensor]:
        """As int32, in one copy."""
        pieces = [piece for each in arrays for piece in (each.ravel(), _GAP[: -each.size % len(_GAP)])]
        parts = self.upload(np.concatenate(pieces, dtype=np.int32, casting="same_kind")).split(list(map(len, pieces)))
        return [part.view(each.shape) for part, each in zip(parts[::2], arrays, strict=True)]

    def indices(self, values: Sequence[int]) -> Tensor:
        return self.upload(np.array(values, np.int64))

    def resident(self, constant: Constant) -> Tensor:
        if (tensor := self._recent.get(constant.digest(), constant.on_device)) is None:
            tensor = self.upload(constant.values)
            if tensor.nbytes <= self._recent.maxsize:
                self._recent[constant.digest()] = tensor
        return tensor

    def hold(self, matrix: Constant) -> None:
        if matrix.on_device is None:
            matrix.on_device = torch.from_numpy(matrix.values).to(self.location)

    def final_norm(self, rows: Tensor) -> Tensor:
        assert self._head is not None
        return self._head.final_norm(rows.to(self._dtype)).float()

    def logits(self, final: Tensor) -> Tensor:
        assert self._head is not None
        return self._head.logits(final.to(self._dtype))

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.location)

    def cast(self, rows: Tensor, dtype: Any) -> Tensor:
        return rows.to(dtype)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def take(self, rows: Tensor, indices: np.ndarray, axis: int = 0) -> Tensor:
        return rows.index_select(axis, self.upload(indices))

    def put(self, rows: Tensor, indices: np.ndarray, values: Tensor) -> None:
        rows.index_copy_(0, self.upload(indices), values)

    def copy_runs(self, target: Tensor, source: Tensor, runs: Sequence[tuple[int, int, int]]) -> None:
        targets, starts, counts = np.array(runs).T
        self.put(target, ranges(targets, counts), self.take(source, ranges(starts, counts)))

    def sum_runs(self, planes: Tensor, run_indices: np.ndarray) -> Tensor:
        sums = planes.new_zeros(len(planes), int(run_indices[-1]) + 1, planes.shape[2], dtype=torch.float32)
        return sums.index_add_(1, self.upload(run_indices), planes.float())

    def contiguous(self, rows: Tensor) -> Tensor:
        return rows.contiguous()

    def largest_places(self, rows: Tensor, count: int) -> Tensor:
        if count == rows.shape[-1]:
            return rows.argsort(dim=-1, descending=True, stable=True)
        return rows.argmax(dim=-1, keepdim=True) if count == 1 else rows.topk(count, dim=-1).indices

    def take_along(self, rows: Tensor, indices: Tensor) -> Tensor:
        return rows.gather(-1, indices)

    def put_along(self, rows: Tensor, indices: Tensor, values: Tensor) -> None:
        rows.scatter_(-1, indices, values)

    def download(self, tensors: Sequence[Tensor]) -> Download:
        """Start one copy of tensors that nothing will write again. The returned function waits, and gives arrays."""
        if self._copy_stream is None or not tensors:
            return lambda: list(map(as_array, tensors))
        return self._to_host(tensors, self._copy_stream)

    def _to_host(self, tensors: Sequence[Tensor], stream: torch.cuda.Stream) -> Download:
        packed = torch.cat([each.reshape(-1).view(torch.uint8) for each in tensors])
        sizes, layouts = [each.nbytes for each in tensors], [(each.dtype, each.shape) for each in tensors]
        host = torch.empty(packed.shape, dtype=packed.dtype, pin_memory=True)
        stream.wait_stream(torch.cuda.current_stream(self.location))
        with torch.cuda.stream(stream):
            host.copy_(packed, non_blocking=True)
        packed.record_stream(stream)  # or the next step could be given its memory mid-copy
        copied = stream.record_event()

        def wait() -> list[np.ndarray]:
            copied.synchronize()
            # Out of pinned memory, which is scarce: rows are kept until their reader acknowledges them.
            pieces = zip(host.split(sizes), layouts, strict=True)
            return [as_array(piece.clone().view(dtype).view(shape)) for piece, (dtype, shape) in pieces]

        return wait
