"""The RMS norm, fused with the residual addition before it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni.kernels.cpu.simd import LANES, Pointer, first_lane, is_given, lane_sum, load, routine, splat
from omni.kernels.cpu.team import Floats, address, claim_runs, job_of, kernel


class _Norm(NamedTuple):
    residual: Floats
    update: Floats
    weight: Floats
    out: Floats
    num_rows: int
    width: int
    eps: float


@routine
def rms_norm(row: Pointer, weight: Pointer, out: Pointer, width: int, eps: float) -> None:
    whole = width - width % LANES
    squares = splat(0.0)
    for index in range(0, whole, LANES):
        squares = squares + load(row + index) * load(row + index)
    total = first_lane(lane_sum(squares))
    for index in range(whole, width):
        total += row[index] * row[index]
    scale = np.float32(1 / np.sqrt(total / width + eps))
    for index in range(width):
        out[index] = row[index] * scale * weight[index]


@kernel(_Norm)
def add_and_normalize(team: Pointer) -> None:
    job = job_of(team)
    for first, end in claim_runs(team, job.num_rows):
        for offset in range(first * job.width, end * job.width, job.width):
            row, update = job.residual + offset, job.update + offset
            if is_given(job.update):
                for index in range(job.width):
                    row[index] += update[index]
            rms_norm(row, job.weight, job.out + offset, job.width, job.eps)


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    num_rows, width = shape = residual.shape
    out = torch.empty_like(residual)
    job = _Norm(
        address("residual", residual, shape),
        address("update", update, shape),
        address("the norm's weight", weight, (width,)),
        out.data_ptr(),
        num_rows,
        width,
        eps,
    )
    add_and_normalize(job, work=2 * num_rows * width)
    return out
