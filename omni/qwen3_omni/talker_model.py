"""The talker on the tuned decoder, and transformers' code predictor after it."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import (
    Qwen3OmniMoeTalkerCodePredictorModelForConditionalGeneration as CodePredictor,
)

from omni.kernels.interface import Linear, PagedBatch
from omni.models.config import UnsupportedError
from omni.models.interface import NoVisitor, with_media
from omni.models.transformers.products import load_module
from omni.models.tuned.decoder import TunedDecoder
from omni.models.tuned.experts import Mlp, load_experts, load_gated_mlp
from omni.models.tuned.parts import PartLoader
from omni.program.computation import NO_TOKEN
from omni.qwen3_omni.speech_parts import SpeechParts, run_cached
from omni.qwen3_omni.talker_script import Cue, Markers
from omni.runner.torch_device import TorchDevice

_RENAMED = {"model.embed_tokens.": "talker.model.codec_embedding.", "lm_head.": "talker.codec_head.", "": "talker."}


class TalkerModel:
    def __init__(self, parts: SpeechParts, num_blocks: int, max_positions: int) -> None:
        self.config = config = parts.config
        talker, thinker, kernels = config.talker_config, config.thinker_config.text_config, parts.kernels
        self.transfers = TorchDevice(kernels.device)
        self._dtype = kernels.dtype

        table = parts.within("thinker.").source("model.embed_tokens.weight", thinker.vocab_size, thinker.hidden_size)
        marker_ids = [config.tts_pad_token_id, config.tts_bos_token_id, config.tts_eos_token_id]
        self.markers = Markers(*table.tensor[marker_ids].float().cpu().numpy())
        del table

        own = parts.within("talker.")
        self._text_projection = _load_projection(talker, own.within("text_projection."))
        self._media_projection = _load_projection(talker, own.within("hidden_projection."))
        renamed = replace(own, prefixes=_RENAMED)
        self._decoder = TunedDecoder(_as_qwen3(talker.text_config), renamed, max_positions, _load_mlp)
        self._decoder.allocate_cache(num_blocks)
        self._predictor: Any = load_module(CodePredictor, talker.code_predictor_config, own.within("code_predictor."))
        parts.check_all_read("talker.")

        self.start_row = self._decoder.embed(self.transfers.indices([talker.codec_bos_id]))[0]
        self.end_code: int = talker.codec_eos_token_id
        # Past the codebook lie control tokens and speakers, of which only the end of speech may be picked.
        codes = torch.arange(self._decoder.vocab_size, device=kernels.device)
        self._is_barred = (codes >= config.code2wav_config.codebook_size) & (codes != self.end_code)

    def embed(self, cues: Sequence[Cue]) -> Tensor:
        indices = self.transfers.indices
        sources = self.transfers.upload(np.stack([cue.row for cue in cues], dtype=np.float32)).to(self._dtype)
        rows = self._text_projection(sources)
        if media := [index for index, cue in enumerate(cues) if cue.is_media]:
            rows[indices(media)] = self._media_projection(sources[indices(media)])
        if coded := [index for index, cue in enumerate(cues) if cue.codec_id != NO_TOKEN]:
            rows[indices(coded)] += self._decoder.embed(indices([cues[index].codec_id for index in coded]))
        return rows

    def forward(self, rows: Tensor, coordinates: np.ndarray | None, batch: PagedBatch) -> Tensor:
        """The final normed states. `coordinates` are multimodal RoPE's, if they differ from the positions."""
        if coordinates is not None:
            batch = with_media(batch, coordinates=self.transfers.upload(coordinates))
        return self._decoder.forward(rows, batch, NoVisitor())

    def first_code_logits(self, states: Tensor) -> Tensor:
        return self._decoder.logits(states).masked_fill_(self._is_barred, -torch.inf)

    def complete_frames(
        self, states: Tensor, first_codes: Tensor, pick: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The frames `[rows, code groups]`, and the sum of each one's embeddings. `pick` turns logits into codes."""
        predictor = self._predictor
        codes, embeddings = [first_codes], [self._decoder.embed(first_codes)]
        inputs = torch.stack([states, embeddings[0]], dim=1)
        cache = DynamicCache(config=predictor.config)
        for head, table in zip(predictor.lm_head, predictor.model.codec_embedding, strict=True):
            codes.append(pick(head(run_cached(predictor.model, cache, inputs)[:, -1]).float()))
            embeddings.append(table(codes[-1]))
            inputs = embeddings[-1][:, None]
        return torch.stack(codes, dim=1), torch.stack(embeddings, dim=1).sum(dim=1)


def _as_qwen3(text_config: PreTrainedConfig) -> PreTrainedConfig:
    """But for its experts and its multimodal RoPE, this language model is a Qwen3."""
    config: Any = deepcopy(text_config)
    config.model_type = "qwen3"
    config.layer_types = ["full_attention"] * config.num_hidden_layers
    config.tie_word_embeddings = False
    config.rope_parameters.setdefault("mrope_section", [24, 20, 20])
    if config.mlp_only_layers or config.decoder_sparse_step != 1 or not TunedDecoder.supports(config):
        raise UnsupportedError("it has dense layers, an activation or a RoPE that the published model lacks")
    return config


def _load_projection(talker: PreTrainedConfig, parts: PartLoader) -> Linear:
    """From the thinker's width to the talker's."""
    inner = talker.text_config.intermediate_size
    first = parts.linear({"linear_fc1": inner}, talker.thinker_hidden_size, biased=True)
    second = parts.linear({"linear_fc2": talker.text_config.hidden_size}, inner, biased=True)
    return lambda rows: second(F.silu(first(rows)))


def _load_mlp(config: PreTrainedConfig, parts: PartLoader) -> Mlp:
    """Routed experts, and a gated one that every row goes through."""
    hidden, inner = config.hidden_size, config.shared_expert_intermediate_size
    routed = load_experts(config, parts)
    shared = load_gated_mlp(parts.within("shared_expert."), hidden, inner)
    gate = parts.linear({"shared_expert_gate": 1}, hidden)
    return routed._replace(
        second=lambda rows, logits: routed.second(rows, logits).addcmul_(gate(rows).sigmoid_(), shared.run(rows))
    )
