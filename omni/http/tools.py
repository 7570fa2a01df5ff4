"""OpenAI's tools: what the model is told of them, and the grammar that shapes its calls."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec

from omni.client.async_client import AsyncClient
from omni.errors import LaunchError, RequestError
from omni.guide import Guide
from omni.http.guides import parse_field
from omni.http.tool_calls import FORMATS, CallFormat, CallReader

TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")

Message = dict[str, Any]


class _Function(msgspec.Struct, omit_defaults=True):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(msgspec.Struct):
    type: Literal["function"]
    function: _Function


class _Request(msgspec.Struct):
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "required", "none"] | _Tool = "auto"
    parallel_tool_calls: bool = True


class _Called(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(msgspec.Struct):
    function: _Called


@dataclass(frozen=True)
class ToolChat:
    """A chat request as the server is to see it."""

    messages: list[Message]
    guide: Guide | None
    form: CallFormat
    names: Sequence[str] = ()  # of the tools that may be called
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    def reader(self) -> CallReader:
        return CallReader(self.form, self.names)


class Tools:
    def __init__(self, parser: str | None) -> None:
        if parser is not None and parser not in FORMATS:
            raise LaunchError(f"--tool-call-parser {parser!r} is unknown: choose from {', '.join(FORMATS)}")
        self._form = FORMATS[parser or "hermes"]
        self._template_has_tools: bool | None = None

    async def prepare(
        self, client: AsyncClient, fields: Mapping[str, Any], messages: list[Message], guide: Guide | None
    ) -> ToolChat:
        given = {name: fields[name] for name in TOOL_FIELDS if fields.get(name) is not None}
        request = parse_field("the request", given, _Request)
        functions = _callable(request)
        if not functions and not any(each.get("tool_calls") or each.get("role") == "tool" for each in messages):
            return ToolChat(messages, guide, self._form)
        messages = [_with_parsed_calls(index, message) for index, message in enumerate(messages)]
        described = msgspec.to_builtins(request.tools) if functions else []
        template_kwargs = {"tools": described} if described else {}
        if not await self._ask_template(client):
            messages, template_kwargs = _spelled_out(messages, described, self._form), {}
        if functions:
            guide = _guide(request, functions, self._form, guide)
        return ToolChat(messages, guide, self._form, [each.name for each in functions], template_kwargs)

    async def _ask_template(self, client: AsyncClient) -> bool:
        """Whether the chat template knows tools: only then does a tool change the prompt."""
        if self._template_has_tools is None:
            chat = [{"role": "user", "content": "Hello"}]
            function = {"name": "wait", "description": "Waits.", "parameters": {"type": "object", "properties": {}}}
            tools = {"tools": [{"type": "function", "function": function}]}
            with_tool = await client.tokenize(chat, chat_template_kwargs=tools)
            self._template_has_tools = with_tool != await client.tokenize(chat)
        return self._template_has_tools


def _callable(request: _Request) -> list[_Function]:
    functions, choice = [tool.function for tool in request.tools], request.tool_choice
    names = Counter(each.name for each in functions)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise RequestError(f"tools has more than one function named {repeated[0]!r}")
    if isinstance(choice, _Tool):
        if choice.function.name not in names:
            raise RequestError(f"tool_choice names {choice.function.name!r}, but tools has only {list(names)}")
        return [each for each in functions if each.name == choice.function.name]
    if choice == "required" and not functions:
        raise RequestError('tool_choice is "required", but there are no tools')
    return [] if choice == "none" else functions


def _guide(request: _Request, functions: list[_Function], form: CallFormat, answer: Guide | None) -> Guide:
    is_forced = request.tool_choice != "auto"
    tags = [
        {"type": "tag", "begin": form.begin(each.name), "content": _json(_arguments(each, is_forced)), "end": form.end}
        for each in functions
    ]
    is_single = isinstance(request.tool_choice, _Tool) or not request.parallel_tool_calls
    calls = {"tags": tags, "stop_after_first": is_single}
    layout = {"type": "tags_with_separator", "separator": form.separator, "at_least_one": True, **calls}
    if answer is not None:
        if is_forced or answer.json is None or answer.whitespace_pattern is not None:
            raise RequestError(
                "tools and another constraint are both given: only a JSON Schema with no whitespace pattern "
                'goes with tools, and only with tool_choice "auto"'
            )
        layout = {"type": "or", "elements": [layout, _json(answer.json)]}
    elif not is_forced:
        layout = {"type": "triggered_tags", "triggers": [form.trigger], **calls}
    return Guide(structural_tag={"type": "structural_tag", "format": layout})


def _arguments(function: _Function, is_forced: bool) -> dict[str, Any]:
    if function.strict is False and not is_forced:
        return {"type": "object"}
    schema = {"type": "object"} | (function.parameters or {"properties": {}})
    if schema["type"] != "object":
        raise RequestError(f'the parameters of tool {function.name!r} have type {schema["type"]!r}: make it "object"')
    return schema


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": 1}


def _with_parsed_calls(index: int, message: Message) -> Message:
    """OpenAI sends arguments as JSON text, which a chat template would quote a second time."""
    if not message.get("tool_calls"):
        return message
    calls = []
    checked = parse_field(f"messages[{index}].tool_calls", message["tool_calls"], list[_Call])
    for call, function in zip(message["tool_calls"], (each.function for each in checked), strict=True):
        arguments = function.arguments or {}
        try:
            arguments = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError) as error:
            raise RequestError(f"messages[{index}] calls {function.name!r} with invalid JSON: {error}") from None
        calls.append(call | {"function": {"name": function.name, "arguments": arguments}})
    return message | {"tool_calls": calls}


def _spelled_out(messages: list[Message], tools: list[dict[str, Any]], form: CallFormat) -> list[Message]:
    """The chat in plain text, for a template that would drop the tools and the calls."""
    plain: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message.get("role") == "tool"):
        if is_result:
            results = [f"<tool_response>\n{_text(message)}\n</tool_response>" for message in group]
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += [_with_written_calls(message, form) for message in group]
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
