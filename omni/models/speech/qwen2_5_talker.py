"""Qwen2.5-Omni's talker. It reads its thinker's whole prompt, and each frame is one code."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni.checkpoint import Checkpoint
from omni.models.config import UnsupportedError
from omni.models.interface import Model
from omni.models.speech.codec import NoCodec
from omni.models.speech.speaker import FrameStep
from omni.models.speech.talker import Cue, Script, Talker
from omni.models.transformers.pretrained import resolve_weights
from omni.models.transformers.products import replace_linears
from omni.options.speech import QWEN_SAMPLE_RATE, SpeechInfo
from scheduling.capture import FINAL

_SPEAKERS = "spk_dict.pt"


def read_speakers(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    checkpoint.fetch([_SPEAKERS])
    if not (checkpoint.folder / _SPEAKERS).is_file():
        raise UnsupportedError(f"it lacks {_SPEAKERS}, which holds its voices")
    return torch.load(checkpoint.folder / _SPEAKERS, "cpu", weights_only=True)


class Qwen25Talker(Talker):
    class_name = "Qwen2_5OmniTalkerForConditionalGeneration"

    def disguise(self, module: Any) -> None:
        """Its codes' embeddings are as wide as the thinker's rows, so a table of its own width stands in for them."""
        super().disguise(module)
        self._project = torch.nn.Sequential(self.set_apart("thinker_to_talker_proj"))
        self._codes = resolve_weights(module.model.embed_tokens)
        table = module.model.embed_tokens = torch.nn.Embedding.from_pretrained(self._project(self._codes.weight))
        self.pose_as_language_model(module.model, table, "codec_head", lambda ids: {"inputs_embeds": table(ids)})

    def complete(self, model: Model) -> Model:
        config, speakers = self.config, read_speakers(self.checkpoint)
        replace_linears(self._project, self.own_weights())
        markers = [config.tts_text_pad_token_id, config.tts_text_end_token_id]
        markers += [each["bos_token"] for each in speakers.values()]
        self.pad_row, self.end_row, *starts = self.thinker_rows(markers)
        self._start_rows = dict(zip(speakers, starts, strict=True))
        self.start_code, self.filler_code = config.tts_codec_start_token_id, config.tts_codec_mask_token_id
        self.stop_token_ids = frozenset([config.tts_codec_pad_token_id, config.tts_codec_end_token_id])
        codes, num_codes = np.arange(model.decoder.vocab_size), self.whole_config.token2wav_config.dit_config.num_embeds
        self._is_barred = self.upload((codes > num_codes) & ~np.isin(codes, list(self.stop_token_ids)))
        self.codec, self.code_width = NoCodec(1), config.embedding_size
        self.info = SpeechInfo(QWEN_SAMPLE_RATE, self.codec.width, speakers=list(speakers), thinker_layers=[0, FINAL])
        return super().complete(model)

    def script(self, token_ids: np.ndarray, speaker: str) -> Script:
        thinker, pad = self.whole_config.thinker_config, self.config.tts_codec_pad_token_id
        is_media = np.isin(token_ids, [thinker.audio_token_id, thinker.image_token_id, thinker.video_token_id])
        return Script(np.ones_like(is_media), is_media, [Cue(self._start_rows[speaker], pad)], [pad, self.start_code])

    def cue(self, embedding: np.ndarray, state: np.ndarray, is_media: bool) -> Cue:
        return Cue(state if is_media else state + embedding)

    def embed_codes(self, codes: Tensor) -> Tensor:
        return self._codes(codes)

    def embed_frames(self, frames: Tensor) -> Tensor:
        return self.embed_codes(frames[:, 0])

    def input_rows(self, cues: Sequence[Cue], thinkers: Tensor, own: Tensor) -> Tensor:
        return self._project(thinkers + own)

    def next_frames(self, step: FrameStep) -> np.ndarray:
        return step.draw.tokens(step.logits.masked_fill_(self._is_barred, -torch.inf))[:, None].cpu().numpy()
