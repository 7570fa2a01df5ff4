"""What the server needs from a model in order to put media into a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from omni.config import ServerConfig
from omni.media.parts import Kind, Media


class Piece(NamedTuple):
    """What the model encodes at once: an image, a sound, a video, or a frame that it reads as an image."""

    inputs: Mapping[str, Any]  # the processor's tensors, for a short chat that holds only this
    positions: Sequence[int]  # of its rows, in that chat
    grids: Sequence[tuple[int, int]]  # the height and width of each tile or frame, in rows
    nbytes: int


class Prepared(NamedTuple):
    text: str  # in place of the placeholder
    pieces: Sequence[Piece]
    also_replaces: tuple[str, str] = "", ""  # the template's marks before and after the placeholder


class Placeholder(NamedTuple):
    part: Mapping[str, str]  # what the chat template is given
    token: str  # what it then writes


class MediaProcessor(Protocol):
    """Safe in any thread."""

    chat_template: Any
    takes_strings: bool  # whether the template takes a message's content as a string, and not only as parts
    placeholders: dict[Kind, Placeholder]  # for each kind of media that the model reads
    refusals: dict[Kind, str]  # why it is not served a kind that it was made for
    token_ids: set[int]  # those whose embeddings media replaces
    lone_kinds: set[Kind]  # those that must be a prompt's only media
    bidirectional_kinds: set[Kind]  # those whose neighbouring rows see one another

    def check_options(self, options: Mapping[str, Any]) -> None: ...

    def prepare(self, media: Media, options: Mapping[str, Any], config: ServerConfig) -> Prepared:
        """Depends on nothing but its arguments, so that the result can be cached."""


@runtime_checkable
class ReadsMedia(Protocol):
    """The tokenizer of a multimodal model."""

    media_processor: MediaProcessor
    bos_token: str | None


def wants_special_tokens(chat: str, bos_token: str | None) -> bool:
    """transformers' rule for a processor's chats: some of their templates leave the first token to the tokenizer."""
    return not (bos_token and chat.startswith(bos_token))
