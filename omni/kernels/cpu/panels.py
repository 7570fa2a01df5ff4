"""How a weight lies in memory for the CPU's products.

A panel holds a few vectors of outputs, for every input. It is a run of records, so that a product reads it straight
through. A record has some inputs' factors, and then their words.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.kernels.cpu.memory import Arena
from omni.kernels.cpu.simd import LANES
from omni.kernels.quantized import QuantizedWeight, coded_of, widened
from omni.kernels.schemes import STRIP, Scheme

# With fewer, AVX-512 would wait for its loads. With more, AVX2 would run out of registers.
PANEL_VECTORS = 4 if LANES == 16 else 2
PANEL_WIDTH = PANEL_VECTORS * LANES


@dataclass(frozen=True)
class Layout:
    storage: torch.dtype | Scheme

    @property
    def scheme(self) -> Scheme | None:
        return self.storage if isinstance(self.storage, Scheme) else None

    @property
    def record_inputs(self) -> int:
        return max(STRIP, self.scheme.outer_size or self.scheme.group_size) if self.scheme else STRIP

    @cached_property
    def fields(self) -> list[tuple[torch.dtype, int]]:
        """What a record has for each output: words, and for a scheme its factors and any outer factors."""
        if (scheme := self.scheme) is None:
            # Two bfloat16 inputs share a word, which is how the dot product instruction takes them.
            return [(torch.int32, STRIP // 2) if self.storage is torch.bfloat16 else (self.storage, STRIP)]  # type: ignore[list-item]
        inputs, count = self.record_inputs, 2 if scheme.shift else 1
        fields = [(torch.int32, inputs * scheme.bits // 32), (scheme.factor_dtype, inputs // scheme.group_size * count)]
        return fields + [(torch.float32, count)] * bool(scheme.outer_size)

    def start_of(self, field: int) -> int:
        """In bytes. The fields lie in reverse, so the start of field -1 is the record's size."""
        return sum(dtype.itemsize * count * PANEL_WIDTH for dtype, count in self.fields[field + 1 :])

    @property
    def strip_bytes(self) -> int:
        return self.start_of(-1) * STRIP // self.record_inputs


class Panels:
    """One weight, or a gate and its `up`: then each has half of every panel. A weight may be a stack of matrices."""

    def __init__(self, arena: Arena, *weights: Tensor) -> None:
        *self.stack_shape, self.out_features, self.in_features = weights[0].shape
        self.num_groups = math.prod(self.stack_shape)
        self.depth = self.in_features + -self.in_features % STRIP
        self.num_weights = len(weights)
        if coded := coded_of(weights[0]):
            self.layout, self.order = Layout(coded.scheme), coded.order
            self._empty = coded.map(lambda each: each.new_empty(0, *each.shape[weights[0].ndim - 1 :]))
            columns = [each.coded.tensors for each in weights]  # type: ignore[attr-defined]
        else:
            floats = [widened(each).detach() for each in weights]
            dtype = next((each for each in (torch.bfloat16, torch.float16) if _all_fit(floats, each)), torch.float32)
            self.layout, self.order = Layout(dtype), None
            columns = [[padded(each.to(dtype), -1, STRIP).contiguous()] for each in floats]
        self.num_panels = -(-self.out_features * len(weights) // PANEL_WIDTH)  # of each matrix
        shape = self.num_groups * self.num_panels, self.depth // self.layout.record_inputs, self.layout.start_of(-1)
        self.data = arena.empty(shape, torch.uint8)
        for targets, tensors in zip(self._views(), columns, strict=True):
            for target, tensor in zip(targets, tensors, strict=True):
                by_group = padded(tensor.reshape(self.num_groups, self.out_features, -1), -2, target.shape[1])
                target.copy_(by_group.view(target.dtype).reshape(target.shape))

    def weights(self) -> list[Tensor]:
        """Copies of what it was given."""
        weights = []
        for views in self._views():
            joined = [view.reshape(*self.stack_shape, self.num_panels * view.shape[1], -1) for view in views]
            tensors = [each[..., : self.out_features, :].contiguous() for each in joined]
            if isinstance(dtype := self.layout.storage, torch.dtype):
                weights.append(tensors[0].view(dtype)[..., : self.in_features])
            else:
                shaped = [
                    each.unflatten(-1, like.shape[1:]) for each, like in zip(tensors, self._empty.tensors, strict=True)
                ]
                weights.append(QuantizedWeight(self._empty.with_tensors(shaped)))
        return weights

    def _views(self) -> list[tuple[Tensor, ...]]:
        """For each weight and field: `[panels, outputs, records, values]`."""
        layout, by_field = self.layout, []
        for index, (dtype, count) in enumerate(layout.fields):
            field = self.data[..., layout.start_of(index) : layout.start_of(index - 1)].view(dtype)
            by_field.append(field.unflatten(2, (count, PANEL_WIDTH)).permute(0, 3, 1, 2).chunk(self.num_weights, 1))
        return list(zip(*by_field, strict=True))


def padded(tensor: Tensor, axis: int, multiple: int) -> Tensor:
    missing = -tensor.shape[axis] % multiple
    return F.pad(tensor, (0, missing) if axis == -1 else (0, 0, 0, missing)) if missing else tensor


def _all_fit(weights: list[Tensor], dtype: torch.dtype) -> bool:
    # In parts, so that the usual answer for a true float32 weight comes at once.
    parts = (part for each in weights if each.dtype is not dtype for part in each.flatten(0, -2).split(64))
    return all(torch.equal(part.to(dtype).to(part.dtype), part) for part in parts)
