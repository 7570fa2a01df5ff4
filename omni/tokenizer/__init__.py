"""Text to tokens and back, and what the server needs from a tokenizer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol


class TextDecoder(Protocol):
    """Gives each character once, and only when it is complete."""

    def push(self, token_id: int) -> str: ...

    def flush(self) -> str:
        """What is still held, with U+FFFD for a character that was cut short."""


class Pair(NamedTuple):
    """Two texts as one prompt. Each list has an element for each token."""

    token_ids: list[int]
    text_indices: Sequence[int | None]  # 0 or 1, or None for a token that the tokenizer adds
    type_ids: list[int]


class Tokenizer(Protocol):
    """Safe in any thread. A `ValueError` says what is wrong with the input."""

    eos_token_ids: frozenset[int]
    has_text: bool  # false for a checkpoint with no tokenizer files, which serves token ids only

    @property
    def template_source(self) -> str:
        """Of its chat template, or of all that it has."""

    @property
    def response_template(self) -> dict[str, Any] | None:
        """transformers' account of how its replies are read, if the checkpoint has one."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def encode_pair(self, first: str, second: str, add_special_tokens: bool) -> Pair: ...

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str: ...

    def decoder(self, skip_special_tokens: bool, begins_text: bool = False) -> TextDecoder:
        """Unless it `begins_text`, its first word keeps the space before it."""

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **template_options: Any) -> str: ...
