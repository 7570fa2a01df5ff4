"""An EAGLE-3 draft model in speculators' format, on the same kernels and pages as the model that it guesses for."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from omni.checkpoint import Checkpoint
from omni.kernels.interface import KVCache, PagedBatch
from omni.models.config import UnsupportedError, refusing
from omni.models.interface import Model
from omni.models.live_weights import LiveWeights
from omni.models.tuned.decoder import TunedDecoder, head_dim_of, load_block
from omni.models.tuned.parts import PartLoader
from omni.models.tuned.rotary import rope_table
from omni.models.weights import StoredWeights

# Neither these nor the keys that transformers gives every config bear on a draft's logits.
_HARMLESS_KEYS = {
    *("speculators_model_type", "speculators_version", "speculators_config", "embed_requires_grad", "auto_map"),
    *("has_no_defaults_at_init", "base_model_ep_plan", "torch_dtype", "tie_word_embeddings", "use_cache"),
    "quantization_config",  # read with the weights
}
# What only training reads. `t2d` is the inverse of `d2t`, and with the whole vocabulary neither has any effect.
_TRAINING_TENSORS = {"t2d", "d2t", "verifier_norm.weight", "verifier_lm_head.weight"}


class _Settings(msgspec.Struct):
    """With speculators' defaults."""

    transformer_layer_config: dict[str, Any]
    draft_vocab_size: int = 32_000
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    target_hidden_size: int | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


def _read_settings(saved: dict[str, Any]) -> tuple[_Settings, PreTrainedConfig]:
    """The draft's own, and its layers'."""
    known = {*_Settings.__struct_fields__, *_HARMLESS_KEYS, *PreTrainedConfig().to_dict()}
    if unknown := sorted(key for key in saved.keys() - known if saved[key]):  # speculators lists what is off too
        raise UnsupportedError(f"its config.json sets {', '.join(unknown)}, which isn't followed here")
    settings = msgspec.convert(saved, _Settings)
    if settings.fc_norm and settings.norm_before_fc:
        raise UnsupportedError("it sets both fc_norm and norm_before_fc, and speculators allows only one")
    config = AutoConfig.for_model(**{"model_type": "qwen3"} | settings.transformer_layer_config)
    if config.model_type not in ("llama", "qwen3") or not TunedDecoder.supports(config):
        raise UnsupportedError(
            f"its layers are of the type {config.model_type}, and only those of a plain Llama or Qwen3 run as a draft"
        )
    return settings, config


class Eagle3:
    def __init__(self, checkpoint: Checkpoint, target: Model) -> None:
        with refusing(checkpoint, "loading it as a draft"):
            self._load(checkpoint, target)

    def _load(self, checkpoint: Checkpoint, target: Model) -> None:
        settings, config = _read_settings(checkpoint.config)
        decoder, kernels = target.decoder, target.weights.kernels
        depth, width = decoder.num_layers, config.hidden_size
        if settings.target_hidden_size not in (None, width):
            raise UnsupportedError(f"its target_hidden_size is {settings.target_hidden_size}, and not its own {width}")
        self.target_layers: list[int] = settings.eagle_aux_hidden_state_layer_ids or [2, depth // 2, depth - 3]
        fits = (width, config.vocab_size) == (decoder.hidden_size, decoder.vocab_size)
        if not fits or not 0 <= min(self.target_layers) <= max(self.target_layers) <= depth:
            raise UnsupportedError(
                f"it reads layers {self.target_layers} of width {width}, with {config.vocab_size} tokens, and this "
                f"model has layers 0 to {depth} of width {decoder.hidden_size}, with {decoder.vocab_size}"
            )
        stored = StoredWeights(checkpoint, kernels.device)
        parts, count = PartLoader(stored, LiveWeights(kernels, target.weights.rounding)), len(self.target_layers)
        self.hidden_size, self._kernels, self._eps = width, kernels, config.rms_norm_eps
        self._norms_residual, self._norms_output = settings.norm_before_residual, settings.norm_output
        self._layer_norms = [parts.vector(f"fc_norm.{at}.weight", width) for at in range(count) if settings.fc_norm]
        self._input_norm = parts.vector("input_norm.weight", count * width) if settings.norm_before_fc else None
        self._fuse = parts.linear({"fc": width}, count * width)
        self._embed: Callable[[Tensor], Tensor] = decoder.embed
        if "embed_tokens.weight" in parts:
            self._embed = parts.product("table", ["embed_tokens"], config.vocab_size, width).product.weight_rows
        self._hidden_norm = parts.vector("layers.0.hidden_norm.weight", width)
        self._final_norm = parts.vector("norm.weight", width)
        num_tokens = settings.draft_vocab_size
        self._head = parts.product("head", ["lm_head"], num_tokens, width).product
        self._target_ids = torch.arange(num_tokens, device=kernels.device)
        if num_tokens != config.vocab_size:  # the file has how far each of its tokens is from the model's
            self._target_ids += stored.read("d2t", num_tokens)
            if self._target_ids.min() < 0 or self._target_ids.max() >= config.vocab_size:
                raise UnsupportedError(f"its tensor d2t leads outside the model's {config.vocab_size} tokens")
        cos_sin = rope_table(config, head_dim_of(config), decoder.max_positions).to(kernels.device)
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        self._blocks = []
        for layer, kind in enumerate(kinds):
            inputs = width if layer else 2 * width  # the first reads a token's embedding beside its state
            block = load_block(config, parts.within(f"layers.{layer}."), layer, cos_sin, inputs=inputs)
            window = config.sliding_window if kind == "sliding_attention" else None
            self._blocks.append(block._replace(spec=replace(block.spec, window=window)))
        stored.check_all_read(_TRAINING_TENSORS.__contains__)
        self._caches: list[KVCache] = []
        kv_width = 2 * config.num_key_value_heads * head_dim_of(config)
        self.kv_bytes_per_token: int = len(kinds) * kv_width * kernels.kv_dtype.itemsize

    def allocate_cache(self, num_blocks: int) -> None:
        self._caches = []  # free the old pages first
        self._caches = [self._kernels.allocate_cache(num_blocks, block.spec) for block in self._blocks]
        for pages in (pages for cache in self._caches for pages in cache):
            pages.zero_()  # a prompt's last row has no next token, and so leaves a gap in a cached block

    def fuse(self, layers: Tensor) -> Tensor:
        """From the model's `[layers, rows, width]` to the states that the draft starts from."""
        each = [self._normed(*pair) for pair in zip(layers, self._layer_norms, strict=False)] or list(layers)
        joined = torch.cat(each, dim=1)
        return self._fuse(joined if self._input_norm is None else self._normed(joined, self._input_norm))

    def forward(self, token_ids: Tensor, states: Tensor, batch: PagedBatch, wanted: Tensor | None = None) -> Tensor:
        """Caches every row, and gives the next states of the `wanted` ones. It may overwrite `states`."""
        normed = self._normed(states, self._hidden_norm)
        residual, update = normed if self._norms_residual else states, None
        rows = torch.cat([self._normed(self._embed(token_ids), self._blocks[0].attention_norm), normed], dim=1)
        for block, cache in zip(self._blocks, self._caches, strict=True):
            if update is not None:
                rows = self._kernels.add_rms_norm(residual, update, block.attention_norm, self._eps)
            attended = self._kernels.attention(block.qkv(rows), cache, batch, block.spec, block.rotary)
            if wanted is not None and block is self._blocks[-1]:
                attended, residual = attended[wanted], residual[wanted]
                if not len(wanted):
                    return residual
            rows = self._kernels.add_rms_norm(residual, block.attention_out(attended), block.mlp_norm, self._eps)
            update = block.down(block.gate_up(rows))
        final = self._kernels.add_rms_norm(residual, update, self._final_norm, self._eps)
        return final if self._norms_output else residual

    def logits(self, states: Tensor) -> Tensor:
        return self._head(self._head_input(states))

    def likeliest(self, states: Tensor) -> Tensor:
        """As the model's token ids."""
        return self._target_ids[self._head.greedy(self._head_input(states)).argmax(dim=1)]

    def _head_input(self, states: Tensor) -> Tensor:
        return states if self._norms_output else self._normed(states, self._final_norm)

    def _normed(self, rows: Tensor, weight: Tensor) -> Tensor:
        return self._kernels.add_rms_norm(rows.contiguous(), None, weight, self._eps)
