"""Steering as one batched edit a layer, however many requests steer it and in however many ways."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni.backends.native.transfers import Transfers
from omni.steer import ResolvedSteer
from scheduling.plan import Plan


class Edit(NamedTuple):
    """Any list of steers composes to this: remove components in turn, then `rows * keep + offset`."""

    directions: Tensor  # [ablations, rows, hidden], at unit length, or zero
    strengths: Tensor  # [ablations, rows, 1]: the share of each component to remove
    keep: Tensor  # [rows, 1]
    offset: Tensor  # [rows, hidden]

    def apply(self, rows: Tensor) -> None:
        edited = rows.float()
        for direction, strength in zip(self.directions, self.strengths, strict=True):
            edited = edited - (edited * direction).sum(dim=1, keepdim=True) * strength * direction
        rows.copy_(torch.addcmul(self.offset, edited, self.keep))


class _Draft:
    def __init__(self, num_rows: int, width: int) -> None:
        self.directions = np.zeros((0, num_rows, width), np.float32)
        self.strengths = np.zeros((0, num_rows, 1), np.float32)
        self.keep = np.ones((num_rows, 1), np.float32)
        self.offset = np.zeros((num_rows, width), np.float32)
        self._num_ablations = np.zeros(num_rows, np.int64)

    def compose(self, steer: ResolvedSteer, rows: np.ndarray, vectors: np.ndarray) -> None:
        if steer.mode == "add":
            self.offset[rows] += steer.scale * vectors
        elif steer.mode == "replace":
            self.keep[rows], self.offset[rows] = 0, steer.scale * vectors
        else:
            self.offset[rows] -= steer.scale * (self.offset[rows] * vectors).sum(axis=1, keepdims=True) * vectors
            turns = self._num_ablations[rows]
            if turns.max() == len(self.directions):
                one_more = ((0, 1), (0, 0), (0, 0))
                self.directions, self.strengths = np.pad(self.directions, one_more), np.pad(self.strengths, one_more)
            self.directions[turns, rows], self.strengths[turns, rows] = vectors, steer.scale
            self._num_ablations[rows] += 1


def edits_for(plan: Plan, num_rows: int, width: int, transfers: Transfers) -> dict[int, Edit]:
    drafts: dict[int, _Draft] = {}
    for span, work in plan.computed:
        steers: Sequence[ResolvedSteer] = work.request.steers
        for steer in steers:
            low = bisect_left(steer.positions, span.first_position)
            high = bisect_left(steer.positions, span.end_position, low)
            if low < high:
                if steer.layer not in drafts:
                    drafts[steer.layer] = _Draft(num_rows, width)
                rows = np.array(steer.positions[low:high]) + (span.offset - span.first_position)
                vectors = steer.vectors if len(steer.vectors) == 1 else steer.vectors[low:high]
                drafts[steer.layer].compose(steer, rows, vectors)
    return {
        layer: Edit(*map(transfers.upload, (draft.directions, draft.strengths, draft.keep, draft.offset)))
        for layer, draft in drafts.items()
    }
