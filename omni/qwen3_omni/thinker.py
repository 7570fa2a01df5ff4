"""The thinker, as an ordinary model: a Qwen3 mixture of experts that reads sound and images."""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import (
    Qwen3OmniMoeAudioEncoder,
    Qwen3OmniMoeVisionEncoder,
)

from omni.checkpoint import Checkpoint
from omni.kernels.interface import Kernels
from omni.media.processor import Piece
from omni.models.config import UnsupportedError
from omni.models.experts import load_experts
from omni.models.interface import Model
from omni.models.modules import load_module
from omni.models.tuned import TunedDecoder
from omni.models.weights import ScopedWeights, Weights
from omni.qwen3_omni.processor import OmniProcessor


def load(
    checkpoint: Checkpoint, config: PreTrainedConfig, weights: Weights, kernels: Kernels, max_positions: int
) -> Model:
    thinker, weights = config.thinker_config, ScopedWeights(weights, {"": "thinker."})
    processor = OmniProcessor(checkpoint, thinker)
    decoder = TunedDecoder(as_qwen3(thinker.text_config), weights, kernels, max_positions, load_mlp=load_experts)
    return Model(decoder, media_encoder=_Encoders(thinker, weights, kernels), processor=processor)


def as_qwen3(text_config: PreTrainedConfig) -> PreTrainedConfig:
    """But for its experts and its multimodal RoPE, this language model is a Qwen3."""
    config: Any = deepcopy(text_config)
    config.model_type = "qwen3"
    config.layer_types = ["full_attention"] * config.num_hidden_layers
    config.tie_word_embeddings = False
    config.rope_parameters.setdefault("mrope_section", [24, 20, 20])
    if config.mlp_only_layers or config.decoder_sparse_step != 1 or not TunedDecoder.supports(config):
        raise UnsupportedError("it has dense layers, an activation or a RoPE that the published model lacks")
    return config


class _Encoders:
    def __init__(self, config: PreTrainedConfig, weights: Weights, kernels: Kernels) -> None:
        self._vision = load_module(
            Qwen3OmniMoeVisionEncoder, config.vision_config, ScopedWeights(weights, {"": "visual."}), kernels
        )
        self._audio = load_module(
            Qwen3OmniMoeAudioEncoder, config.audio_config, ScopedWeights(weights, {"": "audio_tower."}), kernels
        )
        self._device = kernels.device
        self._merge: int = config.vision_config.spatial_merge_size
        self._chunk_frames: int = 2 * config.audio_config.n_window

    def encode(self, pieces: Sequence[Piece]) -> list[Tensor]:
        # The audio tower pads every chunk to the batch's longest, and its convolutions see the padding. So a sound
        # that is shorter than a chunk goes only with others of its length, or its rows would depend on its company.
        batches: dict[int | None, list[int]] = defaultdict(list)
        for index, piece in enumerate(pieces):
            batches[min(len(piece.features), self._chunk_frames) if piece.kind == "audio" else None].append(index)
        encoded: dict[int, Tensor] = {}
        for indices in batches.values():
            batch = [pieces[index] for index in indices]
            features = torch.from_numpy(np.concatenate([piece.features for piece in batch])).to(self._device)
            layers = self._hear(features, batch) if batch[0].kind == "audio" else self._see(features, batch)
            encoded.update(zip(indices, layers.split([piece.num_rows for piece in batch], dim=1), strict=True))
        return [encoded[index] for index in range(len(pieces))]

    def _hear(self, frames: Tensor, sounds: list[Piece]) -> Tensor:
        lengths = torch.tensor([len(sound.features) for sound in sounds], device=self._device)
        return self._audio(frames.T, feature_lens=lengths).last_hidden_state[None]

    def _see(self, patches: Tensor, images: list[Piece]) -> Tensor:
        grids = [[1, *(side * self._merge for side in image.grid or ())] for image in images]
        output = self._vision(patches, grid_thw=torch.tensor(grids, device=self._device))
        return torch.stack([output.pooler_output, *output.deepstack_features])
