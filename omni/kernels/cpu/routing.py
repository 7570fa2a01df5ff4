"""Takes rows to their experts, and brings the experts' outputs back."""

from typing import NamedTuple

import torch
from torch import Tensor

from omni.kernels.cpu.simd import Pointer
from omni.kernels.cpu.team import Floats, Ints, Longs, address, claim_one, claim_runs, job_of, kernel, refuse
from omni.kernels.interface import Routing


class _Routes(NamedTuple):
    chosen: Longs
    starts: Ints
    places: Longs
    rows: Floats
    grouped: Floats
    shares: Floats
    num_rows: int
    num_chosen: int
    num_experts: int
    width: int


@kernel(_Routes, refusal="a row was routed to an expert that doesn't exist")
def sort_choices(team: Pointer) -> None:
    job = job_of(team)
    if claim_one(team):
        return
    for expert in range(job.num_experts + 1):
        job.starts[expert] = 0
    for choice in range(job.num_rows * job.num_chosen):
        if not 0 <= job.chosen[choice] < job.num_experts:
            refuse(team)
            return
        job.places[choice] = job.starts[job.chosen[choice] + 1]
        job.starts[job.chosen[choice] + 1] += 1
    for expert in range(job.num_experts):
        job.starts[expert + 1] += job.starts[expert]
    for choice in range(job.num_rows * job.num_chosen):
        job.places[choice] += job.starts[job.chosen[choice]]


@kernel(_Routes)
def spread_rows(team: Pointer) -> None:
    job = job_of(team)
    for first, end in claim_runs(team, job.num_rows * job.num_chosen):
        for choice in range(first, end):
            row, target = job.rows + choice // job.num_chosen * job.width, job.grouped + job.places[choice] * job.width
            for index in range(job.width):
                target[index] = row[index]


@kernel(_Routes)
def mix_outputs(team: Pointer) -> None:
    job = job_of(team)
    for first, end in claim_runs(team, job.num_rows):
        for row in range(first, end):
            out = job.rows + row * job.width
            for index in range(job.width):
                out[index] = 0
            for choice in range(row * job.num_chosen, (row + 1) * job.num_chosen):
                output, share = job.grouped + job.places[choice] * job.width, job.shares[choice]
                for index in range(job.width):
                    out[index] += share * output[index]


def route(rows: Tensor, chosen: Tensor, num_experts: int) -> Routing:
    rows, chosen, (num_rows, num_chosen) = rows.contiguous(), chosen.long().contiguous(), chosen.shape
    grouped, places = rows.new_empty(chosen.numel(), rows.shape[1]), torch.empty_like(chosen)
    starts = chosen.new_empty(num_experts + 1, dtype=torch.int32)
    tensors = chosen.data_ptr(), starts.data_ptr(), places.data_ptr(), address("rows", rows, (num_rows, rows.shape[1]))
    job = _Routes(*tensors, grouped.data_ptr(), 0, num_rows, num_chosen, num_experts, rows.shape[1])
    sort_choices(job, work=0)
    spread_rows(job, work=grouped.numel())
    return Routing(grouped, starts, places)


def mix(outputs: Tensor, routing: Routing, shares: Tensor) -> Tensor:
    shares, (num_rows, num_chosen), width = shares.contiguous(), routing.places.shape, outputs.shape[1]
    out = outputs.new_empty(num_rows, width)
    sources = (
        address("outputs", outputs, (num_rows * num_chosen, width)),
        address("shares", shares, routing.places.shape),
    )
    job = _Routes(0, 0, routing.places.data_ptr(), out.data_ptr(), *sources, num_rows, num_chosen, 0, width)
    mix_outputs(job, work=outputs.numel())
    return out
