"""The chat that the fields of OpenAI's chat API mean."""

import reprlib
from typing import Annotated, Any, Literal

import msgspec

from omni.errors import RequestError
from omni.http.core.bodies import Fields, read_struct
from omni.http.core.service import Service
from omni.http.core.turn import Chat
from omni.options.tools import Function, FunctionTool

# OpenAI's own. The Python client's other types may name a local file, which it would read.
_PART_TYPES = ("text", "refusal", "image_url", "input_audio", "video_url")
_MESSAGES = (
    f"Each has a `role`, and a `content` that is text or a list of parts of the types {', '.join(_PART_TYPES)}. "
    "It may have `reasoning_content`, `tool_calls` or `tool_call_id`. Any other field goes to the chat template."
)


class ChatFields(Chat):
    messages: Annotated[list[dict[str, Any]], msgspec.Meta(description=_MESSAGES)]
    # The older form of `tools` and `tool_choice`.
    functions: list[Function] | None = None
    function_call: Literal["auto", "none"] | Function | None = None

    @property
    def is_older(self) -> bool:
        return self.functions is not None or self.function_call is not None


def chat_from(service: Service, fields: Fields) -> ChatFields:
    chat = read_struct(fields, ChatFields)
    if chat.is_older:
        for name in ("tools", "tool_choice", "parallel_tool_calls"):
            if fields.get(name) is not None:
                raise RequestError(f"{name} doesn't go with the older functions and function_call: use only tools")
        chat.tools, chat.parallel_tool_calls = [FunctionTool(each) for each in chat.functions or ()], False
        choice = chat.function_call or "auto"
        chat.tool_choice = choice if isinstance(choice, str) else FunctionTool(choice)
    chat.check_size(service)  # before each message is read
    chat.messages = [_checked(index, message) for index, message in enumerate(chat.messages)]
    return chat


def _checked(index: int, message: dict[str, Any]) -> dict[str, Any]:
    # Templates test for a key, not for its value.
    message = {name: value for name, value in message.items() if value is not None}
    content = message.get("content")
    if not isinstance(content, str | list | None):
        raise RequestError(f"the content of message {index} must be a string or a list of parts")
    if isinstance(content, list):
        message["content"] = [_checked_part(index, part) for part in content]
    if function := message.pop("function_call", None):  # it has no id, and its result comes next
        message.setdefault("tool_calls", [{"id": f"call_{index}", "type": "function", "function": function}])
    match message:
        case {"role": "developer"}:  # OpenAI's newer name
            message["role"] = "system"
        case {"role": "function"}:
            message = {"content": ""} | message | {"role": "tool", "tool_call_id": f"call_{index - 1}"}
        case {"audio": {"transcript": str(said)}} | {"refusal": str(said)} if not content:
            message["content"] = said
            message.pop("audio", None)
    return message


def _checked_part(index: int, part: Any) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in _PART_TYPES:
        raise RequestError(f"message {index} has a part of type {reprlib.repr(kind)}: use one of {_PART_TYPES}")
    return {"type": "text", "text": part.get("refusal")} if kind == "refusal" else part
