"""Whisper, one 30-second window at a time, so that windows of different requests share a batch."""

import reprlib
import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from omni.checkpoint import Checkpoint
from omni.errors import LaunchError, RequestError, reraising

_FRAMES_PER_TIMESTAMP = 2
_OVERLAP_FRAMES = 2  # a frame's spectrum reaches this far to each side
_FEATURE_RANGE = 2.0  # features further than this below a recording's loudest are raised to it


class Decoding(NamedTuple):
    """Windows that agree on these are decoded together."""

    timestamps: bool  # a long recording needs them, to tell where its next window starts
    prompt_ids: tuple[int, ...] = ()
    temperature: float = 0.0


class Window(NamedTuple):
    features: torch.Tensor  # [mels, frames], from where the last window stopped to the recording's end
    language: str | None  # a token, such as "<|en|>"; None to detect it
    decoding: Decoding
    scored: bool


class Segment(NamedTuple):
    text: str
    tokens: list[int]
    start_frame: int
    end_frame: int


class Heard(NamedTuple):
    text: str
    segments: list[Segment]
    num_frames: int  # how far it got
    language: str | None
    scores: dict[str, float]  # of the whole window, under the names that OpenAI gives them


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
        # Weights on a mapped file would change with it.
        loaded: Any = transformers.WhisperForConditionalGeneration.from_pretrained(
            checkpoint.folder, dtype=dtype, disable_mmap=True, output_loading_info=True
        )
        model, report = loaded
        if report["missing_keys"]:  # transformers fills those with random numbers, and only warns
            raise LaunchError(f"model {name!r} lacks the tensor {min(report['missing_keys'])}: fetch it again")
        if report["unexpected_keys"]:
            raise LaunchError(
                f"model {name!r} holds the tensor {min(report['unexpected_keys'])}, which Whisper has no use for"
            )
        self._model = model.to(device).eval()
        self._extractor = transformers.WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
        settings = model.generation_config
        self._languages: dict[str, int] = settings.lang_to_id if settings.is_multilingual else {}
        self._first_timestamp: int = settings.no_timestamps_token_id + 1
        self._end_of_text: int = self._tokenizer.eos_token_id
        self._start_of_transcript: int = settings.decoder_start_token_id
        self._no_speech: int = settings.no_timestamps_token_id - 1
        self._max_prompt_tokens: int = model.config.max_target_positions // 2 - 1
        self.frame_samples: int = self._extractor.hop_length
        self.window_frames: int = self._extractor.nb_max_frames
        self.sample_rate: int = self._extractor.sampling_rate

    def language_token(self, language: str | None) -> str | None:
        if language is None:
            return None
        token = f"<|{TO_LANGUAGE_CODE.get(language.lower(), language.lower())}|>"
        if token not in (self._languages or ["<|en|>"]):
            raise RequestError(f'language {reprlib.repr(language)} is unknown to this model: use a code such as "en"')
        return token

    def language_name(self, token: str | None) -> str:
        """Empty if none was given or heard."""
        return LANGUAGES.get((token or "").strip("<|>"), "") if self._languages else "english"

    def prompt_ids(self, prompt: str) -> tuple[int, ...]:
        """As in OpenAI's Whisper, only a long prompt's end is read: the transcript needs the rest of the context."""
        if not prompt.strip():
            return ()
        with reraising(ValueError, RequestError, "the prompt must be plain text"):
            marker, *token_ids = self._tokenizer.get_prompt_ids(prompt).tolist()
        return marker, *token_ids[-self._max_prompt_tokens :]

    def features(self, samples: np.ndarray) -> torch.Tensor:
        """A short recording is padded with silence to one window."""
        if len(samples) <= self._extractor.n_samples:
            return self._extract(samples, "max_length")
        # A window at a time, since the spectrum of a whole hour would take a gigabyte.
        size, hop = self.window_frames, self.frame_samples
        features = torch.empty(self._extractor.feature_size, len(samples) // hop)
        for start in range(0, features.shape[1], size):
            lead = min(start, _OVERLAP_FRAMES)
            piece = samples[(start - lead) * hop : (start + size + _OVERLAP_FRAMES) * hop]
            features[:, start : start + size] = self._extract(piece, "longest")[:, lead : lead + size]
        return features.clamp_(min=features.max() - _FEATURE_RANGE)

    @torch.inference_mode()
    def hear(self, windows: Sequence[Window]) -> list[Heard]:
        heard: dict[int, Heard] = {}
        for decoding in {window.decoding for window in windows}:
            alike = {index: window for index, window in enumerate(windows) if window.decoding == decoding}
            heard.update(zip(alike, self._hear_alike(list(alike.values()), decoding), strict=True))
        return [heard[index] for index in range(len(windows))]

    def _extract(self, samples: np.ndarray, padding: str) -> torch.Tensor:
        batch = self._extractor(
            samples, sampling_rate=self.sample_rate, truncation=False, padding=padding, return_tensors="pt"
        )
        return batch.input_features[0]

    def _hear_alike(self, windows: Sequence[Window], decoding: Decoding) -> Iterator[Heard]:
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
            return_timestamps=decoding.timestamps,
            prompt_ids=torch.tensor(decoding.prompt_ids, device=model.device) if decoding.prompt_ids else None,
            temperature=decoding.temperature or None,
            force_unique_generate_call=True,
            **({"language": languages, "task": "transcribe"} if self._languages else {}),
        )
        for window, language, row, states in zip(windows, languages, rows, encoded.last_hidden_state, strict=True):
            start = row.tolist().index(self._start_of_transcript)  # past the prompt
            tokens, num_frames = self._finished(row[start:].tolist())
            text = self._text(tokens)
            scores = self._scores(row, start, states, text) if window.scored else {}
            yield Heard(text, list(self._segments(tokens)), num_frames, language, scores)

    def _finished(self, row: list[int]) -> tuple[list[int], int]:
        """The words and timestamps to keep, and the frames that they cover."""
        first = self._first_timestamp
        tokens = [token for token in row if not self._end_of_text <= token < first]
        # Two timestamps in a row close a segment. Unless a lone one ends the window, speech ran past its edge:
        # the open segment is dropped, and the next window starts with it.
        closed = [index for index, pair in enumerate(pairwise(tokens)) if min(pair) >= first]
        if closed and not tokens[-2] < first <= tokens[-1]:
            return tokens[: closed[-1] + 1], self._frame(tokens[closed[-1]]) or self.window_frames
        return tokens, self.window_frames

    def _segments(self, tokens: list[int]) -> Iterator[Segment]:
        start, words = 0, []
        for token in tokens:
            if token < self._first_timestamp:
                words.append(token)
                continue
            if words:
                yield Segment(self._text(words), words, start, self._frame(token))
            start, words = self._frame(token), []
        if words:
            yield Segment(self._text(words), words, start, self.window_frames)

    def _scores(self, row: torch.Tensor, start: int, states: torch.Tensor, text: str) -> dict[str, float]:
        logits = self._model(encoder_outputs=(states[None],), decoder_input_ids=row[None, :-1], use_cache=False).logits
        logprobs, tokens = logits[0, start:].float().log_softmax(-1), row[start + 1 :]
        is_chosen = (tokens < self._end_of_text) | (tokens >= self._first_timestamp)
        is_chosen |= (tokens == self._end_of_text).cumsum(0) == 1  # the others are the batch's padding
        return {
            "avg_logprob": logprobs.gather(1, tokens[:, None])[is_chosen].mean().item(),
            "no_speech_prob": logprobs[0, self._no_speech].exp().item(),
            "compression_ratio": len(text.encode()) / len(zlib.compress(text.encode())),
        }

    def _frame(self, timestamp: int) -> int:
        return (timestamp - self._first_timestamp) * _FRAMES_PER_TIMESTAMP

    def _text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode([token for token in tokens if token < self._first_timestamp]))
