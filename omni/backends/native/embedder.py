"""A step's input rows: the tokens' embeddings, with stored rows or encoded media in place of some."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import fields
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from omni.backends.native.encoder_cache import EncoderCache
from omni.backends.native.transfers import Transfers
from omni.kernels.interface import PagedBatch
from omni.media.processor import Piece, grids_of
from omni.models.interface import Decoder, MediaBatch
from omni.models.rotary import grid_coordinates
from scheduling.plan import Plan
from scheduling.request import Insert, Request


class _Overlap(NamedTuple):
    """The part of an insert that a step computes."""

    request: Request
    insert: Insert
    part: slice
    rows: np.ndarray  # in the step


class Embedder:
    """Media is encoded when a step first reaches it, so never if the prefix cache covers it."""

    def __init__(self, model: Decoder, transfers: Transfers, encoder: EncoderCache | None) -> None:
        self._model = model
        self._transfers = transfers
        self._encoder = encoder
        # The piece that a request is partway through, which the cache may be too small to keep.
        self._unfinished: WeakKeyDictionary[Request, dict[bytes, Tensor]] = WeakKeyDictionary()

    def embed(
        self, plan: Plan, token_ids: Tensor, batch: PagedBatch, errors: dict[str, str]
    ) -> tuple[Tensor, PagedBatch]:
        """The input rows, and the batch with whatever else the media asks of the model."""
        inputs = self._model.embed(token_ids)
        if not any(work.request.inserts for _, work in plan.computed):
            return inputs, batch
        overlaps = _overlaps(plan)
        encoded = self._encode(overlaps)
        additions = defaultdict(list)
        for request, insert, part, rows in overlaps:
            if not isinstance(insert.content, Piece):
                layers = self._transfers.upload(insert.content[None, part])
            elif isinstance(result := encoded[insert.digest], str):
                errors[request.request_id] = result
                continue
            else:
                layers = result[:, part]
                self._unfinished[request] = {insert.digest: result} if part.stop < len(insert.positions) else {}
            index = self._transfers.upload(rows)
            inputs.index_copy_(0, index, layers[0].to(inputs.dtype))
            for layer in range(1, len(layers)):
                additions[layer].append((index, layers[layer]))
        coordinates = self._coordinates(plan, len(inputs))
        if coordinates is None and not additions:
            return inputs, batch
        layout = {field.name: getattr(batch, field.name) for field in fields(batch)}
        return inputs, MediaBatch(**layout, coordinates=coordinates, additions=dict(additions))

    def _encode(self, overlaps: list[_Overlap]) -> dict[bytes, Tensor | str]:
        if self._encoder is None:
            return {}
        held = {digest: rows for each in overlaps for digest, rows in self._unfinished.get(each.request, {}).items()}
        pieces = {each.insert.digest: each.insert.content for each in overlaps if each.insert.digest not in held}
        return self._encoder.encode({key: piece for key, piece in pieces.items() if isinstance(piece, Piece)}) | held

    def _coordinates(self, plan: Plan, num_rows: int) -> Tensor | None:
        grids = [grids_of(work.request.inserts) for _, work in plan.computed]
        if not any(grids):
            return None
        coordinates = np.zeros((3, num_rows), np.int64)
        for (span, _), own in zip(plan.computed, grids, strict=True):
            rows = slice(span.offset, span.offset + span.num_rows)
            coordinates[:, rows] = grid_coordinates(own, span.first_position, span.end_position)
        return self._transfers.upload(coordinates)


def _overlaps(plan: Plan) -> list[_Overlap]:
    overlaps = []
    for span, work in plan.computed:
        inserts = work.request.inserts
        first = bisect_left(inserts, span.first_position, key=lambda insert: insert.positions[-1])
        for insert in inserts[first:]:
            if insert.positions[0] >= span.end_position:
                break
            part = slice(*(bisect_left(insert.positions, edge) for edge in (span.first_position, span.end_position)))
            rows = np.array(insert.positions[part], np.int64) + (span.offset - span.first_position)
            overlaps.append(_Overlap(work.request, insert, part, rows))
    return overlaps
