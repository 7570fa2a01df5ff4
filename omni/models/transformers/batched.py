"""The "batched" implementation: transformers' own modules on packed rows, which they see as one long sequence.

Whatever treats each row alone runs once for the batch. Attention is paged, and any other mixer of positions runs with
each request's own state.
"""

import contextlib
import sys
from collections.abc import Collection
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from omni.kernels.callbacks import outside_replays
from omni.kernels.differentiable import Context
from omni.kernels.interface import PagedBatch
from omni.models.config import UnsupportedError
from omni.models.interface import Visitor, coordinates_of
from omni.models.transformers.attention import PagedAttention
from omni.models.transformers.hooked import GenericDecoder, HookedModel, site_hook
from omni.models.transformers.mixers import TRIAL_ROWS, Mixers

# How recurrent modules run: on our kernels, with the whole batch; or on their own code, with requests of like lengths
# stacked, and then either as that code prefers or a row at a time.
Scans = Literal["packed", "stacked", "by row"]


class _PackedCache(DynamicCache):
    """What the model gets for a cache. Keys and values pass through, since attention pages them itself."""

    def __init__(self, model: HookedModel, scans_by_row: bool) -> None:
        super().__init__(config=model.model.config)
        self.positions: Tensor | None = None  # of the batch
        self.num_updates = 0
        self._model = model
        self._scans_by_row = scans_by_row

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.num_updates += 1
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """A block that counts its own positions adds this to 0, 1, 2 and so on, which then gives each row's."""
        if self.positions is None or not self._model.is_in_blocks:
            return 0
        return self.positions - torch.arange(len(self.positions), device=self.positions.device)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """A mixer scans that many of its last rows one by one. Mamba's faster scan would ignore the state so far."""
        return sys.maxsize if self._scans_by_row else 0


class BatchedDecoder(GenericDecoder):
    def __init__(
        self,
        model: HookedModel,
        max_positions: int,
        bidirectional: Collection[nn.Module],
        scans: Scans,
        patches: contextlib.ExitStack,
    ) -> None:
        """Closing `patches` gives the model back as it was."""
        super().__init__(model, max_positions)
        config, kernels = model.body.config, model.live.kernels
        patches.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        self._cache = _PackedCache(model, scans == "by row")
        self._options = {"use_cache": True, model.cache_name: self._cache} if model.cache_name else {"use_cache": False}
        self._attention, self._mixers = PagedAttention(config, kernels, bidirectional), Mixers(model.live)

        positions = torch.arange(TRIAL_ROWS, device=kernels.device)
        with self._attention.trial(), self._mixers.trial(model.body, self._cache):
            model.run(positions, self.embed(positions), positions, **self._options)
        if self._cache.num_updates > len(self._attention.calls):
            raise UnsupportedError("its attention doesn't go through transformers' AttentionInterface")
        if any(getattr(layer, "compressed_states", None) for layer in self._cache.layers):
            raise UnsupportedError("its attention keeps an index of its keys, which pages don't hold")
        self._mixers.install(patches, model.model, packs=scans == "packed")
        self.kv_bytes_per_token = self._attention.bytes_per_token
        self.recurrent = self._mixers if self._mixers.bytes_per_request else None
        # Those two follow the host's spans, for which only a CPU's replay can call Python.
        self.graph_safe = not kernels.is_accelerator or (self._attention.is_fused and not model.long_rope.varies)

    def allocate_cache(self, num_blocks: int) -> None:
        self._attention.allocate(num_blocks)

    def expect(self, batch: PagedBatch) -> None:
        self._model.long_rope.expect(batch.spans)
        self._mixers.expect(batch)
        self._attention.expect(batch)

    def forward(self, inputs: Tensor, batch: PagedBatch, visitor: Visitor) -> Tensor:
        assert batch.token_ids is not None
        outside_replays(lambda: self.expect(batch))
        self._cache.positions = batch.positions
        self._mixers.begin(batch)
        with self._attention.serving(batch):
            rows = batch.token_ids, inputs, coordinates_of(batch)
            return self._model.run(*rows, site_hook(visitor, batch), visitor.sites, **self._options)[0]

    def rerun(
        self, inputs: Tensor, batch: PagedBatch, visitor: Visitor, first_layer: int, context: Context, **options: Any
    ) -> Tensor:
        """A recurrent module runs its own code, on one sequence and with no cache."""
        self._cache.positions = batch.positions
        with self._attention.rerunning(batch, context), self._mixers.as_written():
            return super().rerun(
                inputs, batch, visitor, first_layer, context, **{} if self.recurrent else self._options
            )
