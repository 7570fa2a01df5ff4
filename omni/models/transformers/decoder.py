"""What the "batched" and the "plain" decoder share."""

import torch
from torch import Tensor

from omni.kernels.interface import PagedBatch
from omni.models.interface import MediaBatch, Visitor
from omni.models.transformers.hooked import HookedModel, SiteHook
from omni.program.sites import SiteTable


class GenericDecoder:
    graph_safe = False  # Python runs between its kernels

    def __init__(self, model: HookedModel, max_positions: int) -> None:
        self.num_layers = model.num_layers
        self.hidden_size, self.final_size = model.hidden_size, model.final_size
        self.max_positions = max_positions
        self.embed, self.final_norm = model.embed, model.final_norm
        self.logits = self.greedy_logits = model.logits
        one_row = torch.zeros(1, self.final_size, dtype=model.model.dtype, device=model.model.device)
        self.vocab_size = self.logits(one_row).shape[1]
        self.sites = SiteTable()  # until they have been checked on this implementation
        self._model = model

    def allocate_cache(self, num_blocks: int) -> None:
        """Only the batched one has pages."""


def site_hook(visitor: Visitor, batch: PagedBatch, first_row: int = 0) -> SiteHook:
    additions = batch.additions if isinstance(batch, MediaBatch) else {}

    def call(site: str, rows: Tensor) -> Tensor:
        if site in visitor.edited:
            rows = rows.clone()  # a model may still use the tensor elsewhere, as some do their embeddings
        rows = visitor.visit(site, rows, first_row)
        if site in additions:
            added = rows.new_zeros(len(batch.positions), rows.shape[1])
            for index, values in additions[site]:
                added[index] = values
            rows = rows + added[first_row : first_row + len(rows)]
        return rows

    return call
