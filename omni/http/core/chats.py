"""Chat messages as they come over HTTP."""

import reprlib
from typing import Annotated, Any, Literal

import msgspec

from omni.errors import RequestError
from omni.guided.thoughts import SWITCHES
from omni.http.core.bodies import Fields, read_struct
from omni.http.core.service import Service
from omni.http.core.tools import TOOL_FIELDS, TOOL_STRUCTS, ToolChat
from omni.options.guide import Guide
from omni.tokenizer.chat_limits import ChatLimits

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# OpenAI's own. The Python client's other types may name a local file, which it would read.
_PART_TYPES = ("text", "refusal", "image_url", "input_audio", "video_url")
_MESSAGES = (
    f"Each has a `role`, and a `content` that is text or a list of parts of the types {', '.join(_PART_TYPES)}. "
    "It may have `reasoning_content`, `tool_calls` or `tool_call_id`. Any other field goes to the chat template."
)


class _ChatFields(msgspec.Struct):
    messages: Annotated[list[dict[str, Any]], msgspec.Meta(description=_MESSAGES)]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    media_options: dict[str, Any] = {}


CHAT_STRUCTS = (_ChatFields, *TOOL_STRUCTS)  # what `prepare_chat` reads


async def prepare_chat(service: Service, fields: Fields, guide: Guide | None = None) -> tuple[ToolChat, Fields]:
    """The chat, and the client options that decide how it becomes tokens."""
    if isinstance(fields.get("messages"), list):  # before anything else reads them
        limits = ChatLimits.for_model(service.info.max_model_len, service.config.max_prompt_chars)
        others = map(fields.get, ("chat_template_kwargs", *TOOL_FIELDS))
        limits.check(fields["messages"], *others, n=fields.get("n") or 1)
    body = read_struct(fields, _ChatFields)
    if not body.messages:
        raise RequestError("messages is empty: it needs at least one message")
    messages = [_checked(index, message) for index, message in enumerate(body.messages)]
    chat = await service.tools.prepare(service.client, fields, messages, guide)
    return chat, _template_options(body, chat.template_kwargs)


def _template_options(body: _ChatFields, tool_kwargs: dict[str, Any]) -> dict[str, Any]:
    """As at OpenAI, a new reply follows any last message."""
    continued = {"continue_final_message": True} if body.continue_final_message else {}
    if continued and body.add_generation_prompt:
        raise RequestError("continue_final_message and add_generation_prompt exclude each other: set only one")
    options = {
        "add_generation_prompt": not continued and body.add_generation_prompt is not False,
        "chat_template_kwargs": _effort_kwargs(body) | body.chat_template_kwargs | tool_kwargs | continued,
        "media_options": body.media_options,
    }
    return {name: value for name, value in options.items() if value != {}}


def _effort_kwargs(body: _ChatFields) -> dict[str, Any]:
    """Some templates take a level, and others only a switch."""
    if body.reasoning_effort is None:
        return {}
    switches = SWITCHES if body.chat_template_kwargs.keys().isdisjoint(SWITCHES) else ()
    return {"reasoning_effort": body.reasoning_effort, **dict.fromkeys(switches, body.reasoning_effort != "none")}


def _checked(index: int, message: dict[str, Any]) -> dict[str, Any]:
    # Templates test for a key, not for its value.
    message = {name: value for name, value in message.items() if value is not None}
    content = message.get("content")
    if not isinstance(content, str | list | None):
        raise RequestError(f"the content of message {index} must be a string or a list of parts")
    if isinstance(content, list):
        message["content"] = [_checked_part(index, part) for part in content]
    match message:
        case {"role": "developer"}:  # OpenAI's newer name
            message["role"] = "system"
        case {"audio": {"transcript": str(said)}} | {"refusal": str(said)} if not content:
            message["content"] = said
            message.pop("audio", None)
    return message


def _checked_part(index: int, part: Any) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in _PART_TYPES:
        raise RequestError(f"message {index} has a part of type {reprlib.repr(kind)}: use one of {_PART_TYPES}")
    return {"type": "text", "text": part.get("refusal")} if kind == "refusal" else part
