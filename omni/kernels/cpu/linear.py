"""Weight products over weights packed once into panels."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.kernels.cpu.memory import Arena
from omni.kernels.cpu.simd import (
    LANES,
    LOG2_E,
    TILE_ROWS,
    Pointer,
    exp2,
    load,
    routine,
    splat,
    stack_floats,
    store_first,
)
from omni.kernels.cpu.team import Floats, address, claim_run, job_of, kernel
from omni.kernels.cpu.tile import MAX_STREAMS, STREAM_ROWS, tile_product

PANEL_WIDTH = 2 * LANES
_BLOCK_FLOATS = 1 << 16  # of input rows, to stay in the L2 cache while the panels pass over them
_MIN_BLOCK_ROWS = 8 * TILE_ROWS
STREAM_LEAD = 576  # floats that the prefetch has on their way, over all streams

_multiply_float32 = tile_product(PANEL_WIDTH)
_multiply_bfloat16 = tile_product(PANEL_WIDTH, item_bytes=2)
_stream_float32 = tile_product(PANEL_WIDTH, streaming=True)
_stream_bfloat16 = tile_product(PANEL_WIDTH, item_bytes=2, streaming=True)
_new_tile = stack_floats(TILE_ROWS * PANEL_WIDTH)


class Product(NamedTuple):
    rows: Floats
    out: Floats
    num_rows: int
    panels: Floats
    bias: Floats
    num_panels: int
    in_features: int
    out_features: int
    bfloat16: int
    gated: int


@routine
def _finish_tile(job: Product, tile: Pointer, stride: int, first_row: int, height: int, panel: int) -> None:
    column = panel * (LANES if job.gated else PANEL_WIDTH)
    room = job.out_features - column
    for row in range(height):
        first, second = load(tile + row * stride), load(tile + row * stride + LANES)
        out = job.out + (first_row + row) * job.out_features + column
        if job.gated:
            store_first(out, first * second / (splat(1.0) + exp2(first * splat(-LOG2_E))), room)
        else:
            store_first(out, first + load(job.bias + column), room)
            store_first(out + LANES, second + load(job.bias + column + LANES), room - LANES)


@routine
def multiply_panel(job: Product, first_row: int, num_rows: int, panel: int) -> None:
    depth = job.in_features
    stride = LANES if job.bfloat16 else PANEL_WIDTH
    weights = job.panels + panel * depth * stride
    tile = _new_tile()
    num_tiles = -(-num_rows // TILE_ROWS)
    # Each tile fetches a share of the next panel, so that memory works at an even pace behind the arithmetic.
    share = -(-stride * 4 // num_tiles)
    low_height, num_taller = divmod(num_rows, num_tiles)
    for index in range(num_tiles):
        height = low_height + (index < num_taller)
        rows = (job.rows + first_row * depth, depth)
        ahead = (weights + depth * stride + index * share * depth // 4, share)
        if job.bfloat16:
            _multiply_bfloat16(height, depth, rows, (weights, LANES), (tile, PANEL_WIDTH), False, ahead, 0)
        else:
            _multiply_float32(height, depth, rows, (weights, PANEL_WIDTH), (tile, PANEL_WIDTH), False, ahead, 0)
        _finish_tile(job, tile, PANEL_WIDTH, first_row, height, panel)
        first_row += height


@routine
def _stream_panels(job: Product, panel: int) -> None:
    """For so few rows that memory sets the pace."""
    streams = MAX_STREAMS // job.num_rows
    depth, width, apart = job.in_features, streams * PANEL_WIDTH, job.num_panels // streams
    stride = LANES if job.bfloat16 else PANEL_WIDTH
    weights = job.panels + panel * depth * stride
    tile = _new_tile()
    rows, ahead, gap = (job.rows, depth), (weights + STREAM_LEAD // streams, 4 * stride), apart * depth * stride
    if job.bfloat16:
        _stream_bfloat16(job.num_rows, depth, rows, (weights, LANES), (tile, width), False, ahead, gap)
    else:
        _stream_float32(job.num_rows, depth, rows, (weights, PANEL_WIDTH), (tile, width), False, ahead, gap)
    for stream in range(streams):
        _finish_tile(job, tile + stream * PANEL_WIDTH, width, 0, job.num_rows, panel + stream * apart)


@kernel(Product)
def multiply(team: Pointer) -> None:
    job = job_of(team)
    streaming = job.num_rows <= STREAM_ROWS
    num_blocks = -(-job.num_rows // max(_MIN_BLOCK_ROWS, _BLOCK_FLOATS // job.in_features))
    block_rows = -(-job.num_rows // (num_blocks * TILE_ROWS)) * TILE_ROWS
    num_items = -(-job.num_rows // block_rows) * job.num_panels
    if streaming:
        num_items //= MAX_STREAMS // job.num_rows
    while True:
        first, end = claim_run(team, num_items)
        if first >= end:
            return
        for item in range(first, end):
            if streaming:
                _stream_panels(job, item)
            else:
                block, panel = divmod(item, job.num_panels)
                first_row = block * block_rows
                multiply_panel(job, first_row, min(block_rows, job.num_rows - first_row), panel)


def split_panels(weight: Tensor, width: int) -> Tensor:
    """[out, in] to [panels, in, width], padded with zeros to a whole number of panels for each stream."""
    weight = weight.detach().cpu()
    if missing := -len(weight) % (MAX_STREAMS * width):
        weight = F.pad(weight, (0, 0, 0, missing))
    return weight.unflatten(0, (-1, width)).transpose(1, 2)


def _fits_bfloat16(weight: Tensor) -> bool:
    # In parts, so that the usual answer for a true float32 weight comes at once.
    return weight.dtype is torch.bfloat16 or all(torch.equal(part.bfloat16(), part) for part in weight.split(64))


class PackedLinear:
    """`rows @ weight.T + bias`, or with `up`, `silu(rows @ weight.T) * (rows @ up.T)`.

    A panel holds two vectors of outputs for each input: neighbouring outputs, or a gate and its `up`.
    """

    def __init__(self, arena: Arena, weight: Tensor, *, bias: Tensor | None = None, up: Tensor | None = None) -> None:
        self._out_features, self._in_features = weight.shape
        for name, tensor, shape in ("bias", bias, weight.shape[:1]), ("up", up, weight.shape):
            if tensor is not None and tensor.shape != shape:
                raise ValueError(f"{name} must have shape {list(shape)} to match its weight: got {list(tensor.shape)}")

        halves = (
            split_panels(weight, PANEL_WIDTH).chunk(2, -1)
            if up is None
            else (split_panels(weight, LANES), split_panels(up, LANES))
        )
        num_panels = len(halves[0])
        bfloat16 = all(map(_fits_bfloat16, halves))
        if bfloat16:
            self.panels = arena.empty((num_panels, self._in_features, LANES, 2), torch.bfloat16)
        else:
            self.panels = arena.empty((num_panels, self._in_features, 2, LANES), torch.float32)
        for target, half in zip(self.panels.unbind(3 if bfloat16 else 2), halves, strict=True):
            target.copy_(half)
        self._bias = torch.zeros(num_panels * PANEL_WIDTH, dtype=torch.float32, device="cpu")
        if bias is not None:
            self._bias[: len(bias)] = bias.detach()
        self._layout = (num_panels, self._in_features, self._out_features, bfloat16, up is not None)

    def __call__(self, rows: Tensor) -> Tensor:
        rows = rows.contiguous()
        num_rows = rows.shape[0]
        source = address("rows", rows, (num_rows, self._in_features))
        out = rows.new_empty(num_rows, self._out_features)
        if num_rows:
            multiply(self.job(source, out.data_ptr(), num_rows), num_rows * self._in_features * self._out_features)
        return out

    def job(self, rows: int, out: int, num_rows: int) -> tuple[int, ...]:
        """The fields of a `Product`, for rows and a result at these addresses."""
        return rows, out, num_rows, self.panels.data_ptr(), self._bias.data_ptr(), *self._layout
