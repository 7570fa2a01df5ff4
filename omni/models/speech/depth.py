"""The small model that fills in a frame's later codes one by one, as a sequence of its own beside each position."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from omni.kernels.interface import BLOCK_SIZE, KVCache, Linear, PagedBatch, SequenceSpan
from omni.models.config import UnsupportedError
from omni.models.live_weights import LiveWeights
from omni.models.tuned.decoder import head_dim_of, load_block
from omni.models.tuned.parts import PartLoader
from omni.models.tuned.rotary import rope_table
from omni.models.weights import ModuleWeights


class DepthDecoder:
    """It runs dozens of times a step, so its blocks are our own. They are those of the Llama line."""

    def __init__(self, body: nn.Module, model_type: str, heads: Sequence[Linear], live: LiveWeights) -> None:
        """`heads` predict the second code, the third, and so on."""
        config: Any = deepcopy(body.config)
        config.model_type = model_type
        if config.hidden_act != "silu" or getattr(config, "mlp_bias", False):
            raise UnsupportedError("its depth decoder has an activation or biases that the published model lacks")
        self._kernels, self._heads, self._eps = live.kernels, heads, config.rms_norm_eps
        parts = PartLoader(ModuleWeights(body), live)
        cos_sin = rope_table(config, head_dim_of(config), len(heads) + 1).to(live.kernels.device)
        layers = range(config.num_hidden_layers)
        self._blocks = [load_block(config, parts.within(f"layers.{layer}."), layer, cos_sin) for layer in layers]
        self._norm = parts.vector("norm.weight", config.hidden_size)
        self._num_pages = len(heads) // BLOCK_SIZE + 1  # of each sequence
        self._caches: list[KVCache] = []
        self._capacity = 0
        self._batch = cache(self._batch_anew)

    def complete(
        self,
        states: Tensor,
        first: Tensor,
        embed: Callable[[Tensor, int], Tensor],
        draw: Callable[[Tensor, int], Tensor],
    ) -> Tensor:
        """`[rows, codebooks]`. Each function also gets the number of the codebook whose codes it takes or gives."""
        count, codes = len(states), [first]
        if count > self._capacity:
            self._capacity = 2 * count
            num_blocks = self._capacity * self._num_pages
            self._caches = [self._kernels.allocate_cache(num_blocks, block.spec) for block in self._blocks]
        for codebook, head in enumerate(self._heads):
            rows = embed(codes[-1], codebook)
            if codebook == 0:
                pairs = torch.stack([states, rows], dim=1).flatten(0, 1)
                final = self._run(pairs, self._batch(count, 0, 2))[1::2].contiguous()
            else:
                final = self._run(rows, self._batch(count, codebook + 1, 1))
            codes.append(draw(head(final).float(), codebook + 1))
        return torch.stack(codes, dim=1)

    def _run(self, stream: Tensor, batch: PagedBatch) -> Tensor:
        kernels, update = self._kernels, None
        for block, pages in zip(self._blocks, self._caches, strict=True):
            qkv = block.qkv(kernels.add_rms_norm(stream, update, block.attention_norm, self._eps))
            update = block.attention_out(kernels.attention(qkv, pages, batch, block.spec, block.rotary))
            update = block.down(block.gate_up(kernels.add_rms_norm(stream, update, block.mlp_norm, self._eps)))
        return kernels.add_rms_norm(stream, update, self._norm, self._eps)

    def _batch_anew(self, count: int, first_position: int, num_rows: int) -> PagedBatch:
        tables = torch.arange(count * self._num_pages, device=self._kernels.device).view(count, -1)
        return PagedBatch.of([SequenceSpan(first_position, num_rows, at * num_rows) for at in range(count)], tables)
