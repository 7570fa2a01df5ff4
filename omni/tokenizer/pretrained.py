"""A checkpoint's own tokenizer and chat template."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jinja2
import tokenizers

from omni.checkpoint import Checkpoint
from omni.errors import LaunchError
from omni.tokenizer.incremental import IncrementalDecoder

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")


class PretrainedTokenizer:
    def __init__(self, checkpoint: Checkpoint, *, trust_remote_code: bool = False) -> None:
        self.eos_token_ids = checkpoint.eos_token_ids
        self.has_text = any((checkpoint.folder / name).exists() for name in _TOKENIZER_FILES)
        self._name = checkpoint.name
        if self.has_text:
            from transformers import AutoTokenizer  # slow to import

            try:
                self._auto: Any = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=trust_remote_code)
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

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch forms release the GIL, so a long text doesn't pause the step loop.
        token_ids: list[int] = self._codec.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return token_ids

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        text: str = self._codec.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)[0]
        return text

    def decoder(self, skip_special_tokens: bool) -> IncrementalDecoder:
        return IncrementalDecoder(self._codec, self._lead, skip_special_tokens)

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
            text: str = self.auto.apply_chat_template(list(messages), tokenize=False, **template_options)
        except (jinja2.TemplateError, TypeError, LookupError, AttributeError) as error:
            raise ValueError(f"the chat template refused the messages: {error}") from None
        return text

    @cached_property
    def _codec(self) -> tokenizers.Tokenizer:
        return self.auto.backend_tokenizer

    @cached_property
    def _lead(self) -> list[int]:
        return self.encode("a", add_special_tokens=False)

    @cached_property
    def _byte_of(self) -> dict[str, int]:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        return {character: byte for byte, character in bytes_to_unicode().items()}
