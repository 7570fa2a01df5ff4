"""Higgs Audio v2: a Llama with a second MLP for sound, which predicts a code of every codebook at once.

Each codebook runs one position behind the one before it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from omni.kernels.callbacks import in_python
from omni.media.prompter import Encoded
from omni.models.interface import Model
from omni.models.speech.speaker import FrameStep
from omni.models.speech.text_speaker import NO_FRAMES, Reading, Reference, TextSpeaker
from omni.models.speech.windowed_codec import WindowedCodec
from omni.models.transformers.hooked import replace_forward
from omni.options.sampling import GREEDY_BELOW
from omni.options.speech import SpeechInfo
from omni.transport.messages import Options

# What it was trained to be told.
_OPENING = [("system", ["Generate audio following instruction."]), ("scene", ["Audio is recorded from a quiet room."])]
_TWINS = ("input_layernorm", "post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
_EDGES = "bos", "eos"
_PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


@dataclass(eq=False)
class _Reading(Reading):
    config: Any
    num_closing: int = 0  # frames since the first that held an end, that one included

    def take(self, frame: np.ndarray) -> int:
        config, count = self.config, len(frame)
        self.frames.append(frame)
        if (is_end := frame == config.audio_stream_eos_id).all():
            return config.eos_token_id
        if len(self.frames) > count:  # the first has no sound
            whole = np.diagonal(self.frames[-count:])
            self.stream.frames.append(whole.clip(0, config.audio_stream_bos_id - 1))
        self.num_closing += bool(self.num_closing or is_end.any())
        return config.audio_delay_token_id if self.num_closing else config.audio_token_id

    def recent(self, count: int) -> np.ndarray:
        return np.array([*self.given[-count:], *self.frames[-count:]][-count:]).reshape(-1, self.config.num_codebooks)


class Higgs(TextSpeaker):
    class_name = "HiggsAudioV2ForConditionalGeneration"
    spare_tensors = (r"^audio_decoder_proj\.",)  # its heads again, under their first names

    def disguise(self, module: Any) -> None:
        super().disguise(module)
        body = module.model
        self.pose_as_language_model(body, body.embed_tokens, "audio_lm_head", lambda ids: {"input_ids": ids})

    def hook(self) -> None:
        """Its own code splits the rows by kind, which leaves no site with a row for each position.

        So every row goes through the modules for sound, and each of those gives a row of text its twin's output.
        """
        body, self._is_text = self.module.model, None
        body.get_placeholder_mask = lambda token_ids, *_: in_python(self._note_kinds, token_ids)
        for block in body.layers:
            for name in _TWINS:
                replace_forward(block.get_submodule(f"audio_{name}"), partial(self._by_kind, block.get_submodule(name)))

    def complete(self, model: Model) -> Model:
        config, rate = self.config, self.processor.feature_extractor.sampling_rate
        self._tokenizer = self.processor.audio_tokenizer.to(self.live.kernels.device).eval()
        self.codec = WindowedCodec(self._tokenizer, self._tokenizer.acoustic_decoder, rate, config.num_codebooks)
        self.info = SpeechInfo(rate, self.codec.width, invents_voices=True)
        self.stop_token_ids = frozenset([config.eos_token_id])
        model.decoder.graph_safe &= not self.live.kernels.is_accelerator  # the host asks whether a step has text
        return super().complete(model)

    def script(self, text: str, reference: Reference | None, options: Options) -> Encoded:
        config, count = self.config, self.config.num_codebooks
        turns: list[Any] = [] if reference is None else [("user", [reference.text]), ("assistant", [None])]
        marks = {config.audio_token_id: len(turns) // 2, config.audio_delay_token_id: 0}
        token_ids, given, at = self.chat_tokens([*_OPENING, *turns, ("user", [text])], marks), NO_FRAMES, 0
        if reference is not None:
            given, at = reference.frames, token_ids.index(config.audio_token_id)
            closing = [config.audio_delay_token_id] * (count - 1)
            token_ids[at : at + 1] = [config.audio_token_id] * (len(given) - len(closing)) + closing
        return Encoded(token_ids, utterance=_Reading(len(token_ids), self.codec.open(), given, at, config))

    def frames_of(self, samples: np.ndarray) -> Tensor:
        codes = self._tokenizer.encode(self.encoder_input(samples, self._tokenizer, padding=False)).audio_codes
        start, end = (torch.full_like(codes[..., :1], getattr(self.config, f"audio_stream_{at}_id")) for at in _EDGES)
        return self.processor.build_delay_pattern(torch.cat([start, codes, end], dim=2))[0].T

    def embed_frames(self, frames: Tensor) -> Tensor:
        return self.module.model.embed_audio_tokens(frames)

    def next_frames(self, step: FrameStep) -> np.ndarray:
        config, codebooks = self.config, np.arange(self.config.num_codebooks)
        logits = step.logits.view(len(step.logits), len(codebooks), -1)
        frames = step.draw.codes(logits.clone(), 0).cpu().numpy()
        if (is_stuck := self._stuck(step, frames)).any():
            frames = np.where(is_stuck, step.draw.codes(logits, len(codebooks), _PLAIN).cpu().numpy(), frames)
        frames[codebooks >= [[len(each.frames)] for each in step.utterances]] = config.audio_stream_bos_id
        frames[codebooks < [[each.num_closing] for each in step.utterances]] = config.audio_stream_eos_id
        return frames

    def _stuck(self, step: FrameStep, frames: np.ndarray) -> np.ndarray:
        """The codes that came so often of late that the checkpoint wants them drawn again, with no cutoff."""
        window, most = (self.settings.get(f"ras_win_{name}") for name in ("len", "max_num_repeat"))
        if window is None or most is None:
            return np.zeros_like(frames, bool)
        pairs = zip(step.utterances, frames, strict=True)
        is_repeated = np.array([(each.recent(window) == frame).sum(axis=0) >= most for each, frame in pairs])
        is_drawn = step.draw.options["temperature"][:, None] >= GREEDY_BELOW
        return is_repeated & is_drawn & (frames < self.config.audio_stream_bos_id)

    def _note_kinds(self, token_ids: Tensor) -> None:
        is_text = (token_ids != self.config.audio_token_id) & (token_ids != self.config.audio_delay_token_id)
        self._is_text = is_text[..., None] if is_text.any() else None

    def _by_kind(self, twin: nn.Module, forward: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        in_python(self._write_text, twin, rows, output := forward(rows))
        return output

    def _write_text(self, twin: nn.Module, rows: Tensor, output: Tensor) -> None:
        if self._is_text is not None:
            output.copy_(torch.where(self._is_text, twin.forward(rows), output))
