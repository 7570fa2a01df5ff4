"""A GGUF file's tensors. Each of llama.cpp's types of block is one of our schemes."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni.kernels.quantized import from_codes
from omni.kernels.schemes import FP4_LEVELS, Scheme

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_SUPER = 256  # the weights of a K-quant's block
_UNPACKED_AT_ONCE = 1 << 24  # weights

# From a block's fields: its codes, its groups' factors, and for a K-quant their own factors.
Unpack = Callable[..., tuple[Tensor, list[Tensor], list[Tensor]]]


class BlockType(NamedTuple):
    scheme: Scheme
    sizes: tuple[int, ...]  # of its fields, in bytes
    unpack: Unpack


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each run of bytes holds a run of fields in its lowest bits, the next run in the bits above, and so on."""
    runs = data.unflatten(1, (-1, run))
    return (torch.stack([runs >> shift for shift in range(0, 8, bits)], dim=2) & ((1 << bits) - 1)).flatten(1)


def _half(data: Tensor) -> Tensor:
    return data.contiguous().view(torch.float16)


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _fields(low, 4, 16) | _fields(high, 1, 1) << 4


def _with_minimums(scale: Tensor, minimum: Tensor, packed: Tensor, codes: Tensor) -> tuple[Tensor, list, list]:
    """Eight scales and eight minimums of six bits. The last four of each keep their top bits in the first four."""
    first, shared = packed[:, :8].unflatten(1, (2, 4)), _fields(packed[:, 8:], 4, 4).unflatten(1, (2, 4))
    factors = torch.cat([first & 63, shared | first >> 6 << 4], dim=2)
    return codes, list(factors.unbind(1)), [_half(scale), -_half(minimum)]


def _signed(low: Tensor, high: Tensor) -> Tensor:
    return (low | high << 4).to(torch.int8) - 32


_F16, _I8 = torch.float16, torch.int8

BLOCK_TYPES = {
    "Q4_0": BlockType(Scheme(4, 32, _F16), (2, 16), lambda d, q: (_fields(q, 4, 16), [_half(d)], [])),
    "Q4_1": BlockType(
        Scheme(4, 32, _F16, "offsets"), (2, 2, 16), lambda d, m, q: (_fields(q, 4, 16), [_half(d), _half(m)], [])
    ),
    "Q5_0": BlockType(Scheme(5, 32, _F16), (2, 4, 16), lambda d, h, q: (_five_bits(h, q), [_half(d)], [])),
    "Q5_1": BlockType(
        Scheme(5, 32, _F16, "offsets"), (2, 2, 4, 16), lambda d, m, h, q: (_five_bits(h, q), [_half(d), _half(m)], [])
    ),
    "Q8_0": BlockType(Scheme(8, 32, _F16), (2, 32), lambda d, q: (q ^ 128, [_half(d)], [])),
    "Q2_K": BlockType(
        Scheme(2, 16, _I8, "offsets", outer_size=_SUPER),
        (16, 64, 2, 2),
        lambda s, q, d, m: (_fields(q, 2, 32), [s & 15, s >> 4], [_half(d), -_half(m)]),
    ),
    "Q3_K": BlockType(
        Scheme(3, 16, _I8, outer_size=_SUPER),
        (32, 64, 8, 4, 2),
        lambda h, q, s, sh, d: (
            _fields(q, 2, 32) | _fields(h, 1, 32) << 2,
            [_signed(_fields(s, 4, 8), _fields(sh, 2, 4))],
            [_half(d)],
        ),
    ),
    "Q4_K": BlockType(
        Scheme(4, 32, _I8, "offsets", outer_size=_SUPER),
        (2, 2, 12, 128),
        lambda d, m, s, q: _with_minimums(d, m, s, _fields(q, 4, 32)),
    ),
    "Q5_K": BlockType(
        Scheme(5, 32, _I8, "offsets", outer_size=_SUPER),
        (2, 2, 12, 32, 128),
        lambda d, m, s, h, q: _with_minimums(d, m, s, _fields(q, 4, 32) | _fields(h, 1, 32) << 4),
    ),
    "Q6_K": BlockType(
        Scheme(6, 16, _I8, outer_size=_SUPER),
        (128, 64, 16, 2),
        lambda q, h, s, d: (_fields(q, 4, 64) | _fields(h, 2, 32) << 4, [s.view(_I8)], [_half(d)]),
    ),
    "IQ4_NL": BlockType(
        Scheme(4, 32, _F16, levels=_IQ4_LEVELS), (2, 16), lambda d, q: (_fields(q, 4, 16), [_half(d)], [])
    ),
    "IQ4_XS": BlockType(
        Scheme(4, 32, _I8, levels=_IQ4_LEVELS, outer_size=_SUPER),
        (2, 2, 4, 128),
        lambda d, sh, s, q: (_fields(q, 4, 16), [_signed(_fields(s, 4, 1), _fields(sh, 2, 1))], [_half(d)]),
    ),
    "MXFP4": BlockType(
        Scheme(4, 32, torch.bfloat16, levels=FP4_LEVELS),
        (1, 16),
        lambda e, q: (_fields(q, 4, 16), [torch.exp2(e.float() - 128)], []),
    ),
}


def decode(kind: str, data: Tensor, shape: list[int]) -> Tensor:
    if kind in FLOAT_TYPES:
        return data.view(FLOAT_TYPES[kind]).view(shape)
    scheme, sizes, unpack = BLOCK_TYPES[kind]
    codes, *both = unpack(*data.view(-1, sum(sizes)).split(sizes, dim=1))
    factors, outer = (torch.stack(each, dim=-1).view(*shape[:-1], -1, len(each)) if each else None for each in both)
    assert factors is not None
    return from_codes(scheme, codes.view(shape), factors, outer)


class Location(NamedTuple):
    part: int  # which of the model's files
    offset: int
    size: int  # in bytes
    kind: str
    shape: list[int]

    def rows(self, start: int, stop: int) -> "Location":
        """Along the first axis."""
        stride, count = self.size // self.shape[0], min(stop, self.shape[0]) - start
        return self._replace(offset=self.offset + start * stride, size=count * stride, shape=[count, *self.shape[1:]])


def read_tensor(parts: Sequence[Path], location: Location) -> Tensor:
    """Codes take several times their stored size while they are unpacked, so a large tensor goes in pieces."""
    height, *others = location.shape
    step = max(1, _UNPACKED_AT_ONCE // math.prod(others)) if others and location.kind in BLOCK_TYPES else height
    pieces = []
    for start in range(0, height, step):
        part, offset, size, kind, shape = location.rows(start, start + step)
        pieces.append(decode(kind, torch.from_numpy(np.fromfile(parts[part], np.uint8, size, offset=offset)), shape))
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]
