"""Copies between the host and the device that never make the host wait, until it asks for the result."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from omni.transport.framing import DTYPES

Download = Callable[[], list[np.ndarray]]


class Transfers:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def upload(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values)
        # torch keeps a pinned block from reuse until the copy out of it is done.
        return tensor if self._copy_stream is None else tensor.pin_memory().to(self.device, non_blocking=True)

    def indices(self, values: Sequence[int]) -> Tensor:
        return self.upload(np.array(values, np.int64))

    def floats(self, values: Sequence[float]) -> Tensor:
        return self.upload(np.array(values, np.float32))

    def download(self, tensors: Sequence[Tensor]) -> Download:
        """Start one copy of all the tensors. The returned function waits for it, and gives them as arrays."""
        # Widest elements first, so that each array is aligned.
        order = sorted(range(len(tensors)), key=lambda index: -tensors[index].element_size())
        pieces = [tensors[index].reshape(-1).view(torch.uint8) for index in order]
        starts = dict(zip(order, np.cumsum([0, *map(len, pieces)]), strict=False))
        layout = [(starts[i], each.nbytes, _numpy_dtype(each), each.shape) for i, each in enumerate(tensors)]
        host, wait = self._to_host(torch.cat(pieces)) if pieces else (torch.empty(0), lambda: None)

        def arrays() -> list[np.ndarray]:
            wait()
            data = host.numpy()
            return [data[start : start + size].view(dtype).reshape(shape) for start, size, dtype, shape in layout]

        return arrays

    def _to_host(self, packed: Tensor) -> tuple[Tensor, Callable[[], None]]:
        if self._copy_stream is None:
            return packed, lambda: None
        host = torch.empty(packed.shape, dtype=packed.dtype, pin_memory=True)
        self._copy_stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._copy_stream):
            host.copy_(packed, non_blocking=True)
        packed.record_stream(self._copy_stream)  # or the next step could be given its memory mid-copy
        return host, self._copy_stream.record_event().synchronize


def _numpy_dtype(tensor: Tensor) -> np.dtype:
    return DTYPES[str(tensor.dtype).removeprefix("torch.")]
