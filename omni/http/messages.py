"""Chat messages as they come over HTTP."""

import reprlib
from typing import Any, Protocol

from omni.errors import RequestError

# OpenAI's own. The Python client's other types may name a local file, which it would read.
_PART_TYPES = ("text", "image_url", "input_audio", "video_url")


class TemplateFields(Protocol):
    add_generation_prompt: bool | None
    continue_final_message: bool
    chat_template_kwargs: dict[str, Any]
    media_options: dict[str, Any]


def chat_template_options(body: TemplateFields, tool_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The client options that decide how a chat becomes tokens. As at OpenAI, a new reply follows any last message."""
    continued = {"continue_final_message": True} if body.continue_final_message else {}
    if continued and body.add_generation_prompt:
        raise RequestError("continue_final_message and add_generation_prompt exclude each other: set only one")
    options = {
        "add_generation_prompt": not continued and body.add_generation_prompt is not False,
        "chat_template_kwargs": body.chat_template_kwargs | tool_kwargs | continued,
        "media_options": body.media_options,
    }
    return {name: value for name, value in options.items() if value != {}}


def checked_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not messages:
        raise RequestError("messages is empty: it needs at least one message")
    return [_checked(index, message) for index, message in enumerate(messages)]


def _checked(index: int, message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    if not isinstance(content, str | list | None):
        raise RequestError(f"the content of message {index} must be a string or a list of parts")
    for part in content if isinstance(content, list) else ():
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in _PART_TYPES:
            raise RequestError(f"message {index} has a part of type {reprlib.repr(kind)}: use one of {_PART_TYPES}")
    # Templates test for a key, not for its value; and "developer" is OpenAI's newer name for "system".
    message = {name: value for name, value in message.items() if value is not None}
    return message | {"role": "system"} if message.get("role") == "developer" else message
