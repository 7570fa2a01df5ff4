"""What an adapter adds to its own rows. Its matrices are too narrow for panels, and are multiplied as they lie."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.kernels.cpu.simd import LANES, TILE_ROWS, Pointer, load, stack_floats, store_first
from omni.kernels.cpu.team import Floats, Longs, address, claim_each, job_of, kernel, refuse
from omni.kernels.cpu.tile import TILE_WIDTH, column_sides, multiply_tile, tile_of
from omni.kernels.interface import BLOCK_SIZE, MAX_RANK, Addend, DenseLowRank

_DEPTH = 256  # inputs that are gathered at once
_MAX_RANKS = 3 * MAX_RANK + TILE_WIDTH  # of the modules that share a product

_new_inputs, _new_tile = stack_floats(TILE_ROWS * _DEPTH), stack_floats(TILE_ROWS * TILE_WIDTH)
_new_reduced = stack_floats(TILE_ROWS * _MAX_RANKS)


class _Job(NamedTuple):
    rows: Floats
    num_rows: int
    own: Longs
    num_own: int
    out: Floats
    down: Floats  # [inputs, ranks]
    up: Floats  # for each tile of each module's outputs, [rank, TILE_WIDTH]
    modules: Longs  # each one's rank, and its number of outputs
    num_modules: int
    in_features: int
    ranks: int
    out_features: int
    tile: int


@kernel(_Job, refusal="an adapter's rows lie outside the batch")
def multiply_low_rank(team: Pointer) -> None:
    job, inputs, reduced, tile = job_of(team), _new_inputs(), _new_reduced(), _new_tile()
    for item in claim_each(team, -(-job.num_own // TILE_ROWS)):
        first = item * TILE_ROWS
        height = min(TILE_ROWS, job.num_own - first)
        for start in range(0, job.in_features, _DEPTH):
            depth, down = min(_DEPTH, job.in_features - start), job.down + start * job.ranks
            for row in range(height):
                if not 0 <= job.own[first + row] < job.num_rows:
                    refuse(team)
                    return
                source = job.rows + job.own[first + row] * job.in_features + start
                for index in range(depth):
                    inputs[row * _DEPTH + index] = source[index]
            for rank in range(0, job.ranks, TILE_WIDTH):
                rights = column_sides(down, rank, job.ranks)
                aheads = column_sides(down + 32 * job.ranks, rank, job.ranks)
                target = reduced + rank, _MAX_RANKS
                multiply_tile(job.tile, height, depth, (inputs, _DEPTH), rights, job.ranks, target, start > 0, aheads)
        left, up, out = reduced, job.up, job.out + first * job.out_features
        for module in range(job.num_modules):
            rank, width = job.modules[2 * module], job.modules[2 * module + 1]
            for column in range(0, width, TILE_WIDTH):
                rights, aheads = column_sides(up, 0, TILE_WIDTH), column_sides(up + 32 * TILE_WIDTH, 0, TILE_WIDTH)
                target = tile, TILE_WIDTH
                multiply_tile(job.tile, height, rank, (left, _MAX_RANKS), rights, TILE_WIDTH, target, False, aheads)
                for row in range(height):
                    for lane in range(0, min(TILE_WIDTH, width - column), LANES):
                        values = load(tile + row * TILE_WIDTH + lane)
                        store_first(out + row * job.out_features + column + lane, values, width - column - lane)
                up = up + rank * TILE_WIDTH
            left, out = left + rank, out + width


class PackedLowRank:
    def __init__(self, downs: Sequence[Tensor], ups: Sequence[Tensor]) -> None:
        down = torch.cat(list(downs)).float().T
        self._down = F.pad(down, (0, -down.shape[1] % BLOCK_SIZE)).contiguous()
        padded = (F.pad(up.float(), (0, 0, 0, -len(up) % TILE_WIDTH)) for up in ups)
        self._up = torch.cat([up.unflatten(0, (-1, TILE_WIDTH)).mT.flatten() for up in padded])
        self._modules = torch.tensor([(up.shape[1], len(up)) for up in ups])
        self._in_features, self._out_features = len(down), sum(map(len, ups))
        tables = (each.data_ptr() for each in (self._down, self._up, self._modules))
        self._fields = *tables, len(ups), *self._down.shape, self._out_features, tile_of(torch.float32)
        self._work = self._down.numel() + self._up.numel()
        multiply_low_rank.compile()  # now, so that no step has to

    def __call__(self, rows: Tensor, own: Tensor) -> Addend:
        num_rows, num_own = rows.shape[0], own.shape[0]
        out = rows.new_empty(num_own, self._out_features)
        source = address("rows", rows, (num_rows, self._in_features))
        indices = address("own", own, (num_own,), torch.int64)
        work = self._work if num_own > TILE_ROWS else 0  # one tile can't be shared among threads
        multiply_low_rank((source, num_rows, indices, num_own, out.data_ptr(), *self._fields), work)
        return Addend(own, out)

    def dense(self) -> DenseLowRank:
        shapes = [(-(-width // TILE_WIDTH), rank, width) for rank, width in self._modules.tolist()]
        packed = self._up.split([tiles * rank * TILE_WIDTH for tiles, rank, _ in shapes])
        pairs = zip(packed, shapes, strict=True)
        up = torch.block_diag(
            *(each.view(*shape[:2], TILE_WIDTH).mT.flatten(0, 1)[: shape[2]] for each, shape in pairs)
        )
        return DenseLowRank(self._down.T[: up.shape[1]], up)
