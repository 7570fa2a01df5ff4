"""A model of the Llama line whose rows see their whole prompt, as some embedding models' do."""

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor
from transformers import PreTrainedConfig

from omni.kernels.interface import AttentionSpec, PagedBatch, Rotary
from omni.models.config import UnsupportedError
from omni.models.tuned.decoder import TunedDecoder
from omni.models.tuned.parts import PartLoader
from omni.models.tuned.rotary import rotate

DEFAULT_POSITIONS = 8192  # a step holds a whole prompt, and these models state limits of 32,768 or more


class BidirectionalEncoder(TunedDecoder):
    def __init__(self, config: PreTrainedConfig, parts: PartLoader, max_positions: int) -> None:
        if not self.supports(config) or getattr(config, "sliding_window", None):
            raise UnsupportedError(
                "its attention is bidirectional, which runs only for BERT, RoBERTa, XLM-R, and the Llama line with no "
                "sliding window"
            )
        super().__init__(config, parts, max_positions, head="none")
        self.graph_safe, self.kv_bytes_per_token = False, 0
        self.sites.attention = {block: replace(each, causal=False) for block, each in self.sites.attention.items()}

    def allocate_cache(self, num_blocks: int) -> None:
        """There is none."""

    def _attention(
        self, layer: int, qkv: Tensor, batch: PagedBatch, spec: AttentionSpec, rotary: Rotary | None
    ) -> Tensor:
        if rotary is not None:
            rotate(qkv, rotary.cos_sin.index_select(0, batch.positions), spec, rotary)
        heads = qkv.view(1, len(qkv), -1, spec.head_dim).transpose(1, 2)
        attended = []
        for prompt in heads.split(batch.query_starts.diff().tolist(), dim=2):
            queries, keys, values = prompt.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)
            attended.append(F.scaled_dot_product_attention(queries, keys, values, scale=spec.scale, enable_gqa=True))
        return torch.cat(attended, dim=2)[0].transpose(0, 1).flatten(1)
