"""The shapes of chat messages and of a response's input items, for `/docs` only.

The routes read both as plain objects, since a chat template may use any field of a message.
"""

from typing import Literal

from msgspec import Struct

from omni.http.tool_history import FunctionCall


class Link(Struct):
    """`url` is a data URL, or an address that the server is allowed to fetch."""

    url: str


class Sound(Struct):
    """A sound file, or raw samples if `format` is `pcm16`."""

    data: bytes
    format: str | None = None


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    refusal: str


class ImagePart(Struct, tag="image_url"):
    image_url: Link | str


class VideoPart(Struct, tag="video_url"):
    video_url: Link | str


class AudioPart(Struct, tag="input_audio"):
    input_audio: Sound


class ToolCall(Struct):
    function: FunctionCall
    id: str | None = None


class Message(Struct):
    """`role` is usually `system`, `user`, `assistant` or `tool`. Any other field goes to the chat template."""

    role: str
    content: str | list[TextPart | RefusalPart | ImagePart | VideoPart | AudioPart] | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Messages(Struct):
    messages: list[Message]


class InputText(Struct, tag="input_text"):
    text: str


class OutputText(Struct, tag="output_text"):
    text: str


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class InputImage(Struct, tag="input_image"):
    image_url: str


_Content = str | list[InputText | OutputText | ReasoningText | RefusalPart | InputImage | AudioPart]


class InputItem(Struct):
    """A message has `role` and `content`. A call has `call_id`, `name` and `arguments`, and its output has `call_id`
    and `output`."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: _Content | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: _Content | None = None


class Input(Struct):
    input: str | list[InputItem] = []
