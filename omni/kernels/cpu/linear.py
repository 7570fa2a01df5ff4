"""Weight products over weights packed once into panels."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omni.kernels.cpu import amx, narrow
from omni.kernels.cpu.elementwise import MULTIPLY, SILU, map_into
from omni.kernels.cpu.memory import Arena
from omni.kernels.cpu.multiply import Weight, look_up, multiply, multiply_groups
from omni.kernels.cpu.panel_tiles import FLOAT32, rows_per_tile, tile_for, widen_for
from omni.kernels.cpu.panels import PANEL_WIDTH, Layout, Panels, padded
from omni.kernels.cpu.team import address
from omni.kernels.cpu.transposed import Transposed, multiply_transposed
from omni.kernels.interface import Addend
from omni.kernels.quantized import are_alike, from_codes, joined_where_alike, split_as
from omni.kernels.schemes import STRIP, Scheme

_ROWS_AT_ONCE = 1024  # to quantize, so that they stay in the cache
_ROUNDING = 2.0**-22  # for each term, twice over: both products round as they sum
_BFLOAT16_ROUNDING = 2.0**-8


@dataclass
class Arithmetic:
    """Which products round their rows. All the products of a model share one."""

    bfloat16: bool = False
    int8: bool = False
    amx: bool = False  # for bfloat16
    is_suspended: bool = False

    def is_narrow(self, layout: Layout) -> bool:
        if layout.scheme is None:
            return self.bfloat16 and layout.storage is torch.bfloat16
        return self.int8 and not layout.scheme.is_fp8


class Part:
    """Outputs that share a layout."""

    def __init__(self, panels: Panels, bias: Tensor | None, arithmetic: Arithmetic) -> None:
        self.panels = panels
        self._arithmetic = arithmetic
        self._bias = torch.zeros(panels.num_panels * PANEL_WIDTH, dtype=torch.float32, device="cpu")
        if bias is not None:
            self._bias[: len(bias)] = bias.detach()
        self._fields: dict[bool, Weight] = {}
        self._rounding = narrow.rounding_for(panels.layout) if arithmetic.is_narrow(panels.layout) else None
        self.fields(self._rounding is not None)  # compiles now, so that no step has to
        self._float_tile = tile_for(FLOAT32, False)

    def fields(self, is_narrow: bool) -> Weight:
        if is_narrow not in self._fields:
            panels, layout = self.panels, self.panels.layout
            is_amx = is_narrow and self._arithmetic.amx and layout.scheme is None
            self._fields[is_narrow] = Weight(
                panels.data.data_ptr(),
                panels.num_panels,
                panels.depth // STRIP,
                layout.strip_bytes // 4,
                panels.out_features,
                widen_for(layout),
                self._bias.data_ptr(),
                panels.num_weights == 2,
                False,
                amx.tile() if is_amx else tile_for(layout, is_narrow),
                amx.TILE_ROWS if is_amx else rows_per_tile(layout, is_narrow),
                0 if is_narrow or layout == FLOAT32 else tile_for(FLOAT32, False),
            )
        return self._fields[is_narrow]

    def multiply(
        self,
        rows: Tensor,
        out: Tensor,
        addends: int = 0,
        column: int = 0,
        least: float = -math.inf,
        starts: int = 0,
        *,
        keeps_halves: bool = False,
    ) -> None:
        panels, (num_rows, stride) = self.panels, rows.shape
        if panels.order is not None:
            rows = rows.index_select(1, panels.order)
        if stride != panels.depth:
            rows = F.pad(rows, (0, panels.depth - stride))
        source, stride = rows.data_ptr(), panels.depth
        if is_narrow := self._rounding is not None and not self._arithmetic.is_suspended:
            strip_words, num_strips = self._rounding[0], panels.depth // STRIP
            stride = num_strips * strip_words
            rounded = rows.new_empty(num_rows, stride)
            narrow.round_rows((source, rounded.data_ptr(), num_rows * num_strips, *self._rounding), 2 * rows.numel())
            source = rounded.data_ptr()
        head = source, stride, num_rows, out.data_ptr(), out.shape[1], starts, panels.num_groups, addends, column, least
        run = multiply_groups if starts else multiply
        weight = self.fields(is_narrow)
        weight = weight._replace(keeps_halves=True) if keeps_halves else weight
        run((*head, *weight), num_rows * panels.depth * panels.out_features)

    def unactivated(self, rows: Tensor) -> Tensor:
        out = rows.new_empty(len(rows), self.panels.num_weights * self.panels.out_features)
        self.multiply(rows, out, keeps_halves=self.panels.num_weights == 2)
        return out

    def transposed(self, gradients: Tensor, starts: int) -> Tensor:
        panels, num_rows = self.panels, len(gradients)
        shape = num_rows, panels.num_weights, panels.num_panels, PANEL_WIDTH // panels.num_weights
        by_weight = padded(gradients.unflatten(1, (panels.num_weights, -1)), -1, shape[3]).reshape(shape)
        laid_out = padded(by_weight.transpose(1, 2).flatten(1), -1, STRIP).contiguous()
        out, weight = gradients.new_empty(num_rows, panels.depth), next(iter(self._fields.values()))
        head = address("gradients", laid_out, laid_out.shape), laid_out.shape[1], num_rows, out.data_ptr()
        job = Transposed(*head, starts, panels.num_groups, *weight[:4], weight.widen, self._float_tile)
        multiply_transposed(job, laid_out.numel() * panels.depth)
        return self._as_inputs(out)

    def weight_rows(self, ids: Tensor) -> Tensor:
        panels, ids, count = self.panels, ids.int().contiguous(), ids.shape[0]
        out = self._bias.new_empty(count, panels.depth)
        job = address("ids", ids, (count,), torch.int32), count, out.data_ptr()
        look_up((*job, *next(iter(self._fields.values()))), out.numel() * 16)
        return self._as_inputs(out)

    def _as_inputs(self, out: Tensor) -> Tensor:
        """From a column for each input of the panels, to one for each of the weight's."""
        panels = self.panels
        if panels.order is not None:
            return out[:, panels.order.argsort()]
        return out if panels.depth == panels.in_features else out[:, : panels.in_features].contiguous()


class PackedLinear:
    """A `Product`. With `is_gated`, it has two weights, and gives `silu(rows @ gate.T) * (rows @ up.T)`."""

    def __init__(
        self,
        arena: Arena,
        arithmetic: Arithmetic,
        weights: Sequence[Tensor],
        bias: Tensor | None = None,
        *,
        is_gated: bool = False,
    ) -> None:
        self._widths, self._in_features = [each.shape[-2] for each in weights], weights[0].shape[-1]
        if bias is not None and bias.shape != (sum(self._widths),):
            raise ValueError(f"bias must have shape {[sum(self._widths)]} to match its weight: got {list(bias.shape)}")
        if any(
            each.shape[-1] != self._in_features or (is_gated and each.shape != weights[0].shape) for each in weights
        ):
            raise ValueError(f"weights of the shapes {[list(each.shape) for each in weights]} can't share a product")
        is_fused = is_gated and are_alike(*weights)
        groups = [weights] if is_fused else [[each] for each in joined_where_alike(weights)]
        sizes = [group[0].shape[-2] for group in groups]
        biases = [None] * len(groups) if bias is None else bias.split(sizes)
        self.parts = [Part(Panels(arena, *group), own, arithmetic) for group, own in zip(groups, biases, strict=True)]
        self._out_features, self._gates_after = sum(sizes), is_gated and not is_fused

    @property
    def nbytes(self) -> int:
        return sum(part.panels.data.nbytes for part in self.parts)

    def __call__(self, rows: Tensor, addends: Sequence[Addend] = ()) -> Tensor:
        rows = rows.contiguous()
        num_rows, column = rows.shape[0], 0
        address("rows", rows, (num_rows, self._in_features))
        out = rows.new_empty(num_rows, self._out_features)
        pointers = self._pointers(num_rows, addends) if addends else None
        for part in self.parts if num_rows else ():
            part.multiply(rows, out, 0 if pointers is None else pointers.buffer_info()[0], column)
            column += part.panels.out_features
        if self._gates_after:
            gate, up = out.split(self._widths, dim=1)
            activated = map_into(out.new_empty(gate.shape), SILU, gate)
            return map_into(activated, MULTIPLY, activated, up)
        return out

    def grouped(self, rows: Tensor, starts: Tensor) -> Tensor:
        rows, (part,) = rows.contiguous(), self.parts
        address("rows", rows, (len(rows), self._in_features))
        out = rows.new_empty(len(rows), self._out_features)
        part.multiply(rows, out, starts=address("starts", starts, (part.panels.num_groups + 1,), torch.int32))
        return out

    def unactivated(self, rows: Tensor) -> Tensor:
        rows = rows.contiguous()
        address("rows", rows, (len(rows), self._in_features))
        outputs = [part.unactivated(rows) for part in self.parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def transposed(self, gradients: Tensor, starts: Tensor | None = None) -> Tensor:
        groups = address("starts", starts, (self.parts[0].panels.num_groups + 1,), torch.int32)
        pieces = gradients.split([part.panels.out_features * part.panels.num_weights for part in self.parts], dim=1)
        return reduce(torch.add, (part.transposed(own, groups) for part, own in zip(self.parts, pieces, strict=True)))

    def greedy(self, rows: Tensor) -> Tensor:
        return self(rows)

    def weight_rows(self, ids: Tensor) -> Tensor:
        (part,) = self.parts
        return part.weight_rows(ids)

    def weights(self) -> list[Tensor]:
        return split_as([weight for part in self.parts for weight in part.panels.weights()], self._widths)

    def exchange(self, other: Any) -> bool:
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__
        return True

    def _pointers(self, num_rows: int, addends: Sequence[Addend]) -> "array[int]":
        pointers, width = array("q", bytes(8 * num_rows)), sum(self._widths)
        for rows, values in addends:
            start = address("an addend", values, (rows.shape[0], width))
            for index, row in enumerate(rows.tolist()):  # for a step's few rows, quicker than numpy
                pointers[row] = start + 4 * width * index
        return pointers


class ScreenedHead(PackedLinear):
    """An LM head that finds a lone row's largest logit, exactly, from a fraction of the weight's bytes.

    An int8 copy of the weight gives an upper bound for every output. Only the panels whose bounds reach the best exact
    value are then multiplied in full.
    """

    def __init__(self, arena: Arena, arithmetic: Arithmetic, weight: Tensor) -> None:
        super().__init__(arena, arithmetic, [weight])
        rounding = (self._in_features + 4) * _ROUNDING + arithmetic.bfloat16 * _BFLOAT16_ROUNDING
        parts = (_rounded(part.float(), rounding) for part in weight.detach().split(_ROWS_AT_ONCE))
        codes, scales, errors = map(torch.cat, zip(*parts, strict=True))
        copy = from_codes(Scheme(8, self._in_features, torch.bfloat16), codes, scales[..., None])
        self._copy = Part(Panels(arena, copy), None, Arithmetic())
        self._errors = errors.flatten().numpy()

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._copy.panels.data.nbytes

    def greedy(self, rows: Tensor) -> Tensor:
        """The other outputs may be too high, but are below the largest."""
        if rows.shape[0] != 1:  # more rows wait less for memory, and need more panels
            return self(rows)
        rows, (exact,) = rows.contiguous(), self.parts
        address("rows", rows, (1, self._in_features))
        bounds, row = rows.new_zeros(1, exact.panels.num_panels * PANEL_WIDTH), rows.numpy()[0].astype(float)
        self._copy.multiply(rows, bounds)
        values = bounds.numpy()[0, : self._out_features]
        values += self._errors * np.float32(math.sqrt(row @ row))  # by Cauchy and Schwarz
        likeliest = values.argmax()
        for _ in range(2):  # the first makes `likeliest` exact, and the second whatever may still reach it
            exact.multiply(rows, bounds, least=float(values[likeliest]))
        return bounds[:, : self._out_features]


def _rounded(values: Tensor, rounding: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each output's codes and scale, and the norm of what rounding may take from its weights."""
    scales = (values.abs().amax(dim=1, keepdim=True).clamp_(min=1e-30) / 126).bfloat16()
    scaled = values / scales  # norms are taken at this scale, where no square underflows
    levels = scaled.round()
    lost = (levels - scaled).norm(dim=1, keepdim=True)
    errors = (lost + (lost + scaled.norm(dim=1, keepdim=True)) * rounding) * scales
    return levels.add_(128).to(torch.uint8), scales, errors
