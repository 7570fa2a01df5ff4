"""Kyutai's Pocket TTS: each frame is a latent, which a flow draws from the final state. Its one logit is the end's."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from safetensors.numpy import load_file
from torch import Tensor

from omni.media.prompter import Encoded
from omni.models.interface import Model
from omni.models.speech.causal_codec import mimi_codec
from omni.models.speech.speaker import FrameStep
from omni.models.speech.text_speaker import NO_FRAMES, Reading, Reference, TextSpeaker
from omni.models.transformers.products import replace_linears
from omni.options.speech import SpeechInfo
from omni.program.steer import Steer
from omni.transport.messages import Options

_DEFAULTS = {"num_flow_steps": 1, "eos_threshold": -4.0, "min_frames_before_eos": 6}
_DEFAULT_SPEAKER = "alba"
_TOKENS_A_SECOND, _SPARE_SECONDS = 3, 2  # of the slowest speech. Past that, it has missed its end
_SITES = {"keys": "k", "values": "value"}


@dataclass(eq=False)
class _Reading(Reading):
    config: Any
    statistics: tuple[np.ndarray, np.ndarray]  # the mean and the deviation of the codec's latents
    num_after_end: int
    last: int | None = None

    def take(self, frame: np.ndarray) -> int:
        self.frames.append(frame)
        self.stream.frames.append(frame * self.statistics[1] + self.statistics[0])
        return self.config.pad_token_id if len(self.frames) - 1 == self.last else self.config.audio_latent_token_id


class PocketTts(TextSpeaker):
    class_name = "PocketTTSForConditionalGeneration"
    refused_options = (*TextSpeaker.refused_options, "top_k", "top_p", "min_p")
    reads_reference_text = False

    def disguise(self, module: Any) -> None:
        super().disguise(module)
        self._flow, body = self.set_apart("flow_head"), module.model
        self.set_apart("loss_weighting")
        self.pose_as_language_model(body, body.embed_tokens, "eos_head", lambda ids: {"input_ids": ids})

    def complete(self, model: Model) -> Model:
        module, kernels = self.module, self.live.kernels
        replace_linears(self._flow, self.own_weights())
        self._settings = _DEFAULTS | {name: self.settings[name] for name in _DEFAULTS.keys() & self.settings.keys()}
        self._statistics = module.latent_mean.cpu().numpy(), module.latent_std.cpu().numpy()
        self._tokenizer = codec = self.processor.audio_tokenizer.to(kernels.device).eval()
        rate, width = codec.config.sampling_rate, self.config.latent_dim
        fade_in = np.linspace(0, 1, int(self.processor.fade_in_duration * rate), dtype=np.float32)
        self.codec = mimi_codec(codec, lambda latents: codec.decode(latents).audio_values, kernels, width, np.float32)
        self.codec.fade_in = fade_in
        self._voices = {path.stem: path for path in self.checkpoint.files_in("voices", ".safetensors")}
        speakers = sorted(self._voices, key=lambda name: (name != _DEFAULT_SPEAKER, name))
        self.info = SpeechInfo(rate, self.codec.width, speakers=speakers)
        self.stop_token_ids = frozenset([self.config.pad_token_id])
        return super().complete(model)

    def script(self, text: str, reference: Reference | None, options: Options) -> Encoded:
        config, processor, steers = self.config, self.processor, list[Steer]()
        marks = {config.audio_prompt_token_id: reference is not None, config.audio_latent_token_id: 0}
        turn = "user", [text] if reference is None else [None, text]
        token_ids = self.chat_tokens([turn], marks | {config.audio_bos_token_id: 1})
        words = processor.tokenizer.decode(token_ids, skip_special_tokens=True).split()
        if options.fit_max_tokens:
            seconds = (len(token_ids) - (1 if reference is None else 3)) / _TOKENS_A_SECOND + _SPARE_SECONDS
            options.max_tokens = min(options.max_tokens, math.ceil(seconds * config.frame_rate))
        if reference is None:
            steers = self._stored_voice(options.speaker)
            given, at, token_ids = NO_FRAMES, 0, [config.audio_prompt_token_id] * len(steers[0].positions) + token_ids
        else:
            given, at = reference.frames, token_ids.index(config.audio_prompt_token_id)
            token_ids[at : at + 1] = [config.audio_prompt_token_id] * len(given)
        is_short = len(words) <= processor.short_text_max_words
        num_after_end = processor.frames_after_eos_short_text if is_short else processor.frames_after_eos
        utterance = _Reading(len(token_ids), self.codec.open(), given, at, config, self._statistics, num_after_end)
        return Encoded(token_ids, utterance=utterance, steers=steers)

    def frames_of(self, samples: np.ndarray) -> Tensor:
        return self._tokenizer.encode(self.encoder_input(samples, self._tokenizer)).latents[0]

    def embed_given(self, frames: Tensor) -> Tensor:
        return self.module.model.audio_prompt_proj(frames.to(self.live.kernels.dtype))

    def embed_frames(self, frames: Tensor) -> Tensor:
        return self.module.model.embed_audio_latents(frames)

    def next_frames(self, step: FrameStep) -> np.ndarray:
        settings, deviations = self._settings, np.sqrt(step.draw.options["temperature"])
        noise = self.upload(step.draw.normal(self.config.latent_dim) * deviations[:, None]).to(step.states.dtype)
        latents = self.module.sample_latent(step.states, noise, settings["num_flow_steps"])
        for each, logit in zip(step.utterances, step.logits[:, 0].tolist(), strict=True):
            may_end = each.last is None and len(each.frames) >= settings["min_frames_before_eos"]
            if may_end and logit > settings["eos_threshold"]:
                each.last = len(each.frames) + each.num_after_end
        return latents.float().cpu().numpy()

    def _stored_voice(self, speaker: str | None) -> list[Steer]:
        """A checkpoint's voice is the keys and values of a prefix, which are written in place of a filler's."""
        if not self._voices:
            raise ValueError("this checkpoint has no voices of its own: give ref_audio")
        steers = []
        for name, heads in load_file(self._voices[speaker or self.info.speakers[0]]).items():
            _, block, kind = name.split(".")
            rows = heads[0].transpose(1, 0, 2).reshape(heads.shape[2], -1)
            steers.append(Steer(f"{_SITES[kind]}.{block}", rows, positions=list(range(len(rows))), mode="replace"))
        return sorted(steers, key=lambda each: str(each.layer))
