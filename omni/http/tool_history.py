"""Earlier tool calls and their results, as a chat template takes them or spelled out in plain text."""

import json
from itertools import groupby
from typing import Any

import msgspec
from pydantic_core import from_json

from omni.errors import RequestError
from omni.http.guides import parse_field
from omni.http.tool_calls import CallFormat

Message = dict[str, Any]


class FunctionCall(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(msgspec.Struct):
    function: FunctionCall


def has_calls(messages: list[Message]) -> bool:
    return any(
        each.get("tool_calls") or each.get("function_call") or each.get("role") in ("tool", "function")
        for each in messages
    )


def with_parsed_calls(messages: list[Message]) -> list[Message]:
    """OpenAI sends arguments as JSON text, which a chat template would quote a second time."""
    return [_with_parsed_calls(index, _in_newer_form(index, message)) for index, message in enumerate(messages)]


def _in_newer_form(index: int, message: Message) -> Message:
    """OpenAI's older form has one call a message, with no id, and the result comes next."""
    if message.get("role") == "function":
        return {"content": ""} | message | {"role": "tool", "tool_call_id": f"call_{index - 1}"}
    if not message.get("function_call"):
        return message
    call = {"id": f"call_{index}", "type": "function", "function": message["function_call"]}
    return {"tool_calls": [call]} | {name: value for name, value in message.items() if name != "function_call"}


def _with_parsed_calls(index: int, message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    checked = parse_field(f"messages[{index}].tool_calls", message["tool_calls"], list[_Call])
    calls = [
        call | {"function": {"name": each.function.name, "arguments": _parsed(each.function.arguments)}}
        for call, each in zip(message["tool_calls"], checked, strict=True)
    ]
    return message | {"tool_calls": calls}


def _parsed(arguments: str | dict[str, Any]) -> Any:
    """A model wrote them, so they are never refused. Those that `max_tokens` cut short are read as far as they go."""
    if not isinstance(arguments, str):
        return arguments
    try:
        value = from_json(arguments.strip() or "{}", allow_partial="trailing-strings")
        msgspec.msgpack.encode(value)  # the protocol carries no integer past 64 bits
    except (ValueError, OverflowError):
        return {"arguments": arguments}
    return value


def with_calls_as_text(messages: list[Message], form: CallFormat) -> list[Message]:
    """For a template that would drop the calls."""
    return [_with_written_calls(message, form) for message in messages]


def spelled_out(messages: list[Message], tools: list[dict[str, Any]], form: CallFormat) -> list[Message]:
    """The chat in plain text, for a template that would drop the tools, the calls and their results."""
    plain: list[Message] = []
    for is_result, group in groupby(with_calls_as_text(messages, form), lambda each: each.get("role") == "tool"):
        if is_result:
            results = [f"<tool_response>\n{_text(message)}\n</tool_response>" for message in group]
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += group
    if not tools:
        return plain
    listing = "\n".join(_dump(tool["function"]) for tool in tools)
    example = f"{form.begin('FUNCTION_NAME')}{{...}}{form.end}"
    instructions = f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}"
    if plain and plain[0].get("role") == "system":
        instructions = f"{_text(plain.pop(0))}\n\n{instructions}"
    return [{"role": "system", "content": instructions}, *plain]


def _with_written_calls(message: Message, form: CallFormat) -> Message:
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    if not functions:
        return message
    calls = form.separator.join(form.begin(each["name"]) + _dump(each["arguments"]) + form.end for each in functions)
    return {"role": message.get("role"), "content": "\n".join(filter(None, [_text(message), calls]))}


def _text(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise RequestError(f"a {message.get('role')} message may hold only text when this model is given tools")


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
