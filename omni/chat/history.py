"""A chat's earlier thoughts, calls and results, as a template needs them."""

import json
from itertools import groupby
from typing import Any

import msgspec
from pydantic_core import from_json

from omni.chat.call_formats import NAME, CallFormat
from omni.errors import reraising
from omni.options.tools import Function
from omni.tokenizer.chat_template import THOUGHT_FIELDS, Message


class _FunctionCall(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(msgspec.Struct):
    function: _FunctionCall


def has_calls(messages: list[Message]) -> bool:
    return any(each.get("tool_calls") or each["role"] == "tool" for each in messages)


def with_thought_fields(message: Message) -> Message:
    thought = next(filter(None, map(message.get, THOUGHT_FIELDS)), None)
    return message if thought is None else dict.fromkeys(THOUGHT_FIELDS, thought) | message


def with_parsed_calls(index: int, message: Message) -> Message:
    """OpenAI sends arguments as JSON text, which a chat template would quote a second time."""
    if not message.get("tool_calls"):
        return message
    with reraising(msgspec.ValidationError, ValueError, f"messages[{index}].tool_calls is invalid"):
        checked = msgspec.convert(message["tool_calls"], list[_Call])
    calls = [
        call | {"function": {"name": each.function.name, "arguments": parsed_arguments(each.function.arguments)}}
        for call, each in zip(message["tool_calls"], checked, strict=True)
    ]
    return message | {"tool_calls": calls}


def parsed_arguments(arguments: str | dict[str, Any]) -> Any:
    """A model wrote them, so they are never refused. Those that `max_tokens` cut short are read as far as they go."""
    if not isinstance(arguments, str):
        return arguments
    try:
        value = from_json(arguments.strip() or "{}", allow_partial="trailing-strings")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}


def with_calls_as_text(message: Message, form: CallFormat) -> Message:
    """For a template that would drop the calls."""
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
    if not calls:
        return message
    return _text_message(message["role"], "\n".join(filter(None, [_text(message), form.written(calls)])), message)


def with_results_as_text(messages: list[Message]) -> list[Message]:
    """For a template that would drop the results."""
    plain: list[Message] = []
    for is_result, group in groupby(messages, lambda each: each["role"] == "tool"):
        own = list(group)
        plain += [_as_user(own)] if is_result else own
    return plain


def _as_user(results: list[Message]) -> Message:
    """Their images follow their text."""
    parts = [[{"text": each["content"]}] if isinstance(each["content"], str) else each["content"] for each in results]
    texts = ["\n".join(part["text"] for part in own if "text" in part) for own in parts]
    text = "\n".join(f"<tool_response>\n{each}\n</tool_response>" for each in texts)
    if media := [part for own in parts for part in own if "text" not in part]:
        return {"role": "user", "content": [{"type": "text", "text": text}, *media]}
    return _text_message("user", text, results[0])


def with_instructions(messages: list[Message], functions: list[Function], form: CallFormat) -> list[Message]:
    """For a template that would drop the tools."""
    listing = "\n".join(json.dumps(msgspec.to_builtins(each), ensure_ascii=False) for each in functions)
    text = f"You can call these functions:\n{listing}\n\nTo call one, write:\n{form.written([(NAME, None)])}"
    first, *rest = messages
    if first["role"] == "system":
        return [_text_message("system", f"{_text(first)}\n\n{text}", first), *rest]
    return [_text_message("system", text, first), *messages]


def _text_message(role: str, text: str, like: Message) -> Message:
    """Some templates read only lists of parts."""
    return {"role": role, "content": text if isinstance(like["content"], str) else [{"type": "text", "text": text}]}


def _text(message: Message) -> str:
    if isinstance(content := message["content"], str):
        return content
    if all("text" in part for part in content):
        return "\n".join(part["text"] for part in content)
    raise ValueError(f"a {message['role']} message may hold only text when this model is given tools")
