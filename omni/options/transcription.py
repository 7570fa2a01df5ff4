"""What a request may ask of Whisper, and what a client needs to read its reply."""

import reprlib
from collections.abc import Collection
from typing import Annotated, Literal

import msgspec

_MAX_PROMPT_CHARS = 65_536


class Transcribing(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """Whisper's `media_options`."""

    language: str | None = None  # None to detect it
    task: Literal["transcribe", "translate"] = "transcribe"
    prompt: Annotated[str, msgspec.Meta(max_length=_MAX_PROMPT_CHARS)] = ""
    timestamps: bool = False


class Language(msgspec.Struct, frozen=True, array_like=True):
    code: str
    names: list[str]  # the usual one first
    token_id: int | None  # None in a model that knows only English


class TranscriptionInfo(msgspec.Struct, frozen=True, kw_only=True):
    sample_rate: int
    window_samples: int  # the most that one request may hold
    position_samples: int  # of each position of the encoder, and of each step of the timestamps
    languages: list[Language]
    end_of_text: int  # the ids from here to the timestamps are marks, and no text
    start_of_transcript: int
    no_speech: int
    first_timestamp: int

    @property
    def is_multilingual(self) -> bool:
        return self.languages[0].token_id is not None

    def language_in(self, token_ids: Collection[int]) -> Language | None:
        return next((each for each in self.languages if each.token_id in token_ids), None)

    def language_named(self, name: str) -> Language:
        for language in self.languages:
            if name.lower() in (language.code, *language.names):
                return language
        raise ValueError(f'language {reprlib.repr(name)} is unknown to this model: use a code such as "en"')
