"""Sesame's CSM: a Llama predicts each frame's first code, a depth decoder the others, and Mimi makes the sound."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni.media.prompter import Encoded
from omni.models.interface import Model
from omni.models.speech.causal_codec import mimi_codec
from omni.models.speech.depth import DepthDecoder
from omni.models.speech.speaker import FrameStep
from omni.models.speech.text_speaker import NO_FRAMES, Reading, Reference, TextSpeaker
from omni.options.sampling import suggested_sampling
from omni.options.speech import SpeechInfo
from omni.transport.messages import Options

_DEPTH = "depth_decoder_"  # begins its settings in generation_config.json


@dataclass(eq=False)
class _Reading(Reading):
    config: Any

    def take(self, frame: np.ndarray) -> int:
        self.frames.append(frame)
        is_end = frame == self.config.codebook_eos_token_id
        if not is_end.all():
            self.stream.frames.append(frame)
        return self.config.audio_eos_token_id if is_end[:-1].all() else self.config.audio_token_id


class Csm(TextSpeaker):
    class_name = "CsmForConditionalGeneration"

    def disguise(self, module: Any) -> None:
        super().disguise(module)
        self._mimi, self._depth_module = self.set_apart("codec_model"), self.set_apart("depth_decoder")
        table = module.embed_text_tokens
        self.pose_as_language_model(module.backbone_model, table, "lm_head", lambda ids: {"inputs_embeds": table(ids)})

    def complete(self, model: Model) -> Model:
        config, mimi, live, depth = self.config, self._mimi, self.own_weights(), self._depth_module.model
        self._num_codes: int = mimi.config.codebook_size  # the ids past these mean no sound
        heads = self._depth_module.codebooks_head._parameters.pop("weight")[..., : self._num_codes].mT
        self._table, self._project = depth.embed_tokens, live.linear(depth.inputs_embeds_projector.weight)
        self._depth = DepthDecoder(depth, "llama", [live.linear(each.contiguous()) for each in heads], live)
        own = {name.removeprefix(_DEPTH): value for name, value in self.settings.items() if name.startswith(_DEPTH)}
        self._depth_settings = suggested_sampling(own)
        self.codec = mimi_codec(
            mimi, lambda codes: mimi.decode(codes.mT).audio_values, live.kernels, config.num_codebooks
        )
        self.info = SpeechInfo(mimi.config.sampling_rate, self.codec.width, speakers=["0", "1"], invents_voices=True)
        self.stop_token_ids = frozenset([config.audio_eos_token_id])
        return super().complete(model)

    def script(self, text: str, reference: Reference | None, options: Options) -> Encoded:
        config, speaker = self.config, options.speaker or "0"
        turns = [] if reference is None else [(speaker, [reference.text, None])]
        marks = dict.fromkeys([config.audio_token_id, config.audio_eos_token_id], len(turns))
        token_ids, given, at = self.chat_tokens([*turns, (speaker, [text])], marks), NO_FRAMES, 0
        if reference is not None:  # its last frame is that of the token which ends it
            given, at = reference.frames, token_ids.index(config.audio_token_id)
            token_ids[at : at + 1] = [config.audio_token_id] * (len(given) - 1)
        return Encoded(token_ids, utterance=_Reading(len(token_ids), self.codec.open(), given, at, config))

    def frames_of(self, samples: np.ndarray) -> Tensor:
        inputs, count = self.encoder_input(samples, self._mimi), self.config.num_codebooks
        codes = self._mimi.encode(inputs, num_quantizers=count).audio_codes[0].T
        return torch.cat([codes, torch.full_like(codes[:1], self.config.codebook_eos_token_id)])

    def embed_frames(self, frames: Tensor) -> Tensor:
        return self.module.backbone_model.embed_tokens(frames[None])[0]

    def next_frames(self, step: FrameStep) -> np.ndarray:
        def embed(codes: Tensor, codebook: int) -> Tensor:
            return self._project(self._table(codes + codebook * self.config.vocab_size))

        def draw(logits: Tensor, codebook: int) -> Tensor:
            return step.draw.codes(logits, codebook, self._depth_settings)

        first = step.draw.codes(step.logits[:, : self._num_codes].contiguous(), 0)
        return self._depth.complete(self._project(step.states), first, embed, draw).cpu().numpy()
