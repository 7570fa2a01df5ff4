"""OpenAI's tools: what a chat template makes of them and of earlier calls, and the grammar that shapes new calls."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from pydantic_core import from_json

from omni.client.async_client import AsyncClient
from omni.errors import LaunchError, RequestError, reraising
from omni.http.core.bodies import read_struct
from omni.http.core.tool_calls import FORMATS, CallFormat, CallReader, Message, spelled_out, with_calls_as_text
from omni.options.guide import STRICT, Guide

_GENERIC = "generic"  # the parser that leaves the template's own way with tools unused

# A sample chat, from which to learn what a template does with tools.
_PARAMETERS = {"type": "object", "properties": {"reason": {"type": "string", "description": "Why."}}}
_TOOLS = [{"type": "function", "function": {"name": "wait", "description": "Waits.", "parameters": _PARAMETERS}}]
_QUESTION = [{"role": "user", "content": "Hello"}]
_REASON = "sample0"
_CALL = {"id": "123456789", "type": "function", "function": {"name": "wait", "arguments": {"reason": _REASON}}}
_HISTORY: list[dict[str, Any]] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Done", "tool_call_id": _CALL["id"]},
]


class _Function(msgspec.Struct, omit_defaults=True):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(msgspec.Struct, tag="function"):
    function: _Function


class _CustomTool(msgspec.Struct, tag="custom"):
    """Always refused: use a function with a string parameter."""

    def __post_init__(self) -> None:
        raise ValueError('custom tools are not supported: use one of type "function" with a string parameter')


class _Allowed(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool | _CustomTool]


class _AllowedTools(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: _Allowed


class _Request(msgspec.Struct):
    tools: list[_Tool | _CustomTool] = []
    tool_choice: Literal["auto", "required", "none"] | _Tool | _CustomTool | _AllowedTools = "auto"
    parallel_tool_calls: bool = True

    @property
    def is_named(self) -> bool:
        return isinstance(self.tool_choice, _Tool)

    @property
    def is_forced(self) -> bool:
        mode = self.tool_choice.allowed_tools.mode if isinstance(self.tool_choice, _AllowedTools) else self.tool_choice
        return self.is_named or mode == "required"

    def allowed(self) -> list[_Function]:
        """The functions that the model may call. It is told of all of `tools`."""
        listed = _functions(self.tools)
        names = Counter(each.name for each in listed)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise RequestError(f"tools has more than one function named {repeated[0]!r}")
        match self.tool_choice:
            case _Tool(function):
                chosen = {function.name}
            case _AllowedTools(subset):
                chosen = {each.name for each in _functions(subset.tools)}
            case word:
                chosen = set() if word == "none" else set(names)
        if unknown := chosen - names.keys():
            raise RequestError(f"tool_choice names {min(unknown)!r}, but tools has only {list(names)}")
        if self.is_forced and not chosen:
            raise RequestError('tool_choice is "required", but there are no tools')
        return [each for each in listed if each.name in chosen]


class _OlderRequest(msgspec.Struct):
    functions: list[_Function] = []
    function_call: Literal["auto", "none"] | _Function = "auto"

    def as_tools(self) -> _Request:
        choice = self.function_call if isinstance(self.function_call, str) else _Tool(self.function_call)
        return _Request([_Tool(each) for each in self.functions], choice, parallel_tool_calls=False)


TOOL_STRUCTS = (_Request, _OlderRequest)
TOOL_FIELDS = _Request.__struct_fields__ + _OlderRequest.__struct_fields__


@dataclass(frozen=True)
class ToolChat:
    """A chat request as the server is to see it."""

    messages: list[Message]
    guide: Guide | None
    form: CallFormat = FORMATS["hermes"]
    names: Sequence[str] = ()  # of the tools that may be called
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    uses_functions: bool = False  # OpenAI's older fields, whose reply has `function_call`
    is_named: bool = False  # whether `tool_choice` names the function to call

    def reader(self) -> CallReader:
        return CallReader(self.form, self.names)

    def finish_reason(self, reason: str | None, has_calls: bool) -> str | None:
        """As at OpenAI, the reason tells of calls only if the model chose what to call."""
        if reason != "stop" or not has_calls or self.is_named:
            return reason
        return "function_call" if self.uses_functions else "tool_calls"


class _ToolSupport(NamedTuple):
    lists_tools: bool = False
    writes_calls: bool = False
    form: CallFormat | None = None  # of the calls that it writes or asks for, if a parser reads them


class Tools:
    def __init__(self, parser: str | None) -> None:
        if parser not in (None, _GENERIC, *FORMATS):
            raise LaunchError(f"--tool-call-parser {parser!r} is unknown: choose from {', '.join(FORMATS)}, {_GENERIC}")
        self._form = FORMATS.get(parser or "")
        self._support = _ToolSupport() if parser == _GENERIC else None

    async def prepare(
        self, client: AsyncClient, fields: Mapping[str, Any], messages: list[Message], guide: Guide | None
    ) -> ToolChat:
        given = [name for name in TOOL_FIELDS if fields.get(name) is not None]
        older = [name for name in given if name in _OlderRequest.__struct_fields__]
        if older and older != given:
            raise RequestError(f"{given[0]} doesn't go with the older functions and function_call: use only tools")
        request = read_struct(fields, _OlderRequest).as_tools() if older else read_struct(fields, _Request)
        allowed = request.allowed()
        if not allowed and not _has_calls(messages):
            return ToolChat(messages, guide)
        if self._support is None:
            self._support = await _tool_support(client)
        form = self._form or self._support.form
        if form is None and self._support.lists_tools and allowed:
            raise RequestError(
                "this model's chat template writes tool calls in a format that no parser here reads: start the server "
                f"with --tool-call-parser {_GENERIC}, which asks the model for another format in the system message"
            )
        form = form or FORMATS["hermes"]
        messages = [_with_parsed_calls(index, _in_newer_form(index, each)) for index, each in enumerate(messages)]
        described = msgspec.to_builtins(request.tools) if allowed else []
        template_kwargs = {"tools": described} if described else {}
        if not self._support.writes_calls:
            messages = [with_calls_as_text(message, form) for message in messages]
        if not self._support.lists_tools:
            messages, template_kwargs = spelled_out(messages, described, form), {}
        if allowed:
            guide = _guide(request, allowed, form, guide)
        names = [each.name for each in allowed]
        return ToolChat(messages, guide, form, names, template_kwargs, bool(older), request.is_named)


def _functions(tools: list[_Tool | _CustomTool]) -> list[_Function]:
    return [tool.function for tool in tools if isinstance(tool, _Tool)]


def _guide(request: _Request, allowed: list[_Function], form: CallFormat, answer: Guide | None) -> Guide:
    tags = [
        {"type": "tag", "begin": form.begin(each.name), "content": _json(_arguments(each, request)), "end": form.end}
        for each in allowed
    ]
    calls = {"tags": tags, "stop_after_first": request.is_named or not request.parallel_tool_calls}
    layout = {"type": "tags_with_separator", "separator": form.separator, "at_least_one": True, **calls}
    if answer is not None:
        if request.is_forced or answer.json is None or answer.whitespace_pattern is not None:
            raise RequestError(
                "tools and another constraint are both given: only a JSON Schema with no whitespace pattern "
                'goes with tools, and only with tool_choice "auto"'
            )
        layout = {"type": "or", "elements": [layout, _json(answer.json)]}
    elif not request.is_forced:
        layout = {"type": "triggered_tags", "triggers": [form.trigger], **calls}
    return Guide(structural_tag={"type": "structural_tag", "format": layout})


def _arguments(function: _Function, request: _Request) -> dict[str, Any]:
    if function.strict is False and not request.is_forced:
        return {"type": "object"}
    schema = {"type": "object"} | (function.parameters or {"properties": {}})
    if schema["type"] != "object":
        raise RequestError(f'the parameters of tool {function.name!r} have type {schema["type"]!r}: make it "object"')
    return schema | {STRICT: bool(function.strict)}


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": 1}


async def _tool_support(client: AsyncClient) -> _ToolSupport:
    """What the chat template does with tools, found by having the server render a chat that uses one."""
    plain = await client.detokenize(await client.tokenize(_QUESTION))
    listing = await _with_tools(client, _QUESTION)
    if listing in (plain, ""):
        return _ToolSupport()
    history = await _with_tools(client, _QUESTION + _HISTORY)
    writes_calls = _REASON in history
    for form in FORMATS.values():
        if writes_calls:
            fits = _squeezed(f'{form.begin("wait")}{{"reason": "{_REASON}"}}{form.end}') in _squeezed(history)
        else:  # it may still tell the model how to call
            fits = form.trigger in listing and f'"{form.arguments_key}"' in listing and bool(form.name_key)
        if fits:
            return _ToolSupport(True, writes_calls, form)
    return _ToolSupport(True, writes_calls)


async def _with_tools(client: AsyncClient, messages: list[dict[str, Any]]) -> str:
    """The prompt, or nothing if the template refuses."""
    try:
        return await client.detokenize(await client.tokenize(messages, chat_template_kwargs={"tools": _TOOLS}))
    except RequestError as error:
        if error.retryable:
            raise
        return ""


def _squeezed(text: str) -> str:
    return "".join(text.split())


class _FunctionCall(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(msgspec.Struct):
    function: _FunctionCall


def _has_calls(messages: list[Message]) -> bool:
    return any(
        each.get("tool_calls") or each.get("function_call") or each.get("role") in ("tool", "function")
        for each in messages
    )


def _in_newer_form(index: int, message: Message) -> Message:
    """OpenAI's older form has one call a message, with no id, and the result comes next."""
    if message.get("role") == "function":
        return {"content": ""} | message | {"role": "tool", "tool_call_id": f"call_{index - 1}"}
    if not message.get("function_call"):
        return message
    call = {"id": f"call_{index}", "type": "function", "function": message["function_call"]}
    return {"tool_calls": [call]} | {name: value for name, value in message.items() if name != "function_call"}


def _with_parsed_calls(index: int, message: Message) -> Message:
    """OpenAI sends arguments as JSON text, which a chat template would quote a second time."""
    if not message.get("tool_calls"):
        return message
    with reraising(msgspec.ValidationError, RequestError, f"messages[{index}].tool_calls is invalid"):
        checked = msgspec.convert(message["tool_calls"], list[_Call])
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
