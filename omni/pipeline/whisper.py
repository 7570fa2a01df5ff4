"""Whisper, one 30-second window at a time, so that windows of different requests share a batch."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from omni.checkpoint import Checkpoint
from omni.errors import LaunchError, RequestError

_FRAMES_PER_TIMESTAMP = 2


class Window(NamedTuple):
    features: torch.Tensor  # [mels, frames], from where the last window stopped to the recording's end
    language: str | None  # a token, such as "<|en|>"; None to detect it
    timestamps: bool  # a long recording needs them, to tell where its next window starts


class Heard(NamedTuple):
    text: str
    num_frames: int  # how far it got
    language: str | None


class Whisper:
    def __init__(self, name: str, device: str, dtype: str) -> None:
        checkpoint = Checkpoint.open(name)
        if (kind := checkpoint.config.get("model_type")) != "whisper":
            raise LaunchError(f"model {name!r} is of type {kind!r}: use a Whisper, such as openai/whisper-tiny")
        checkpoint.weight_files()
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        if dtype == "auto":
            dtype = "float32" if device == "cpu" else "float16"
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model: Any = transformers.WhisperForConditionalGeneration.from_pretrained(checkpoint.folder, dtype=dtype)
        self._model = model.to(device).eval()
        self._extractor = transformers.WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
        settings = model.generation_config
        self._languages: dict[str, int] = settings.lang_to_id if settings.is_multilingual else {}
        self._first_timestamp: int = settings.no_timestamps_token_id + 1
        self._end_of_text: int = self._tokenizer.eos_token_id
        self.window_frames: int = self._extractor.nb_max_frames
        self.sample_rate: int = self._extractor.sampling_rate

    def language_token(self, language: str | None) -> str | None:
        if language is None:
            return None
        token = f"<|{TO_LANGUAGE_CODE.get(language.lower(), language.lower())}|>"
        if token not in (self._languages or ["<|en|>"]):
            raise RequestError(f'language {language!r} is unknown to this model: use a code such as "en"')
        return token

    def features(self, samples: np.ndarray) -> torch.Tensor:
        """A short recording is padded with silence to one window."""
        padding = "longest" if len(samples) > self._extractor.n_samples else "max_length"
        batch = self._extractor(
            samples, sampling_rate=self.sample_rate, truncation=False, padding=padding, return_tensors="pt"
        )
        return batch.input_features[0]

    @torch.inference_mode()
    def hear(self, windows: Sequence[Window]) -> list[Heard]:
        heard: dict[int, Heard] = {}
        for timestamps in {window.timestamps for window in windows}:
            alike = {index: window for index, window in enumerate(windows) if window.timestamps == timestamps}
            heard.update(zip(alike, self._hear_alike(list(alike.values()), timestamps), strict=True))
        return [heard[index] for index in range(len(windows))]

    def _hear_alike(self, windows: Sequence[Window], timestamps: bool) -> list[Heard]:
        model, frames = self._model, self.window_frames
        cut = [window.features[:, :frames] for window in windows]
        features = torch.stack([torch.nn.functional.pad(each, (0, frames - each.shape[1])) for each in cut])
        encoded = model.get_encoder()(features.to(model.device, model.dtype))  # once, for detection and decoding
        languages = [window.language for window in windows]
        if self._languages and None in languages:
            detected = self._tokenizer.convert_ids_to_tokens(model.detect_language(encoder_outputs=encoded).tolist())
            languages = [given or found for given, found in zip(languages, detected, strict=True)]
        rows = model.generate(
            encoder_outputs=encoded,
            return_timestamps=timestamps,
            force_unique_generate_call=True,
            **({"language": languages, "task": "transcribe"} if self._languages else {}),
        )
        return [self._read(row, language) for row, language in zip(rows.tolist(), languages, strict=True)]

    def _read(self, row: list[int], language: str | None) -> Heard:
        first = self._first_timestamp
        tokens = [token for token in row if not self._end_of_text <= token < first]
        # Two timestamps in a row close a segment. Unless a lone one ends the window, speech ran past its edge:
        # the open segment is dropped, and the next window starts with it.
        closed = [index for index, pair in enumerate(pairwise(tokens)) if min(pair) >= first]
        num_frames = self.window_frames
        if closed and not tokens[-2] < first <= tokens[-1]:
            tokens = tokens[: closed[-1] + 1]
            num_frames = (tokens[-1] - first) * _FRAMES_PER_TIMESTAMP or num_frames
        return Heard(str(self._tokenizer.decode([token for token in tokens if token < first])), num_frames, language)
