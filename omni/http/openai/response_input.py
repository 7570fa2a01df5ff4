"""The body of `POST /v1/responses`, and the chat that its fields and items mean."""

import reprlib
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import msgspec

from omni.errors import RequestError
from omni.http.core.bodies import Fields, Strict
from omni.http.core.generation import Generation, StreamOptions
from omni.http.core.guides import guide_from
from omni.http.core.turn import Chat, ReasoningEffort, Turn
from omni.options import tools as chat_tools
from omni.tokenizer.chat_template import Message

_ECHOED = (
    *("instructions", "previous_response_id", "max_output_tokens", "tool_choice", "parallel_tool_calls"),
    *("text", "reasoning", "temperature", "top_p", "metadata", "max_tool_calls"),
)
_NEEDS = {
    "message": "a `content`, and the `role` user, assistant, system or developer",
    "function_call": "a `call_id`, a `name` and `arguments`, as strings",
    "function_call_output": "a `call_id` and an `output`",
}
_ITEMS = "An item may be a `reasoning`, or an `item_reference` with the `id` of a stored one. " + " ".join(
    f"A `{kind}` needs {needs}." for kind, needs in _NEEDS.items()
)


class NamedFunction(Strict, tag="function"):
    name: str

    def for_chat(self) -> chat_tools.Tool:
        return chat_tools.FunctionTool(chat_tools.Function(**msgspec.structs.asdict(self)))


class FunctionTool(NamedFunction, omit_defaults=False):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Namespace(Strict, tag="namespace", omit_defaults=False):
    name: str
    tools: list[FunctionTool]
    description: str = ""

    def flattened(self, tool: FunctionTool) -> FunctionTool:
        """Chat templates know only a flat list of functions."""
        description = "\n".join(filter(None, [self.description, tool.description])) or None
        return msgspec.structs.replace(tool, name=full_name(self.name, tool.name), description=description)


class CachedSearch(Strict, tag="web_search"):
    """Codex offers by default a search of the server's own copy of the web. There is none, so it is never called."""

    external_web_access: bool = True

    def __post_init__(self) -> None:
        if self.external_web_access:
            raise ValueError("the tool web_search is not supported: give the model a function that searches")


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


class ResponsesRequest(Generation, kw_only=True):
    switched_off = {"background": False, "truncation": "disabled", "top_logprobs": 0}

    input: Annotated[str | list[dict[str, Any]], msgspec.Meta(description=_ITEMS)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    tools: list[FunctionTool | Namespace | CachedSearch] = []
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

    def call_names(self) -> dict[str, dict[str, str]]:
        """The fields that name a call, by the name that the model writes, for each function in a namespace."""
        return {
            full_name(group.name, tool.name): {"namespace": group.name, "name": tool.name}
            for group in self.tools
            if isinstance(group, Namespace)
            for tool in group.tools
        }

    def _functions(self) -> Iterator[FunctionTool]:
        for tool in self.tools:
            if isinstance(tool, Namespace):
                yield from map(tool.flattened, tool.tools)
            elif isinstance(tool, FunctionTool):
                yield tool


def full_name(namespace: str | None, name: str) -> str:
    """By which the model knows a function."""
    return f"{namespace}.{name}" if namespace else name


def messages_from(items: Iterable[dict[str, Any]]) -> list[Message]:
    """A reply's thought, text and calls are separate items, and one message."""
    messages: list[Message] = []

    def reply() -> Message:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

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
                function = {"name": full_name(item.get("namespace"), name), "arguments": arguments}
                call = {"id": call_id, "type": "function", "function": function}
                reply().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(index, output)})
            case {"type": "message" | "function_call" | "function_call_output" as kind}:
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
