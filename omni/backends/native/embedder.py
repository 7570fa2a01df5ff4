"""A step's input rows: the tokens' embeddings, with stored rows in place of some."""

from bisect import bisect_left

import numpy as np
from torch import Tensor

from omni.backends.native.transfers import Transfers
from omni.models.interface import Decoder
from scheduling.plan import Plan


class Embedder:
    def __init__(self, model: Decoder, transfers: Transfers) -> None:
        self._model = model
        self._transfers = transfers

    def embed(self, plan: Plan, token_ids: Tensor) -> Tensor:
        inputs = self._model.embed(token_ids)
        for span, work in plan.computed:
            for insert in work.request.inserts:
                low = bisect_left(insert.positions, span.first_position)
                high = bisect_left(insert.positions, span.end_position, low)
                if low < high:
                    rows = np.array(insert.positions[low:high]) + (span.offset - span.first_position)
                    stored = self._transfers.upload(insert.content[low:high])
                    inputs.index_copy_(0, self._transfers.upload(rows), stored.to(inputs.dtype))
        return inputs
