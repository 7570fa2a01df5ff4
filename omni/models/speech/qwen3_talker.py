"""Qwen3-Omni's talker. Its prompt is the user's turns, and a code predictor fills in each frame."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

from omni.checkpoint import Checkpoint
from omni.models.interface import Model
from omni.models.speech.codec import NoCodec
from omni.models.speech.depth import DepthDecoder
from omni.models.speech.speaker import FrameStep
from omni.models.speech.talker import Cue, Script, Talker
from omni.models.transformers.products import replace_linears
from omni.options.speech import QWEN_SAMPLE_RATE, SpeechInfo
from omni.program.computation import NO_TOKEN

_HEADER_LENGTH = 3  # <|im_start|>, "assistant" and a newline
_LATER_CODES = {"temperature": 1, "top_k": 50, "top_p": 0.8, "min_p": 0}  # the model's own code fixes these


class Qwen3Talker(Talker):
    class_name = "Qwen3OmniMoeTalkerForConditionalGeneration"

    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        super().__init__(checkpoint, config)
        # Its experts are stored one by one, and transformers joins them only when it loads the whole model.
        joining = get_checkpoint_conversion_mapping(config.model_type)
        register_checkpoint_conversion_mapping(self.class_name, joining, overwrite=True)

    def disguise(self, module: Any) -> None:
        super().disguise(module)
        self._predictor = self.set_apart("code_predictor")
        self._project_text, self._project_media = self.set_apart("text_projection"), self.set_apart("hidden_projection")
        table = module.model.codec_embedding
        self.pose_as_language_model(module.model, table, "codec_head", lambda ids: {"inputs_embeds": table(ids)})

    def complete(self, model: Model) -> Model:
        whole, config, live, predictor = self.whole_config, self.config, self.own_weights(), self._predictor
        for part in self._project_text, self._project_media, predictor.lm_head:
            replace_linears(part, live)
        self._depth = DepthDecoder(predictor.model, "qwen3", list(predictor.lm_head), live)
        markers = [whole.tts_pad_token_id, whole.tts_bos_token_id, whole.tts_eos_token_id]
        self.pad_row, self._start_row, self.end_row = self.thinker_rows(markers)
        self.start_code, self.stop_token_ids = config.codec_bos_id, frozenset([config.codec_eos_token_id])
        # Past the codebook lie control tokens and speakers, of which only the end of speech may be picked.
        codes, num_codes = np.arange(model.decoder.vocab_size), whole.code2wav_config.codebook_size
        self._is_barred = self.upload((codes >= num_codes) & (codes != config.codec_eos_token_id))
        self.codec, self.code_width = NoCodec(config.num_code_groups), model.decoder.hidden_size
        layers = [0, config.accept_hidden_layer]
        self.info = SpeechInfo(QWEN_SAMPLE_RATE, self.codec.width, list(config.speaker_id), thinker_layers=layers)
        return super().complete(model)

    def script(self, token_ids: np.ndarray, speaker: str) -> Script:
        whole, config, thinker = self.whole_config, self.config, self.whole_config.thinker_config
        turn_starts = np.flatnonzero(token_ids[:-1] == whole.im_start_token_id)
        if not turn_starts.size or token_ids[turn_starts[-1] + 1] != whole.assistant_token_id:
            raise ValueError(
                "the talker speaks an assistant's turn, and this prompt doesn't end in one: "
                "send chat messages with the generation prompt, or ask for text only"
            )
        is_read, is_media = np.zeros((2, turn_starts[-1] + _HEADER_LENGTH), bool)
        for start, end in pairwise(turn_starts):
            is_read[start:end] = token_ids[start + 1] == whole.user_token_id
        is_read[-_HEADER_LENGTH:] = True
        media_ids = [thinker.audio_token_id, thinker.image_token_id, thinker.video_token_id]
        is_media[: turn_starts[-1]] = np.isin(token_ids[: turn_starts[-1]], media_ids)
        controls = config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id
        preamble = [Cue(self.pad_row, each) for each in (*controls, config.speaker_id[speaker])]
        preamble.append(Cue(self._start_row, config.codec_pad_id))
        return Script(is_read, is_media, preamble, [NO_TOKEN] * (len(preamble) + 1))

    def cue(self, embedding: np.ndarray, state: np.ndarray, is_media: bool) -> Cue:
        return Cue(state if is_media else embedding, is_media=is_media)

    def embed_frames(self, frames: Tensor) -> Tensor:
        return torch.stack([self._embed(codes, group) for group, codes in enumerate(frames.T)], dim=1).sum(dim=1)

    def input_rows(self, cues: Sequence[Cue], thinkers: Tensor, own: Tensor) -> Tensor:
        rows: Tensor = self._project_text(thinkers)
        if media := [index for index, cue in enumerate(cues) if cue.is_media]:
            rows[self.upload(media)] = self._project_media(thinkers[self.upload(media)])
        return rows + own

    def next_frames(self, step: FrameStep) -> np.ndarray:
        def draw(logits: Tensor, group: int) -> Tensor:
            return step.draw.codes(logits, group, _LATER_CODES)

        first = step.draw.tokens(step.logits.masked_fill_(self._is_barred, -torch.inf))
        return self._depth.complete(step.states, first, self._embed, draw).cpu().numpy()

    def _embed(self, codes: Tensor, group: int) -> Tensor:
        return self._predictor.model.codec_embedding[group - 1](codes) if group else self.embed_codes(codes)
