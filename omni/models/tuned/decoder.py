"""The Llama line (Llama, SmolLM, Mistral, Qwen2, Qwen3) in seven kernel calls a layer."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from omni.kernels import differentiable
from omni.kernels.differentiable import Context
from omni.kernels.gathered import GatheredSpec
from omni.kernels.interface import AttentionSpec, KVCache, Linear, PagedBatch, Rotary
from omni.kernels.plain import split_heads
from omni.models.adapters import InputTable
from omni.models.config import LLAMA_LINE, unknown_fields
from omni.models.interface import Visitor, block_visitor
from omni.models.tuned.parts import PartLoader
from omni.models.tuned.rotary import rope_table, rotate, rotated
from omni.program.attention import AttentionLayout
from omni.program.sites import Reruns, SiteTable, layer_site, residual_sites, usual_place

# The last two vary with the sequence's length, but only past the limit that `context_length` sets.
_ROPE_TYPES = {"default", "linear", "llama3", "yarn", "dynamic", "longrope"}
# The fields of those types' configs that this code reads, or that change no result.
_KNOWN_FIELDS = {
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act", "rms_norm_eps", "mlp_bias"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "tie_word_embeddings"),
    *("max_position_embeddings", "rope_parameters", "layer_types", "sliding_window", "use_sliding_window"),
    *("max_window_layers", "is_causal", "attention_dropout", "pretraining_tp"),
}


class Block(NamedTuple):
    attention_norm: Tensor
    qkv: Linear
    spec: AttentionSpec
    rotary: Rotary
    attention_out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    mlp_width: int


class TunedDecoder:
    recurrent = None
    is_causal = True
    graph_safe = True

    @staticmethod
    def supports(config: PreTrainedConfig) -> bool:
        return (
            config.model_type in LLAMA_LINE
            and not unknown_fields(config, _KNOWN_FIELDS)
            and config.hidden_act == "silu"
            and not getattr(config, "mlp_bias", False)
            and config.num_attention_heads % config.num_key_value_heads == 0
            and head_dim_of(config) % 2 == 0
            and config.rope_parameters.get("rope_type") in _ROPE_TYPES
            and config.rope_parameters.get("partial_rotary_factor", 1) == 1
            and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        )

    def __init__(
        self,
        config: PreTrainedConfig,
        parts: PartLoader,
        max_positions: int,
        *,
        head: Literal["own", "tied", "none"] = "own",
    ) -> None:
        kernels = parts.kernels
        self.num_layers: int = config.num_hidden_layers
        self.hidden_size: int = config.hidden_size
        self.final_size = self.hidden_size
        self.vocab_size: int = config.vocab_size
        self.max_positions = max_positions
        kv_width = 2 * config.num_key_value_heads * head_dim_of(config)
        self.kv_bytes_per_token: int = self.num_layers * kv_width * kernels.kv_dtype.itemsize
        self._kernels, self._live = kernels, parts.live
        self._eps: float = config.rms_norm_eps
        self._caches: list[KVCache] = []

        table_shape = self.vocab_size, self.hidden_size
        table_name, head_name = map(parts.full_name, ("model.embed_tokens.weight", "lm_head.weight"))
        table = parts.product("head" if head == "tied" else "table", ["model.embed_tokens"], *table_shape)
        self._embeddings = table.product
        self._head = parts.product("head", ["lm_head"], *table_shape) if head == "own" else table
        if head == "tied":
            parts.live.aliases[head_name], table.module_names = table_name, [head_name]
        parts.live.input_table, parts.live.head_name = InputTable(table_name), head_name
        (self._final_norm,) = parts.norm(["model.norm.weight"], self.hidden_size)
        self._cos_sin = rope_table(config, head_dim_of(config), max_positions).to(kernels.device)
        self._blocks = [
            load_block(config, parts.within(f"model.layers.{layer}."), layer, self._cos_sin)
            for layer in range(self.num_layers)
        ]
        self.sites = _sites_of(self._blocks, self.hidden_size)
        self.reruns: Reruns | None = reruns_of(self.sites, self.num_layers)

    def allocate_cache(self, num_blocks: int) -> None:
        self._caches = []  # free the old pages first
        self._caches = [self._kernels.allocate_cache(num_blocks, block.spec) for block in self._blocks]

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._embeddings.weight_rows(token_ids)

    def expect(self, batch: PagedBatch) -> None:
        pass

    def forward(self, inputs: Tensor, batch: PagedBatch, visitor: Visitor) -> Tensor:
        add_rms_norm, adapted = self._add_rms_norm, self._live.adapted
        adapts_norms = adapted is not None and bool(adapted.norms)
        residual, edited, sites, visit = inputs, visitor.edited, visitor.sites, block_visitor(visitor)

        # The add is fused with the norm, so the visit comes after both, and an edit costs a second norm.
        def enter(layer: int, update: Tensor | None, norm: Tensor) -> Tensor:
            normed = add_rms_norm(residual, update, norm)
            visitor.visit(site := layer_site(layer), residual)
            return add_rms_norm(residual, None, norm) if site in edited else normed

        def attend(layer: int, block: Block, qkv: Tensor) -> Tensor:
            spec, rotary = block.spec, block.rotary
            adapts_heads = adapts_norms and rotary.query_norm is not None
            shows_rotated = f"q.{layer}" in sites or f"k.{layer}" in sites
            if is_rotated := adapts_heads or shows_rotated:  # the fused kernel hides the rotated heads
                rotated = partial(_rotated, qkv, self._cos_sin.index_select(0, batch.positions), spec, rotary)
                qkv = self._live.normed(rotary.query_norm, rotated(), rotated) if adapts_heads else rotated()
            if shows_rotated or f"value.{layer}" in sites:
                for kind, rows in zip(("q", "k", "value"), qkv.split(_qkv_widths(spec), dim=1), strict=True):
                    visit(kind, layer, rows)
            return self._attention(layer, qkv, batch, spec, None if is_rotated else rotary)

        update = None
        for layer, block in enumerate(self._blocks):
            qkv = block.qkv(visit("attn_in", layer, enter(layer, update, block.attention_norm)))
            update = visit("attn_out", layer, block.attention_out(visit("z", layer, attend(layer, block, qkv))))
            rows = add_rms_norm(residual, visit("attn_out_post", layer, update), block.mlp_norm)
            visit("resid_mid", layer, residual)
            if f"resid_mid.{layer}" in edited:
                rows = add_rms_norm(residual, None, block.mlp_norm)
            inner = visit("mlp_act", layer, block.gate_up(visit("mlp_in", layer, rows)))
            update = visit("mlp_out_post", layer, visit("mlp_out", layer, block.down(inner)))
        final = enter(self.num_layers, update, self._final_norm)
        return visitor.visit(layer_site(self.num_layers + 1), final)

    def rerun(self, inputs: Tensor, batch: PagedBatch, visitor: Visitor, first_layer: int, context: Context) -> Tensor:
        stream, visit = inputs, block_visitor(visitor)
        rotate_rows = partial(rotated, cos_sin=self._cos_sin.index_select(0, batch.positions))
        runs = [] if self.is_causal else [span.rows for span in batch.spans]

        def norm(rows: Tensor, weight: Tensor) -> Tensor:
            run = partial(differentiable.rms_norm, rows, weight, self._eps)
            return self._live.normed(weight, run(), run)

        def attend(layer: int, block: Block, qkv: Tensor) -> Tensor:
            spec, rotary = block.spec, block.rotary
            *both, values = split_heads(qkv, spec)
            if rotary.query_norm is not None:
                run = partial(_normed_heads, both, rotary)
                both = list(self._live.normed(rotary.query_norm, run(), run).split([each.shape[1] for each in both], 1))
            both = [differentiable.affine(each, rotate_rows, partial(rotate_rows, sense=-1)) for each in both]
            named = zip(("q", "k", "value"), (*both, values), strict=True)
            heads = [visit(kind, layer, rows.flatten(1)).view_as(rows) for kind, rows in named]
            return differentiable.attention(heads, batch.spans, GatheredSpec.of(spec), context, runs).flatten(1)

        for layer, block in enumerate(self._blocks[first_layer:], first_layer):
            stream = visitor.visit(layer_site(layer), stream)
            qkv = block.qkv(visit("attn_in", layer, norm(stream, block.attention_norm)))
            update = visit("attn_out", layer, block.attention_out(visit("z", layer, attend(layer, block, qkv))))
            stream = visit("resid_mid", layer, stream + visit("attn_out_post", layer, update))
            rows = visit("mlp_in", layer, norm(stream, block.mlp_norm))
            update = block.down(visit("mlp_act", layer, block.gate_up(rows)))
            stream = stream + visit("mlp_out_post", layer, visit("mlp_out", layer, update))
        stream = visitor.visit(layer_site(self.num_layers), stream)
        return visitor.visit(layer_site(self.num_layers + 1), norm(stream, self._final_norm))

    def final_norm(self, rows: Tensor) -> Tensor:
        return self._add_rms_norm(rows.contiguous(), None, self._final_norm)

    def logits(self, final: Tensor) -> Tensor:
        return self._head(final).float()

    def greedy_logits(self, final: Tensor) -> Tensor:
        return self._head.product.greedy(final).float()

    def _attention(
        self, layer: int, qkv: Tensor, batch: PagedBatch, spec: AttentionSpec, rotary: Rotary | None
    ) -> Tensor:
        return self._kernels.attention(qkv, self._caches[layer], batch, spec, rotary)

    def _add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        normed = self._kernels.add_rms_norm(residual, update, weight, self._eps)
        if self._live.adapted is None:
            return normed
        return self._live.normed(weight, normed, partial(self._kernels.add_rms_norm, residual, None, weight, self._eps))


def _rotated(qkv: Tensor, cos_sin: Tensor, spec: AttentionSpec, rotary: Rotary) -> Tensor:
    rotate(qkv := qkv.clone(), cos_sin, spec, rotary)
    return qkv


def _qkv_widths(spec: AttentionSpec) -> list[int]:
    return [count * spec.head_dim for count in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)]


def _sites_of(blocks: list[Block], width: int) -> SiteTable:
    table = SiteTable(residual_sites(len(blocks), width), aliases={"hook_embed": 0})
    for layer, block in enumerate(blocks):
        spec = block.spec
        for kind in "resid_mid", "attn_in", "attn_out", "attn_out_post", "mlp_in", "mlp_out", "mlp_out_post":
            table.add(f"{kind}.{layer}", width)
        for kind in "q", "k", "value", "z":
            count = spec.num_heads if kind in ("q", "z") else spec.num_kv_heads
            table.add(f"{kind}.{layer}", count * spec.head_dim, count)
        table.add(f"mlp_act.{layer}", block.mlp_width)
        table.attention[layer] = AttentionLayout(f"k.{layer}", spec.scale, window=spec.window)
    table.sort(usual_place)
    return table


def _normed_heads(both: Sequence[Tensor], rotary: Rotary) -> Tensor:
    """Queries and then keys, as one tensor, since an adapter trades their two norms together."""
    norms = [each for each in (rotary.query_norm, rotary.key_norm) if each is not None]
    return torch.cat([differentiable.rms_norm(*pair, rotary.eps) for pair in zip(both, norms, strict=True)], dim=1)


def reruns_of(sites: SiteTable, num_layers: int) -> Reruns:
    """For our own code, where each block reads only the stream. Autograd holds a few copies of each of its sites."""
    num_values = sum(sites.widths.values()) // num_layers
    return Reruns(list(range(num_layers + 2)), row_bytes=3 * 4 * num_values)


def head_dim_of(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _window(config: PreTrainedConfig, layer: int) -> int | None:
    if config.model_type in {"qwen2", "qwen3"}:
        return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None
    return config.sliding_window if config.model_type == "mistral" else None


def load_block(config: PreTrainedConfig, parts: PartLoader, layer: int, cos_sin: Tensor, *, inputs: int = 0) -> Block:
    """`inputs` is the width that attention reads, if that isn't the stream's."""

    def norm(name: str, width: int) -> Tensor:
        return parts.norm([f"{name}.weight"], width)[0]

    hidden, inner, head_dim = config.hidden_size, config.intermediate_size, head_dim_of(config)
    spec = AttentionSpec(
        config.num_attention_heads, config.num_key_value_heads, head_dim, head_dim**-0.5, _window(config, layer)
    )
    qkv_widths = {f"self_attn.{name}_proj": width for name, width in zip("qkv", _qkv_widths(spec), strict=True)}
    biased = config.model_type in {"llama", "qwen3"} and config.attention_bias
    rotary = Rotary(cos_sin)
    if config.model_type == "qwen3":
        query_norm, key_norm = parts.norm(["self_attn.q_norm.weight", "self_attn.k_norm.weight"], head_dim)
        rotary = Rotary(cos_sin, query_norm, key_norm, config.rms_norm_eps)
    return Block(
        attention_norm=norm("input_layernorm", hidden),
        qkv=parts.linear(qkv_widths, inputs or hidden, biased=biased or config.model_type == "qwen2"),
        spec=spec,
        rotary=rotary,
        attention_out=parts.linear({"self_attn.o_proj": hidden}, spec.num_heads * head_dim, biased=biased),
        mlp_norm=norm("post_attention_layernorm", hidden),
        gate_up=parts.within("mlp.").product("gated", ["gate_proj", "up_proj"], inner, hidden),
        down=parts.within("mlp.").linear({"down_proj": hidden}, inner),
        mlp_width=inner,
    )
