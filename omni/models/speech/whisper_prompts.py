"""From a recording to Whisper's source, the marks that its decoder begins with, and the rules that it writes by."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig, WhisperFeatureExtractor, WhisperTimeStampLogitsProcessor
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from omni.checkpoint import Checkpoint
from omni.config import ServerConfig
from omni.errors import reraising
from omni.kernels.upload import upload
from omni.media.audio import decode_clip
from omni.media.parts import kind_of, read_media
from omni.media.prompter import Encoded
from omni.models.config import UnsupportedError
from omni.options.sampling import check_token_ids
from omni.options.transcription import Language, Transcribing, TranscriptionInfo
from omni.program.source import EncoderInfo
from omni.transport.messages import CHAT_OPTIONS, Options, Prompt

Header = Sequence[int | None]  # the tokens before the transcript. None stands for a language that is to be detected


class WhisperPrompter:
    job = "transcribes a recording"
    refused_options = (
        *("guide", "truncate_prompt_tokens", "add_special_tokens", "prompt_embeds"),
        *(name for name in CHAT_OPTIONS if name != "media_options"),
    )
    sampling_defaults = {"temperature": 0.0}

    def __init__(self, checkpoint: Checkpoint, encoder: EncoderInfo, max_positions: int) -> None:
        self.settings: Any = GenerationConfig.from_dict(checkpoint.read_json("generation_config.json", dict))
        if not hasattr(self.settings, "no_timestamps_token_id"):
            raise UnsupportedError("its generation_config.json lacks Whisper's tokens: copy that of its base model")
        self._extractor = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint.folder)
        self._encoder, self._vocab_size = encoder, checkpoint.config["vocab_size"]
        self._max_prompt_tokens = max_positions // 2 - 1
        self.info = TranscriptionInfo(
            sample_rate=self._extractor.sampling_rate,
            window_samples=self._extractor.n_samples,
            position_samples=self._extractor.n_samples // encoder.max_positions,
            languages=_languages(self.settings),
            end_of_text=self._tokenizer.eos_token_id,
            start_of_transcript=encoder.decoder_prompt[0],
            no_speech=self.settings.no_timestamps_token_id - 1,
            first_timestamp=self.settings.no_timestamps_token_id + 1,
        )

    def encode(self, prompt: Prompt | None, options: Options, config: ServerConfig) -> Encoded:
        header, rate = self._header(options), self.info.sample_rate
        if not _is_one_recording(prompt):
            raise ValueError("Whisper's prompt is a chat of one message, whose only part is a recording")
        ((_, file),) = read_media(prompt, config)
        advice = "which is all that Whisper hears at once: use /v1/audio/transcriptions or a Transcribe stage"
        samples = decode_clip(file, rate, config, self.info.window_samples / rate, advice)
        (features,) = self._extractor(samples, sampling_rate=rate, return_tensors="np").input_features
        source = self._encoder.source(features.T.reshape(self._encoder.max_positions, -1))
        known = header[: header.index(None)] if None in header else header
        rules = _Rules(self.settings, self.info, header, source.origin)
        return Encoded([each for each in known if each is not None], source=source, rules=rules)

    def _header(self, options: Options) -> Header:
        start, given = self.info.start_of_transcript, options.decoder_prompt
        if given is not None:
            if options.media_options:
                raise ValueError("decoder_prompt and media_options each say how the transcript begins: give one")
            token_ids = self._tokenizer.encode(given, add_special_tokens=False) if isinstance(given, str) else given
            check_token_ids("decoder_prompt", token_ids, self._vocab_size)
            return token_ids if start in token_ids else [start, *token_ids]
        with reraising(ValueError, ValueError, f"bad media_options ({', '.join(Transcribing.__struct_fields__)})"):
            asked = msgspec.convert(options.media_options, Transcribing)
        language = None if asked.language is None else self.info.language_named(asked.language).token_id
        if asked.task != "transcribe" and not self.info.is_multilingual:
            raise ValueError("this Whisper knows only English, so it can't translate")
        marks = [language, self.settings.task_to_id[asked.task]] if self.info.is_multilingual else []
        marks += [] if asked.timestamps else [self.settings.no_timestamps_token_id]
        return [*self._earlier_text(asked.prompt), start, *marks]

    def _earlier_text(self, prompt: str) -> list[int]:
        """As in OpenAI's Whisper, only a long prompt's end is read: the transcript needs the rest of the context."""
        if not prompt.strip():
            return []
        with reraising(ValueError, ValueError, "the prompt must be plain text"):
            marker, *token_ids = self._tokenizer.get_prompt_ids(prompt).tolist()
        return [marker, *token_ids[-self._max_prompt_tokens :]]


class _Rules:
    """What transformers' `generate` allows: first the rest of the header, and then text and timestamps in turn."""

    def __init__(self, settings: Any, info: TranscriptionInfo, header: Header, origin: int) -> None:
        self._header, self._origin = header, origin
        self._languages = [each.token_id for each in info.languages if each.token_id is not None]
        self._never, self._not_first = list(settings.suppress_tokens or ()), list(settings.begin_suppress_tokens or ())
        is_timed = settings.no_timestamps_token_id not in header
        self._timestamps = WhisperTimeStampLogitsProcessor(settings, len(header)) if is_timed else None

    def apply(self, logits: Tensor, token_ids: Sequence[int]) -> None:
        own, indices = token_ids[self._origin :], partial(upload, device=logits.device)
        if len(own) < len(self._header):
            allowed = indices(self._languages if (mark := self._header[len(own)]) is None else [mark])
            best = allowed[logits[allowed].argmax(keepdim=True)]
            logits.fill_(-torch.inf).index_fill_(0, best, 0)
            return
        if banned := self._never + self._not_first * (len(own) == len(self._header)):
            logits.index_fill_(0, indices(banned), -torch.inf)
        if self._timestamps is not None:
            logits.copy_(self._timestamps(torch.tensor([own]), logits[None])[0])


def _languages(settings: Any) -> list[Language]:
    ids = settings.lang_to_id if getattr(settings, "is_multilingual", False) else {"<|en|>": None}
    codes = {token.strip("<|>"): token_id for token, token_id in ids.items()}
    names = {code: [LANGUAGES.get(code, code)] for code in codes}
    for name, code in TO_LANGUAGE_CODE.items():
        if code in names and name not in names[code]:
            names[code].append(name)
    return [Language(code, names[code], token_id) for code, token_id in codes.items()]


def _is_one_recording(prompt: Prompt | None) -> bool:
    match prompt:
        case [{"content": [part]}]:
            return kind_of(part) == "audio"
    return False
