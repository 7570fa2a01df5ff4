"""The body of `POST /v1/responses`, and the chat that its fields and items mean."""

import re
import reprlib
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import msgspec

from omni.errors import RequestError
from omni.http.core.bodies import Fields, Strict, read_struct
from omni.http.core.generation import Generation, StreamOptions
from omni.http.core.guides import guide_from
from omni.http.core.turn import Chat, Turn
from omni.options import tools as chat_tools
from omni.tokenizer.chat_template import Message, ReasoningEffort

_ECHOED = (
    *("instructions", "previous_response_id", "max_output_tokens", "tool_choice", "parallel_tool_calls"),
    *("text", "reasoning", "temperature", "top_p", "metadata", "max_tool_calls"),
)
_NEEDS = {
    "message": "a `content`, and the `role` user, assistant, system or developer",
    "function_call": "a `call_id`, a `name` and `arguments`, as strings",
    "function_call_output": "a `call_id` and an `output`",
    "custom_tool_call": "a `call_id`, a `name` and an `input`, as strings",
    "custom_tool_call_output": "a `call_id` and an `output`",
    "additional_tools": "`tools`",
}
_ITEMS = "An item may be a `reasoning`, or an `item_reference` with the `id` of a stored one. " + " ".join(
    f"A `{kind}` needs {needs}." for kind, needs in _NEEDS.items()
)
_ONE_TEXT = {"properties": {"input": {"type": "string"}}, "required": ["input"], "additionalProperties": False}


class NamedFunction(Strict, tag="function"):
    name: str

    def for_chat(self) -> chat_tools.Tool:
        return chat_tools.FunctionTool(chat_tools.Function(**msgspec.structs.asdict(self)))


class FunctionTool(NamedFunction, omit_defaults=False):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class InputFormat(Strict):
    """No guide holds a call's text to a grammar, so only one that allows any text is taken, as Codex's does."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark"] | None = None
    definition: str | None = None

    def __post_init__(self) -> None:
        rules, reached = dict(re.findall(r"^(\w+): *(.+)", self.definition or "", re.MULTILINE)), ["start"]
        for name in reached:  # it grows, by each choice of a rule that has no brackets to hide a "|" in
            rule = rules.pop(name, "")
            reached += map(str.strip, rule.split("|")) if re.fullmatch(r"[\w |]+", rule) else filter(None, [rule])
        if self.type == "grammar" and r"/[\s\S]+/" not in reached:
            raise ValueError("a custom tool's grammar is not supported: leave `format` out, or use a strict function")


class CustomTool(Strict, tag="custom"):
    """It takes free text. Chat templates know only functions, so the model sees one with the parameter `input`."""

    name: str
    description: str | None = None
    format: InputFormat | None = None

    def for_chat(self) -> chat_tools.Tool:
        return FunctionTool(self.name, self.description, {"type": "object", **_ONE_TEXT}, strict=True).for_chat()


class Namespace(Strict, tag="namespace", omit_defaults=False):
    name: str
    tools: list[FunctionTool | CustomTool]
    description: str = ""

    def flattened(self, tool: FunctionTool | CustomTool) -> FunctionTool | CustomTool:
        """Chat templates know only a flat list of functions."""
        description = "\n".join(filter(None, [self.description, tool.description])) or None
        return msgspec.structs.replace(tool, name=full_name(self.name, tool.name), description=description)


class CachedSearch(Strict, tag="web_search"):
    """Codex offers by default a search of the server's own copy of the web. There is none, so it is never called."""

    external_web_access: bool = True

    def __post_init__(self) -> None:
        if self.external_web_access:
            raise ValueError("the tool web_search is not supported: give the model a function that searches")


class AddedTools(msgspec.Struct):
    tools: list[FunctionTool | CustomTool | Namespace | CachedSearch]


class AllowedTools(Strict, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[NamedFunction]

    def for_chat(self) -> chat_tools.AllowedTools:
        return chat_tools.AllowedTools(chat_tools.Subset(self.mode, [tool.for_chat() for tool in self.tools]))


class TextFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def for_chat(self) -> Fields:
        named = {} if self.schema is None else {"json_schema": {"schema": self.schema, "strict": self.strict}}
        return {"type": self.type, **named}


class TextSettings(Strict):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None  # a hint


class Reasoning(Strict):
    effort: ReasoningEffort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None  # each gives the whole thought
    context: Literal["auto", "all_turns"] | None = None  # the template gets every thought, and has its own rules


class ResponsesRequest(Generation, kw_only=True):
    switched_off = {"background": False, "truncation": "disabled", "top_logprobs": 0}

    input: Annotated[str | list[dict[str, Any]], msgspec.Meta(description=_ITEMS)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    tools: list[FunctionTool | CustomTool | Namespace | CachedSearch] = []
    max_tool_calls: Annotated[int, msgspec.Meta(ge=0)] | None = None  # of hosted tools, none of which is ever called
    tool_choice: Literal["auto", "none", "required"] | NamedFunction | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = msgspec.field(default_factory=TextSettings)
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    include: list[Literal["reasoning.encrypted_content"]] = []  # a thought comes as plain text, which can be sent back
    chat_template_kwargs: dict[str, Any] = {}
    media_options: dict[str, Any] = {}
    prompt_cache_options: dict[str, Any] | None = None  # a hint
    client_metadata: dict[str, Any] | None = None  # Codex's notes for OpenAI's logs

    def __post_init__(self) -> None:
        if self.logprob_token_ids:
            raise RequestError("logprob_token_ids is not supported on this route: use /v1/chat/completions")
        for item in () if isinstance(self.input, str) else self.input:
            if item.get("type") == "additional_tools":  # a template lists tools in one place
                self.tools += read_struct(item, AddedTools).tools

    def turn(self, messages: list[Message]) -> Turn:
        chat = Chat(
            [{"role": "system", "content": self.instructions}, *messages] if self.instructions else messages,
            [tool.for_chat() for tool in self._functions()],
            self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
            media_options=self.media_options,
        )
        guide = guide_from({"response_format": self.text.format and self.text.format.for_chat()})
        return Turn(chat, self, self.max_output_tokens, guide)

    def echoed(self) -> dict[str, Any]:
        """The settings that a response repeats."""
        tools = [tool for tool in self.tools if not isinstance(tool, CachedSearch)]
        return {name: getattr(self, name) for name in _ECHOED} | {"tools": tools}

    def call_fields(self) -> dict[str, dict[str, str]]:
        """The fields that say what a call is of, by the name that the model writes."""
        called = {each.name: {"type": "custom_tool_call"} for each in self._functions() if isinstance(each, CustomTool)}
        for group in (each for each in self.tools if isinstance(each, Namespace)):
            for tool in group.tools:
                called.setdefault(full_name(group.name, tool.name), {}).update(namespace=group.name, name=tool.name)
        return called

    def _functions(self) -> Iterator[FunctionTool | CustomTool]:
        for tool in self.tools:
            if isinstance(tool, Namespace):
                yield from map(tool.flattened, tool.tools)
            elif not isinstance(tool, CachedSearch):
                yield tool


def full_name(namespace: str | None, name: str) -> str:
    """By which the model knows a function. "functions" is the namespace of those that have none."""
    return f"{namespace}.{name}" if namespace and namespace != "functions" else name


def messages_from(items: Iterable[dict[str, Any]]) -> list[Message]:
    """A reply's thought, text and calls are separate items, and one message."""
    messages: list[Message] = []

    def reply() -> Message:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    def add_call(call_id: str, name: str, arguments: str | Fields) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        reply().setdefault("tool_calls", []).append(call)

    for index, item in enumerate(items):
        match {"type": "message"} | item:
            case {"type": "message", "role": "assistant", "content": content}:
                reply()["content"] += _text(index, content)
            case {"type": "message", "role": "user" | "system" | "developer" as role, "content": content}:
                messages.append({"role": role.replace("developer", "system"), "content": _content(index, content)})
            case {"type": "reasoning"}:
                if thought := _text(index, item.get("content") or item.get("summary") or ""):
                    reply()["reasoning_content"] = thought
            case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
                add_call(call_id, full_name(item.get("namespace"), name), arguments)
            case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(name), "input": str(text)}:
                add_call(call_id, full_name(item.get("namespace"), name), {"input": text})
            case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(call_id), "output": given}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(index, given)})
            case {"type": "additional_tools"}:
                pass  # the request has taken them
            case {"type": str(kind)} if kind in _NEEDS:
                raise RequestError(f"input[{index}] is a {kind} that needs {_NEEDS[kind]}")
            case {"type": kind}:
                known = ", ".join([*_NEEDS, "reasoning", "item_reference"])
                raise RequestError(f"input[{index}] has the type {reprlib.repr(kind)}: use {known}")
    return messages


def _content(index: int, content: Any) -> str | list[dict[str, Any]]:
    if not isinstance(content, str | list):
        raise RequestError(f"the content of input[{index}] must be a string or a list of parts")
    return content if isinstance(content, str) else [_part(index, part) for part in content]


def _text(index: int, content: Any) -> str:
    if isinstance(parts := _content(index, content), str):
        return parts
    if any(part["type"] != "text" for part in parts):
        raise RequestError(f"input[{index}] is the assistant's, so it can hold only text")
    return "".join(part["text"] for part in parts)


def _part(index: int, part: Any) -> dict[str, Any]:
    match part:
        case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url, "detail": part.get("detail") or "auto"}}
        case {"type": "input_audio", "input_audio": sound}:
            return {"type": "input_audio", "input_audio": sound}
    kinds = "input_text, output_text, input_audio, or input_image with an `image_url`"
    raise RequestError(f"input[{index}] has the part {reprlib.repr(part)}: use {kinds}")
