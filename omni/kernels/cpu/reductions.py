"""What a row comes to as a whole: its sum, its largest values, or its products with a small matrix as that lies."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni.kernels.cpu.elementwise import read_lanes
from omni.kernels.cpu.simd import LANES, Pointer, first_lane, is_given, lane_sum, multiply_add, routine, splat
from omni.kernels.cpu.team import Floats, Longs, address, claim_runs, job_of, kernel


class _Reduction(NamedTuple):
    rows: Floats
    matrix: Floats  # for products
    places: Longs  # for the largest values
    out: Floats
    num_rows: int
    width: int
    num_results: int  # of a row


@routine
def _sum(row: Pointer, factors: Pointer, width: int) -> float:
    totals = splat(0.0)
    for index in range(0, width, LANES):
        own = read_lanes(factors + index, 1, width - index) if is_given(factors) else splat(1.0)
        totals = multiply_add(read_lanes(row + index, 1, width - index), own, totals)
    return first_lane(lane_sum(totals))


@routine
def _find_largest(row: Pointer, width: int, count: int, out: Pointer, places: Pointer) -> None:
    """As in torch, NaN is the largest of all. Of equal values, the first comes first."""
    for index in range(width):
        value, rank = row[index], min(index, count)
        while rank and (value > out[rank - 1] or (np.isnan(value) and not np.isnan(out[rank - 1]))):
            if rank < count:
                out[rank], places[rank] = out[rank - 1], places[rank - 1]
            rank -= 1
        if rank < count:
            out[rank], places[rank] = value, index


@kernel(_Reduction)
def reduce_rows(team: Pointer) -> None:
    job = job_of(team)
    for first, end in claim_runs(team, job.num_rows):
        for index in range(first, end):
            row, out = job.rows + index * job.width, job.out + index * job.num_results
            if is_given(job.places):
                _find_largest(row, job.width, job.num_results, out, job.places + index * job.num_results)
            else:
                for result in range(job.num_results):
                    out[result] = _sum(row, job.matrix + result * job.width, job.width)


def sums(rows: Tensor) -> Tensor:
    """Along the last axis, which stays."""
    return _reduce(rows, 1)


def products(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix.T`."""
    return _reduce(rows, len(matrix), matrix=address("matrix", matrix, (len(matrix), rows.shape[-1])))


def largest(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The values, from the largest down, and their places."""
    if not 0 < count <= rows.shape[-1]:
        raise ValueError(f"rows of {rows.shape[-1]} values have no {count} largest")
    places = rows.new_empty(*rows.shape[:-1], count, dtype=torch.int64)
    return _reduce(rows, count, places=places.data_ptr()), places


def _reduce(rows: Tensor, count: int, matrix: int = 0, places: int = 0) -> Tensor:
    out = rows.new_empty(*rows.shape[:-1], count)
    job = _Reduction(
        address("rows", rows, rows.shape), matrix, places, out.data_ptr(), out.numel() // count, rows.shape[-1], count
    )
    reduce_rows(job, work=rows.numel() * count)
    return out
