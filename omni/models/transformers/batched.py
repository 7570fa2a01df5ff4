"""The "batched" implementation: transformers' own modules on packed rows, which they see as one long sequence.

Whatever treats each row alone runs once for the batch. Attention is paged, and any other mixer of positions runs with
each request's own state.
"""

import contextlib
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from omni.kernels.interface import PagedBatch
from omni.models.config import UnsupportedError
from omni.models.interface import Visitor, coordinates_of
from omni.models.transformers.attention import PagedAttention
from omni.models.transformers.hooked import GenericDecoder, HookedModel, site_hook
from omni.models.transformers.mixers import TRIAL_ROWS, Mixers, replace_scans


class _PackedCache(DynamicCache):
    """What the model gets for a cache. Keys and values pass through, since attention pages them itself."""

    def __init__(self, model: HookedModel, scans_by_row: bool) -> None:
        super().__init__(config=model.model.config)
        self.shifts: Tensor | int = 0
        self.num_updates = 0
        self._model = model
        self._scans_by_row = scans_by_row

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.num_updates += 1
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """A block that counts its own positions adds this to 0, 1, 2 and so on, which then gives each row's."""
        return self.shifts if self._model.is_in_blocks else 0

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """A mixer scans that many of its last rows one by one. Mamba's faster scan would ignore the state so far."""
        return sys.maxsize if self._scans_by_row else 0


class BatchedDecoder(GenericDecoder):
    def __init__(
        self,
        model: HookedModel,
        max_positions: int,
        patches: contextlib.ExitStack,
        bidirectional: Collection[nn.Module],
        *,
        scans_by_row: bool = False,
    ) -> None:
        """Closing `patches` gives the model back as it was."""
        super().__init__(model, max_positions)
        config, kernels = model.body.config, model.live.kernels
        patches.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        self._cache = _PackedCache(model, scans_by_row)
        self._options = {"use_cache": True, model.cache_name: self._cache} if model.cache_name else {"use_cache": False}
        self._attention, self._mixers = PagedAttention(config, kernels, bidirectional), Mixers(model.live)

        positions = torch.arange(TRIAL_ROWS, device=kernels.device)
        with self._attention.trial(), self._mixers.trial(model.body, self._cache):
            model.run(positions, self.embed(positions), positions, **self._options)
        if self._cache.num_updates > len(self._attention.calls):
            raise UnsupportedError("its attention doesn't go through transformers' AttentionInterface")
        if any(getattr(layer, "compressed_states", None) for layer in self._cache.layers):
            raise UnsupportedError("its attention keeps an index of its keys, which pages don't hold")
        self._mixers.install(patches)
        has_scan_kernels = not kernels.is_accelerator and kernels.dtype == torch.float32
        if has_scan_kernels and self._mixers.bytes_per_request and not scans_by_row:
            replace_scans(model.body, patches)
        self.kv_bytes_per_token = self._attention.bytes_per_token
        self.recurrent = self._mixers if self._mixers.bytes_per_request else None
        # A CPU's recorder takes only the few operations of a tuned model. The other two follow the host's spans.
        self.graph_safe = kernels.is_accelerator and self._attention.is_fused and not model.long_rope.varies

    def allocate_cache(self, num_blocks: int) -> None:
        self._attention.allocate(num_blocks)

    def forward(self, inputs: Tensor, batch: PagedBatch, visitor: Visitor) -> Tensor:
        assert batch.token_ids is not None
        self._cache.shifts = batch.positions - torch.arange(len(inputs), device=inputs.device)
        self._model.long_rope.expect(batch.spans)
        self._mixers.expect(batch)
        with self._attention.serving(batch):
            rows = batch.token_ids, inputs, coordinates_of(batch)
            return self._model.run(*rows, site_hook(visitor, batch), visitor.sites, **self._options)[0]
