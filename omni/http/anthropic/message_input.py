"""The bodies of Anthropic's routes, and the chat that they mean."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import msgspec

from omni.errors import RequestError
from omni.http.core.bodies import Fields, Strict
from omni.http.core.errors import HttpError
from omni.http.core.generation import Generation
from omni.http.core.turn import Chat, Turn
from omni.options.guide import Guide
from omni.options.tools import Function, FunctionTool, ToolChoice
from omni.tokenizer.chat_template import SWITCHES, ReasoningEffort


class AnthropicMessage(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class AnthropicTool(Strict):
    name: str
    type: Literal["custom"] = "custom"  # the others are run by Anthropic's servers, or described by them
    input_schema: dict[str, Any] | None = None
    description: str | None = None
    strict: bool | None = None
    # Hints.
    cache_control: Any = None
    eager_input_streaming: bool | None = None


class AnthropicToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> ToolChoice:
        if self.type == "tool":
            return FunctionTool(Function(self.name))
        return "required" if self.type == "any" else self.type


class Thinking(Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    # Hints: a thought has no limit of its own, and always comes whole.
    budget_tokens: int | None = None
    display: str | None = None


class OutputFormat(Strict):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Strict):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class CountRequest(Generation, kw_only=True):
    messages: list[AnthropicMessage]
    system: str | list[dict[str, Any]] = ""
    tools: list[AnthropicTool] = []
    tool_choice: AnthropicToolChoice = msgspec.field(default_factory=AnthropicToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    chat_template_kwargs: dict[str, Any] = {}
    media_options: dict[str, Any] = {}
    # Hints. The last is leave to drop old thoughts and results, which a template does by its own rules.
    cache_control: Any = None
    speed: str | None = None
    context_management: Any = None

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        if fields.get("thread") is not None:  # on this code, Anthropic's clients send whole conversations instead
            raise HttpError(400, "thread is not supported: send the whole conversation", "thread_unsupported_request")
        return super().parse(fields)

    def chat(self) -> Chat:
        given = [AnthropicMessage("system", self.system), *self.messages] if self.system else self.messages
        functions = [Function(each.name, each.description, each.input_schema, each.strict) for each in self.tools]
        switches = dict.fromkeys(SWITCHES, self.thinking.type != "disabled") if self.thinking else {}
        return Chat(
            [message for each in given for message in _chat_messages(each)],
            [FunctionTool(each) for each in functions],
            self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self.output_config.effort,
            continue_final_message=bool(given) and given[-1].role == "assistant",
            chat_template_kwargs=switches | self.chat_template_kwargs,
            media_options=self.media_options,
        )


class MessagesRequest(CountRequest, kw_only=True):
    max_tokens: Annotated[int, msgspec.Meta(ge=0)]
    stop_sequences: list[str] = []
    stream: bool = False

    def turn(self) -> Turn:
        if self.logprob_token_ids or self.stop is not None:
            raise RequestError("logprob_token_ids and stop are not supported on this route: it has stop_sequences")
        wanted, generation = self.output_config.format, msgspec.structs.replace(self, stop=self.stop_sequences or None)
        return Turn(self.chat(), generation, self.max_tokens, Guide(json=wanted.schema) if wanted else None)


def _chat_messages(given: AnthropicMessage) -> Iterator[Fields]:
    """Each tool's result is a message of its own, and they come first."""
    message: Fields = {"role": given.role, "content": []}
    has_results = False
    for block in _blocks(given.content):
        match given.role, block:
            case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                mark = [{"type": "text", "text": "Error:"}] if block.get("is_error") else []
                parts = list(map(_part, mark + _blocks(block.get("content") or "")))
                has_results = True
                yield {"role": "tool", "tool_call_id": call_id, "content": parts}
            case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                message.setdefault("tool_calls", []).append(call)
            case "assistant", {"type": "thinking", "thinking": str(thought)}:
                message["reasoning_content"] = message.get("reasoning_content", "") + thought
            case _:
                message["content"].append(_part(block))
    if message["content"] or not has_results:
        yield message


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _part(block: Any) -> Fields:
    match block:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "document", "citations": {"enabled": True}}:
            raise RequestError("a document's citations are not supported: turn them off")
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            heading = [str(block[name]) for name in ("title", "context") if block.get(name)]
            return {"type": "text", "text": "\n\n".join([*heading, text])}
        case {"type": "image", "source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
            return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image_url", "image_url": {"url": url}}
    kinds = "text, image, a document of plain text, the assistant's thinking and tool_use, or the user's tool_result"
    raise RequestError(f"a message has the block {reprlib.repr(block)}: use {kinds}")
