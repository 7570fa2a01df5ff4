"""Models whose rows see their whole prompt. Every sequence comes whole, so nothing is cached."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from omni.kernels.differentiable import Context
from omni.kernels.interface import AttentionSpec, Linear, PagedBatch, Rotary
from omni.kernels.plain import split_heads
from omni.models.adapters import InputTable
from omni.models.config import LLAMA_LINE, encoder_length, unknown_fields
from omni.models.interface import Decoder, Visitor, block_visitor, encoder_positions, token_types_of
from omni.models.pooling import Pooling
from omni.models.tuned.decoder import TunedDecoder, reruns_of
from omni.models.tuned.parts import PartLoader
from omni.models.tuned.rotary import rotate
from omni.program.attention import AttentionLayout
from omni.program.sites import Reruns, SiteTable, layer_site, residual_sites, usual_place

_BERT_LINE = ("bert", "roberta", "xlm-roberta")
_WORDS = "embeddings.word_embeddings.weight"
# The fields of BERT's config that this code reads, or that change no state.
_KNOWN_FIELDS = {
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "hidden_act"),
    *("max_position_embeddings", "type_vocab_size", "layer_norm_eps", "tie_word_embeddings"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"),
}


class _Block(NamedTuple):
    qkv: Linear
    attention_out: Linear
    attention_norm: Linear
    up: Linear
    down: Linear
    mlp_norm: Linear


def is_tuned_encoder(config: PreTrainedConfig) -> bool:
    if config.model_type in LLAMA_LINE:
        return TunedDecoder.supports(config) and not getattr(config, "sliding_window", None)
    return config.model_type in _BERT_LINE and not unknown_fields(config, _KNOWN_FIELDS)


def load_tuned_encoder(
    config: PreTrainedConfig, reading: AbstractContextManager[PartLoader], max_model_len: int | None, pooling: Pooling
) -> Decoder:
    """`reading` fetches the weights, so it is entered last."""
    is_llama = config.model_type in LLAMA_LINE
    limit = encoder_length(config, max_model_len, pooling.max_length, 0 if is_llama else _first_position(config))
    with reading as parts:
        if not is_llama:
            return BertEncoder(config, parts, limit)
        parts.live.unused, parts.live.num_unused = ("lm_head.",), config.vocab_size * config.hidden_size
        return BidirectionalEncoder(config, parts, limit)


def _first_position(config: PreTrainedConfig) -> int:
    """RoBERTa numbers positions from after its padding token's id."""
    return 0 if config.model_type == "bert" else config.pad_token_id + 1


class BertEncoder:
    """The BERT line: BERT, RoBERTa and XLM-R. It has no final norm, so layer L + 1 is layer L, and no head."""

    graph_safe = False
    recurrent = None
    kv_bytes_per_token = 0

    def __init__(self, config: PreTrainedConfig, parts: PartLoader, max_positions: int) -> None:
        self.num_layers: int = config.num_hidden_layers
        self.hidden_size: int = config.hidden_size
        self.final_size = self.hidden_size
        self.vocab_size: int = config.vocab_size
        self.max_positions = max_positions
        num_heads, head_dim = config.num_attention_heads, config.hidden_size // config.num_attention_heads
        self._spec = AttentionSpec(num_heads, num_heads, head_dim, head_dim**-0.5)
        self._activation = ACT2FN[config.hidden_act]
        hidden, inner = config.hidden_size, config.intermediate_size
        body = next((name for name in ("bert.", "roberta.") if name + _WORDS in parts), "")  # if saved with a head
        parts = parts.within(body)
        live = parts.live
        # A trainer's model has a pooler, or a head that predicts tokens. Neither shapes any state.
        live.unused = "pooler.", "cls.", "lm_head."
        live.input_table = InputTable(parts.full_name(_WORDS))
        live.num_unused = (2 * hidden + self.vocab_size + 4) * (hidden + 4)

        def table(name: str, length: int) -> Tensor:
            return parts.vector(f"embeddings.{name}_embeddings.weight", length, hidden)

        def linear(names: list[str], outputs: int, inputs: int) -> Linear:
            return parts.linear(dict.fromkeys(names, outputs), inputs, biased=True)

        def norm(parent: str) -> Linear:
            names = ("gamma", "beta") if f"{parent}.LayerNorm.gamma" in parts else ("weight", "bias")
            gain, bias = parts.norm([f"{parent}.LayerNorm.{name}" for name in names], hidden)
            if names[0] == "gamma":  # transformers renames these as it loads them
                path = parts.full_name(f"{parent}.LayerNorm")
                live.aliases |= {f"{path}.weight": f"{path}.gamma", f"{path}.bias": f"{path}.beta"}
            run = partial(F.layer_norm, normalized_shape=(hidden,), weight=gain, bias=bias, eps=config.layer_norm_eps)
            return lambda rows: live.normed(gain, run(rows), partial(run, rows))

        self._words = table("word", self.vocab_size)
        self._positions = table("position", config.max_position_embeddings)
        self._first_position = _first_position(config)
        self._token_types = table("token_type", config.type_vocab_size)
        self._input_norm = norm("embeddings")
        self._blocks = [
            _Block(
                linear([f"{block}.attention.self.{name}" for name in ("query", "key", "value")], hidden, hidden),
                linear([f"{block}.attention.output.dense"], hidden, hidden),
                norm(f"{block}.attention.output"),
                linear([f"{block}.intermediate.dense"], inner, hidden),
                linear([f"{block}.output.dense"], hidden, inner),
                norm(f"{block}.output"),
            )
            for block in (f"encoder.layer.{layer}" for layer in range(self.num_layers))
        ]
        # Its norms follow each sum, so it has no site for what a branch adds, or for the stream between the two.
        self.sites = SiteTable(residual_sites(self.num_layers, hidden), aliases={"hook_embed": 0})
        for layer in range(self.num_layers):
            for kind, width in ("attn_out", hidden), ("mlp_act", inner), ("mlp_out", hidden):
                self.sites.add(f"{kind}.{layer}", width)
            for kind in "q", "k", "value", "z":
                self.sites.add(f"{kind}.{layer}", hidden, num_heads)
            self.sites.aliases |= {f"blocks.{layer}.attn.hook_{kind}": f"{kind}.{layer}" for kind in "qk"}  # no RoPE
            self.sites.attention[layer] = AttentionLayout(f"k.{layer}", self._spec.scale, False)
        self.sites.sort(usual_place)
        self.reruns: Reruns | None = reruns_of(self.sites, self.num_layers)

    def allocate_cache(self, num_blocks: int) -> None:
        """There is none."""

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._words.index_select(0, token_ids)

    def expect(self, batch: PagedBatch) -> None:
        """It is never replayed."""

    def forward(self, inputs: Tensor, batch: PagedBatch, visitor: Visitor, first_layer: int = 0) -> Tensor:
        lengths, visit = batch.query_starts.diff().tolist(), block_visitor(visitor)
        positions = encoder_positions(batch, self._first_position)
        types = token_types_of(batch.spans, inputs.device) if len(self._token_types) > 1 else None
        rows = self._input_norm(
            inputs + self._token_types[0 if types is None else types] + self._positions.index_select(0, positions)
        )
        for layer, block in enumerate(self._blocks[first_layer:], first_layer):
            rows = visitor.visit(layer_site(layer), rows)
            named = zip(("q", "k", "value"), block.qkv(rows).chunk(3, dim=1), strict=True)
            heads = [visit(kind, layer, own).unflatten(1, (-1, self._spec.head_dim)) for kind, own in named]
            update = block.attention_out(visit("z", layer, _attend(heads, lengths, self._spec)))
            rows = block.attention_norm(visit("attn_out", layer, update).add_(rows))
            update = block.down(visit("mlp_act", layer, self._activation(block.up(rows))))
            rows = block.mlp_norm(visit("mlp_out", layer, update).add_(rows))
        return visitor.visit(layer_site(self.num_layers + 1), visitor.visit(layer_site(self.num_layers), rows))

    def rerun(self, inputs: Tensor, batch: PagedBatch, visitor: Visitor, first_layer: int, context: Context) -> Tensor:
        return self.forward(inputs, batch, visitor, first_layer)

    def final_norm(self, rows: Tensor) -> Tensor:
        return rows

    def logits(self, final: Tensor) -> Tensor:
        raise TypeError("an encoder predicts no tokens")

    greedy_logits = logits


class BidirectionalEncoder(TunedDecoder):
    """A model of the Llama line, as some embedding models are."""

    is_causal = False

    def __init__(self, config: PreTrainedConfig, parts: PartLoader, max_positions: int) -> None:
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
        return _attend(split_heads(qkv, spec), batch.query_starts.diff().tolist(), spec)


def _attend(heads: Sequence[Tensor], lengths: list[int], spec: AttentionSpec) -> Tensor:
    """Queries, keys and values, a sequence at a time: padding to the longest would cost more than the calls do."""
    prompts = zip(*(each[None].transpose(1, 2).split_with_sizes(lengths, dim=2) for each in heads), strict=True)
    attend = partial(F.scaled_dot_product_attention, scale=spec.scale, enable_gqa=True)
    return torch.cat([attend(*prompt).transpose(1, 2) for prompt in prompts], dim=1).reshape(sum(lengths), -1)
