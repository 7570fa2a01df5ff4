"""Whisper as an encoder-decoder whose source is the spectrum of one window of sound."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from omni.models.config import UnsupportedError
from omni.models.interface import Model
from omni.models.speech.whisper_prompts import WhisperPrompter
from omni.models.transformers.encoder_decoder import EncoderDecoder
from omni.models.transformers.family import Family
from omni.models.transformers.hooked import replace_forward

_FRAMES_A_POSITION = 2
_TRIAL_SOUNDS = 128


class Whisper(Family):
    class_name = "WhisperForConditionalGeneration"

    def disguise(self, module: Any) -> None:
        """Its encoder gets a table of made-up sounds, so that a trial's source can be a few token ids."""
        super().disguise(module)
        encoder, width = module.get_encoder(), _FRAMES_A_POSITION * self.config.num_mel_bins
        sounds = torch.rand(_TRIAL_SOUNDS, width, generator=torch.Generator().manual_seed(0))
        table = nn.Embedding.from_pretrained(sounds.to(module.device, module.dtype))
        encoder.get_input_embeddings = lambda: table
        replace_forward(encoder, partial(self._run_encoder, encoder))
        self._num_positions: int = self.config.max_source_positions

    def complete(self, model: Model) -> Model:
        assert isinstance(model.decoder, EncoderDecoder) and model.encoder is not None
        if not self.checkpoint.has_processor:
            raise UnsupportedError("it has no preprocessor_config.json, which says how to make a sound's spectrum")
        width = _FRAMES_A_POSITION * self.config.num_mel_bins
        encoder = msgspec.structs.replace(model.encoder, max_positions=self._num_positions, num_features=width)
        prompter = WhisperPrompter(self.checkpoint, encoder, self.config.max_target_positions)
        if heads := getattr(prompter.settings, "alignment_heads", None):
            model.decoder.offer_alignment(heads, self._num_positions)
        return model._replace(encoder=encoder, prompter=prompter, transcription=prompter.info)

    def _run_encoder(self, encoder: Any, forward: Callable[..., Any], input_ids: Tensor, **options: Any) -> Any:
        # It insists on the length that these two state.
        encoder.config.max_source_positions = encoder.embed_positions.num_embeddings = input_ids.shape[1]
        frames = encoder.get_input_embeddings()(input_ids).reshape(1, -1, self.config.num_mel_bins)
        return forward(frames.transpose(1, 2), **options)
