"""How each family of models writes tool calls. A new one is an entry of `CALL_FORMATS`."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

NAME, KEY = "FUNCTION_NAME", "PARAMETER_NAME"  # stand for a function's and a parameter's, in marks
GENERIC = "generic"  # the parser that leaves the template's own way with tools unused
_GEMMA_STRING_OR_KEY = re.compile(r'<\|"\|>.*?<\|"\|>|(?<=[{,])\s*([^][{}<:,\s][^][{}<:,]*?)\s*:', re.DOTALL)


class Pairs(NamedTuple):
    """The marks around each argument, for a style that xgrammar lacks."""

    begin: str
    end: str = ""  # with none, values are Python's literals
    separator: str = ""


class Tag(NamedTuple):
    """The marks around one call's arguments, and their style: xgrammar's name for it, or our own."""

    begin: str
    end: str
    style: str | Pairs = "json"
    excludes: tuple[str, ...] = ()  # from strings
    suffix: str = ""  # a pattern for what may follow the arguments


def _parsed(text: str, parser: str, **settings: Any) -> Any:
    from transformers.utils.chat_parsing.content_parsers import CONTENT_PARSERS  # slow to import

    if parser not in CONTENT_PARSERS:
        raise ValueError(f"this release of transformers has no {parser} parser")
    return CONTENT_PARSERS[parser](text, settings)


def _xml(key: str, value_end: str) -> Callable[[str], Any]:
    return lambda text: _parsed(text, "xml-inline", tag_pattern=rf"{key}(?P<value>.*?){value_end}")


def _gemma(text: str) -> Any:
    """transformers would quote only the keys that are words."""
    quoted = _GEMMA_STRING_OR_KEY.sub(lambda found: f'"{found[1]}":' if found[1] else found[0], text)
    return _parsed(quoted, "json", string_delims=[['<|"|>', '<|"|>']])


def _python(text: str) -> Any:
    return _parsed("[" + text.replace(")\n", "), ") + "]", "python-call-list")


@dataclass(frozen=True)
class CallFormat:
    marks: str | Tag  # or xgrammar's name for a format that it knows
    trigger: str = ""  # what commits free text to a call
    read: Callable[[str], Any] = json.loads  # a call's arguments, or a list's calls
    gives_text: bool = False  # `read` leaves the values' types to the schema
    block: tuple[str, str] = ("", "")  # around all of a reply's calls
    is_list: bool = False  # the block is read whole
    separator: str | None = None  # None is any line breaks
    ends_reply: bool = False  # no text can follow a call
    closing: str = ""  # a pattern for a call's end, if its mark doesn't tell
    other_marks: tuple[str, ...] = ()  # that may stand before or after calls
    other_begins: tuple[str, ...] = ()  # that models write, though their templates don't

    @cached_property
    def _tags(self) -> list[Tag]:
        if isinstance(self.marks, Tag):
            return [self.marks]
        from xgrammar import get_model_structural_tag  # slow to import

        tool = {"type": "function", "function": {"name": NAME}}
        built_in = get_model_structural_tag(self.marks, [tool], "required", reasoning=False)
        return list(_tags_in(built_in.format.model_dump()))

    @property
    def tag(self) -> Tag:
        return self._tags[0]

    @property
    def begins(self) -> list[str]:
        """Each way in which a call may begin."""
        return [*(each.begin for each in self._tags), *self.other_begins]

    @property
    def triggers(self) -> list[str]:
        return [self.trigger, *(each.partition(NAME)[0] for each in self.other_begins)]

    @property
    def streams(self) -> bool:
        """Whether the arguments are JSON as they stand, and so can go out before they are whole."""
        return self.read is json.loads

    def field(self, names: Iterable[str]) -> dict[str, Any]:
        """Of a response template. Its text is a call's arguments or a whole list, and its value is the call's name."""
        if self.is_list:
            opening, closing = map(re.escape, self.block)
        else:
            name = "|".join(map(re.escape, names))
            opening = "|".join(_opening(begin, name) for begin in self.begins)
            closing = re.escape(self.tag.end)
        patterns = {"open_pattern": opening, "close_pattern": self.closing or closing}
        return patterns | {"transform": "" if self.is_list else "{name}"}

    def skipped(self) -> list[str]:
        """Patterns for the marks that are no part of any call, nor of the text."""
        return [re.escape(mark) for mark in (*(() if self.is_list else self.block), *self.other_marks) if mark]

    def written(self, calls: Iterable[tuple[str, dict[str, Any] | None]]) -> str:
        """For a template that writes no calls. Arguments of None are written as an ellipsis."""
        tag, texts = self.tag, []
        for name, arguments in calls:
            if isinstance(pairs := tag.style, Pairs):
                listed = [pairs.begin.replace(KEY, key) + _dump(value) for key, value in (arguments or {}).items()]
                text = "..." if arguments is None else pairs.separator.join(each + pairs.end for each in listed)
            else:
                text = "{...}" if arguments is None else _dump(arguments)
            texts.append(tag.begin.replace(NAME, name) + text + tag.end)
        return self.block[0] + ("\n" if self.separator is None else self.separator).join(texts) + self.block[1]


def _tags_in(layout: Any) -> Iterator[Tag]:
    match layout:
        case {"begin": str(begin), "end": str(end), "content": {"style": str(style), "excludes": excludes}}:
            # With no arguments between them, the two marks share their line break. Arguments may begin with one.
            shares = style != "json" and end.startswith("\n")
            yield Tag(begin.removesuffix("\n" * shares), end, style, tuple(excludes))
        case dict() | list():
            for each in layout.values() if isinstance(layout, dict) else layout:
                yield from _tags_in(each)


def _opening(begin: str, name: str) -> str:
    before, *after = map(re.escape, begin.split(NAME))
    # Where no mark follows, one name could be taken for the beginning of another.
    return f"{before}(?P<name>{name}){'(?P=name)'.join(after)}" + (r"(?=\s?[<{])" if begin.endswith(NAME) else "")


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _outside(closing: str, value_start: str, value_end: str) -> str:
    """A closing that doesn't count inside a value."""
    return rf"{closing}(?<!{value_start}(?:(?!{value_end}).)*)"


def _mistral_list(start: str) -> CallFormat:
    tag = Tag(f'{{"name": "{NAME}", "arguments": ', "}", suffix='(, "id": "[A-Za-z0-9]{9}")?')
    return CallFormat(
        tag,
        "[TOOL_CALLS]",
        lambda text: json.loads(f"[{text}]"),
        block=(start, "]"),
        is_list=True,
        separator=", ",
        ends_reply=True,
        closing=r"\]\Z",
    )


_PYTHON_CALL = Tag(f"{NAME}(", ")", Pairs(f"{KEY}=", separator=", "))
_DEEPSEEK_BLOCK = "<\uff5ctool▁calls▁begin\uff5c>", "<\uff5ctool▁calls▁end\uff5c>"
_DSML = "\uff5cDSML\uff5c "
_HERMES = CallFormat("qwen_3", "<tool_call>")
CALL_FORMATS = {
    "hermes": _HERMES,
    "qwen": _HERMES,
    "qwen3_coder": CallFormat(
        "qwen_3_5",
        "<tool_call>",
        _xml(r"<parameter=(?P<key>[^>]+)>\n?", r"\n?</parameter>"),
        gives_text=True,
        closing=_outside(r"\n</function>\n</tool_call>", "<parameter=", "</parameter>"),
        other_begins=(f"<function={NAME}>",),
    ),
    "glm": CallFormat(
        "glm_4_7",
        "<tool_call>",
        _xml(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>", "</arg_value>"),
        gives_text=True,
        closing=_outside("</tool_call>", "<arg_value>", "</arg_value>"),
    ),
    "gemma4": CallFormat("gemma_4", "<|tool_call>", _gemma, other_marks=("<|tool_response>",)),
    "harmony": CallFormat(
        "harmony",
        separator="<|start|>assistant",
        ends_reply=True,
        other_begins=tuple(
            f"<|channel|>commentary to=functions.{NAME}{kind}<|message|>"
            for kind in (" <|constrain|>json", " json", "")
        ),
    ),
    "llama3_json": CallFormat(
        "llama",
        '{"name": ',
        separator="; ",
        ends_reply=True,
        closing=r'\}(?:; (?=\{")|\Z)',
        other_begins=(f'{{"type": "function", "name": "{NAME}", "parameters": ',),
        other_marks=("<|python_tag|>",),
    ),
    "mistral": CallFormat(
        Tag(f"[TOOL_CALLS]{NAME}[ARGS]", ""),
        "[TOOL_CALLS]",
        separator="",
        ends_reply=True,
        closing=r"(?<=\})(?=\[TOOL_CALLS\])",
    ),
    "mistral_v3": _mistral_list("[TOOL_CALLS] ["),
    "mistral_nemo": _mistral_list("[TOOL_CALLS]["),
    "lfm2": CallFormat(
        _PYTHON_CALL,
        "<|tool_call_start|>",
        _python,
        block=("<|tool_call_start|>[", "]<|tool_call_end|>"),
        is_list=True,
        separator=", ",
    ),
    "olmo3": CallFormat(
        _PYTHON_CALL,
        "<function_calls>",
        _python,
        block=("<function_calls>", "</function_calls>"),
        is_list=True,
        separator="\n",
    ),
    "deepseek_v3": CallFormat("deepseek_r1", _DEEPSEEK_BLOCK[0], block=_DEEPSEEK_BLOCK, separator="\n"),
    "deepseek_v31": CallFormat("deepseek_v3_1", _DEEPSEEK_BLOCK[0], block=_DEEPSEEK_BLOCK, separator=""),
    "deepseek_v41": CallFormat(
        "deepseek_v4_1",
        f"<{_DSML}calls>",
        _xml(rf'<{_DSML}parameter name="(?P<key>[^"]+)" string="\w+">', f"</{_DSML}parameter>"),
        gives_text=True,
        block=(f"<{_DSML}calls>\n", f"</{_DSML}calls>"),
        separator="",
    ),
    "inkling": CallFormat(
        Tag(f'{NAME}<|content_invoke_tool_json|>{{"name":"{NAME}","args":', "}<|end_message|>"),
        separator="<|message_model|>",
        ends_reply=True,
    ),
    "muse": CallFormat(
        Tag(
            f' to={NAME}<|message|><atem:function_calls>\n<atem:invoke name="{NAME}">\n',
            "</atem:invoke>\n</atem:function_calls>",
            Pairs(f'<atem:parameter name="{KEY}">', "</atem:parameter>\n"),
        ),
        read=_xml('<atem:parameter name="(?P<key>[^"]+)">', "</atem:parameter>\n"),
        gives_text=True,
        separator="<|eom|><|start|>assistant",
        ends_reply=True,
    ),
}


def check_parser(name: str | None) -> None:
    if name not in (None, GENERIC, *CALL_FORMATS):
        raise ValueError(
            f"--tool-call-parser {name!r:.100} is unknown: choose from {', '.join(CALL_FORMATS)}, {GENERIC}"
        )
