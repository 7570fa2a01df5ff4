"""A checkpoint's own tokenizer and chat template."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jinja2
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from omni.checkpoint import Checkpoint
from omni.errors import LaunchError
from omni.media.processor import MediaProcessor
from omni.tokenizer import Pair

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")

_MAX_CHARACTER_BYTES = 4


class IncrementalDecoder:
    """Decodes a token at a time."""

    def __init__(self, codec: Tokenizer, lead: list[int], skip_special_tokens: bool, begins_text: bool = False) -> None:
        """`lead` is a word to decode after, since some decoders drop the space that a text begins with."""
        self._codec = codec
        self._lead = lead
        self._skip_special_tokens = skip_special_tokens
        self._stream = DecodeStream([] if begins_text else lead, skip_special_tokens)
        self._held_ids: list[int] = []  # since the stream last gave text
        self._num_early = 0  # characters of those tokens that have gone out already

    def push(self, token_id: int) -> str:
        self._held_ids.append(token_id)
        try:
            text = self._stream.step(self._codec, token_id)
        except Exception:  # invalid bytes can change how earlier ones decode, which the stream refuses
            return self.flush()
        if text is None:
            return self._settled_text()
        text, self._num_early = text[self._num_early :], 0
        self._held_ids.clear()
        return text

    def flush(self) -> str:
        text = self._decode(self._held_ids)[self._num_early :] if self._held_ids else ""
        self._stream = DecodeStream(self._lead, self._skip_special_tokens)
        self._held_ids, self._num_early = [], 0
        return text

    def _settled_text(self) -> str:
        # The stream holds back any text that ends in U+FFFD, even a real one. What the last few tokens left
        # unchanged is no half-made character.
        count = len(self._held_ids)
        if count < _MAX_CHARACTER_BYTES:
            return ""
        texts = [self._decode(self._held_ids[: count - back]) for back in range(_MAX_CHARACTER_BYTES)]
        text = os.path.commonprefix(texts)[self._num_early :]  # noqa: RUF071
        self._num_early += len(text)
        return text

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._codec.decode(self._lead + token_ids, self._skip_special_tokens)
        lead: str = self._codec.decode(self._lead, self._skip_special_tokens)
        return text.removeprefix(lead)


class PretrainedTokenizer:
    def __init__(self, checkpoint: Checkpoint, *, trust_remote_code: bool = False) -> None:
        self.eos_token_ids = checkpoint.eos_token_ids
        self.has_text = any((checkpoint.folder / name).exists() for name in _TOKENIZER_FILES)
        self._name = checkpoint.name
        if self.has_text:
            from transformers import AutoTokenizer, PreTrainedTokenizerFast  # slow to import

            # AutoTokenizer rebuilds the tokenizers of some types of model, and a GGUF file's must stay as it is.
            loader: Any = AutoTokenizer if checkpoint.gguf is None else PreTrainedTokenizerFast
            try:
                self._auto: Any = loader.from_pretrained(checkpoint.folder, trust_remote_code=trust_remote_code)
                # Some tokenizer files switch these on, and would cut prompts silently.
                self._codec.no_truncation()
                self._codec.no_padding()
            except Exception as error:
                reason = " ".join(str(error).split())
                raise LaunchError(f"can't load the tokenizer of {checkpoint.name}: {reason}") from None
            if not self.eos_token_ids and self._auto.eos_token_id is not None:
                self.eos_token_ids = frozenset([self._auto.eos_token_id])

    @property
    def auto(self) -> Any:
        """transformers' own object, for libraries that want one."""
        if not self.has_text:
            raise ValueError(f"{self._name} has no tokenizer files: use token ids, and no option that needs text")
        return self._auto

    @property
    def template_source(self) -> str:
        source = self._auto.chat_template if self.has_text else None
        return "".join(source.values()) if isinstance(source, dict) else source or ""

    @property
    def response_template(self) -> dict[str, Any] | None:
        return self._auto.response_template if self.has_text else None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch forms release the GIL, so a long text doesn't pause the step loop.
        return self._codec.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_pair(self, first: str, second: str, add_special_tokens: bool) -> Pair:
        (pair,) = self._codec.encode_batch([(first, second)], add_special_tokens=add_special_tokens)
        has_types = "token_type_ids" in self.auto.model_input_names
        return Pair(pair.ids, pair.sequence_ids, pair.type_ids if has_types else [0] * len(pair))

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        return self._codec.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)[0]

    def decoder(self, skip_special_tokens: bool, begins_text: bool = False) -> IncrementalDecoder:
        return IncrementalDecoder(self._codec, self._lead, skip_special_tokens, begins_text)

    def token_bytes(self, token_id: int) -> bytes:
        decoder = self.decoder(skip_special_tokens=False)
        text = decoder.push(token_id) + decoder.flush()
        name = self._codec.id_to_token(token_id) or ""
        if "\ufffd" not in text or "\ufffd" in name:
            return text.encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        return bytes(self._byte_of[character] for character in name)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **template_options: Any) -> str:
        if not self.auto.chat_template:
            raise ValueError(f"{self._name} has no chat template: send text or token ids")
        try:
            return self.auto.apply_chat_template(list(messages), tokenize=False, **template_options)
        except (jinja2.TemplateError, TypeError, LookupError, AttributeError) as error:
            raise ValueError(f"the chat template refused the messages: {error}") from None

    @cached_property
    def _codec(self) -> Tokenizer:
        return self.auto.backend_tokenizer

    @cached_property
    def _lead(self) -> list[int]:
        return self.encode("a", add_special_tokens=False)

    @cached_property
    def _byte_of(self) -> dict[str, int]:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        return {character: byte for byte, character in bytes_to_unicode().items()}


class MediaTokenizer(PretrainedTokenizer):
    """It is how the server, which has no torch, gets the processor of a model that reads media."""

    def __init__(self, checkpoint: Checkpoint, processor: MediaProcessor, *, trust_remote_code: bool) -> None:
        super().__init__(checkpoint, trust_remote_code=trust_remote_code)
        self.media_processor = processor
        self.bos_token = self.auto.bos_token
        self.auto.chat_template = processor.chat_template


class FrameTokenizer(PretrainedTokenizer):
    """Of a model that speaks. Its tokens stand for frames, and it has its own way to read a text."""

    def __init__(self, checkpoint: Checkpoint, stop_token_ids: frozenset[int]) -> None:
        self.eos_token_ids, self.has_text, self._name = stop_token_ids, False, checkpoint.name

    @property
    def auto(self) -> Any:
        raise ValueError(f"{self._name} speaks, so its tokens stand for sound and have no text")


def load_tokenizer(
    checkpoint: Checkpoint, processor: MediaProcessor | None, *, trust_remote_code: bool
) -> PretrainedTokenizer:
    if processor is None:
        return PretrainedTokenizer(checkpoint, trust_remote_code=trust_remote_code)
    return MediaTokenizer(checkpoint, processor, trust_remote_code=trust_remote_code)
