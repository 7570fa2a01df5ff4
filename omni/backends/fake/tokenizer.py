"""One token a character: its code point."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

VOCAB_SIZE = sys.maxunicode + 1


def _character(token_id: int) -> str:
    return "\ufffd" if 0xD800 <= token_id < 0xE000 else chr(token_id)  # a surrogate is no character


class _Decoder:
    push = staticmethod(_character)

    def flush(self) -> str:
        return ""


class CharacterTokenizer:
    eos_token_ids: frozenset[int] = frozenset()
    has_text = True

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(map(ord, text))

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        return "".join(map(_character, token_ids))

    def decoder(self, skip_special_tokens: bool) -> _Decoder:
        return _Decoder()

    def token_bytes(self, token_id: int) -> bytes:
        return _character(token_id).encode()

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **template_options: Any) -> str:
        turns = "".join(f"{message['role']}: {message['content']}\n" for message in messages)
        return turns + "assistant: " if template_options["add_generation_prompt"] else turns
