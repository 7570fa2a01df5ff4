"""The functions that a model may call, in the shapes of OpenAI's chat API."""

import re
from collections import Counter
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec

_MARKUP = re.compile(r'["\\<{\x00-\x1f]')


class Function(msgspec.Struct, omit_defaults=True):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(msgspec.Struct, tag="function"):
    function: Function


class CustomTool(msgspec.Struct, tag="custom"):
    """Always refused: use a function with a string parameter."""

    def __post_init__(self) -> None:
        raise ValueError('custom tools are not supported: use one of type "function" with a string parameter')


Tool = FunctionTool | CustomTool


class Subset(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedTools(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: Subset


ToolChoice = Literal["auto", "required", "none"] | Tool | AllowedTools


class Offer(NamedTuple):
    """What the options `tools`, `tool_choice` and `parallel_tool_calls` come to."""

    functions: list[Function]  # that may be called. The model is told of all the tools
    is_forced: bool = False
    is_single: bool = False

    @classmethod
    def of(cls, tools: list[Tool], choice: ToolChoice, parallel: bool) -> Self:
        """Raises a `ValueError`."""
        listed = functions_of(tools)
        names = Counter(each.name for each in listed)
        for each in listed:
            if names[each.name] > 1:
                raise ValueError(f"tools has more than one function named {each.name!r}")
            if mark := _MARKUP.search(each.name):
                raise ValueError(f"the name of tool {each.name!r} has {mark[0]!r}, which a call can't: rename it")
            if (kind := (each.parameters or {}).get("type", "object")) != "object":
                raise ValueError(f'the parameters of tool {each.name!r} have type {kind!r}: make it "object"')
        match choice:
            case FunctionTool(function):
                chosen, is_forced, parallel = {function.name}, True, False
            case AllowedTools(subset):
                chosen, is_forced = {each.name for each in functions_of(subset.tools)}, subset.mode == "required"
            case word:
                chosen, is_forced = set() if word == "none" else set(names), word == "required"
        if unknown := chosen - names.keys():
            raise ValueError(f"tool_choice names {min(unknown)!r}, but tools has only {list(names)}")
        if is_forced and not chosen:
            raise ValueError('tool_choice is "required", but there are no tools')
        return cls([each for each in listed if each.name in chosen], is_forced, not parallel)


def check_tools_size(tools: list[Tool], limit_kb: float) -> None:
    size_kb = len(msgspec.json.encode([each.parameters for each in functions_of(tools)])) / 1024
    if tools and size_kb > limit_kb:
        raise ValueError(f"the tools' schemas have {size_kb:.0f} KB: the limit is {limit_kb:g} KB (--max-guide-kb)")


def functions_of(tools: list[Tool]) -> list[Function]:
    return [tool.function for tool in tools if isinstance(tool, FunctionTool)]
