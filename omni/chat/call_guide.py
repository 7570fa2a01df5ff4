"""The guide that holds a reply's calls to the model's format and to the tools' schemas."""

import re
from collections.abc import Collection
from typing import Any

from omni.chat.call_formats import KEY, NAME, CallFormat, Pairs, Tag
from omni.chat.framings import Framing
from omni.chat.parameters import PYTHON_SPELLINGS, choices_of, properties_of, type_of, types_of
from omni.guided.preamble import GAP
from omni.options.guide import STRICT, Guide
from omni.options.tools import Function, Offer

Layout = dict[str, Any]  # one of xgrammar's structural-tag formats

_PYTHON_NAME = r"[A-Za-z_][A-Za-z0-9_]*([-.][A-Za-z0-9_]+)*"
# A string is a recursion, since xgrammar masks a repeat of choices hundreds of times more slowly.
_PYTHON_LITERALS = r"""
string ::= "'" single | "\"" double
single ::= "'" | [^'\\\n\r] single | escape single
double ::= "\"" | [^"\\\n\r] double | escape double
escape ::= "\\" [\\'"/bfnrt]
integer ::= "-"? ("0" | [1-9] [0-9]{0,14})
number ::= integer ("." [0-9]+)?
boolean ::= "True" | "False" | "true" | "false"
null ::= "None" | "null"
array ::= "[" (value ("," " "? value)*)? "]"
object ::= "{" (string ":" " "? value ("," " "? string ":" " "? value)*)? "}"
value ::= string | number | boolean | null | array | object
"""
_PYTHON_TYPES = {"string", "integer", "number", "boolean", "null", "array", "object"}


def call_guide(
    offer: Offer, form: CallFormat, framing: Framing | None, answer: Guide | None, stop_marks: Collection[str]
) -> Guide:
    """What follows the thought. `stop_marks` are tokens that end a request, and so are never part of its text."""
    if answer is not None and (offer.is_forced or answer.json is None or answer.whitespace_pattern is not None):
        raise ValueError(
            "tools and another constraint are both given: only a JSON Schema with no whitespace pattern "
            'goes with tools, and only with tool_choice "auto"'
        )
    if form.is_list:
        form.read("")  # so that a transformers that lacks its parser refuses now
    tags = [
        _tag(tag.begin.replace(NAME, each.name), _arguments(each, tag, offer), "" if tag.end in stop_marks else tag.end)
        for each in offer.functions
        for tag in form.tags
    ]
    how_many = {"stop_after_first": offer.is_single}
    if form.separator is None:
        one = _sequence(_either(*tags), _pattern(GAP))
        calls = one if offer.is_single else {"type": "plus", "content": one}
    else:
        settings = {"separator": form.separator, "at_least_one": True, **how_many}
        calls = {"type": "tags_with_separator", "tags": tags, **settings}
    if form.block[0]:
        tags = [calls := _tag(form.block[0], calls, form.block[1])]
    answer_starts = [_text(each) for each in (framing.answer_starts if framing else ())]
    if offer.is_forced:
        layout = calls
    elif answer is not None:
        layout = _either(calls, _sequence(*answer_starts[:1], _schema(answer.json)))
    elif framing is not None and answer_starts:
        later = _sequence(_text(framing.end), _optional(_sequence(_text(framing.next_message), calls)))
        layout = _either(calls, _sequence(_either(*answer_starts), _free_text(framing.end), _optional(later)))
    elif form.ends_reply:
        layout = _sequence(_free_text(form.trigger), _optional(calls))
    else:
        layout = {"type": "triggered_tags", "triggers": [form.trigger], "tags": tags, **how_many}
    # A guide looks for no JSON to validate inside a sequence. The reply's reader does that, in every format.
    return Guide(structural_tag={"type": "structural_tag", "format": _sequence(layout)})


def schema_of(function: Function) -> dict[str, Any]:
    return {"type": "object"} | (function.parameters or {"properties": {}}) | {STRICT: bool(function.strict)}


def _arguments(function: Function, tag: Tag, offer: Offer) -> Layout:
    if isinstance(tag.style, Pairs):
        return _pairs(function, tag.style)
    schema = schema_of(function)
    if tag.style == "json":
        arguments = _schema({"type": "object"} if function.strict is False and not offer.is_forced else schema)
        return _sequence(arguments, _pattern(tag.suffix)) if tag.suffix else arguments
    if tag.style == "qwen_xml":
        spelled = {key: _with_python_spellings(function, key) for key in properties_of(function)}
        schema = schema | {"properties": spelled}
    return _schema(schema) | {"style": tag.style, "any_order": not function.strict, "excludes": list(tag.excludes)}


def _with_python_spellings(function: Function, key: str) -> Any:
    schema, types = properties_of(function)[key], types_of(function, key)
    words = [word for word, value in PYTHON_SPELLINGS.items() if type_of(value) in types]
    is_open = isinstance(schema, dict) and schema.keys().isdisjoint(("const", "enum"))
    return {"anyOf": [schema, {"enum": words}]} if words and is_open and "string" not in types else schema


def _pairs(function: Function, marks: Pairs) -> Layout:
    keys, separator = list(properties_of(function)), _text(marks.separator)
    for name in () if marks.end else (function.name, *keys):
        if not re.fullmatch(_PYTHON_NAME, name):
            raise ValueError(f"this model writes calls as Python, which can't have the name {name!r:.100}: rename it")
    pairs = [_tag(marks.begin.replace(KEY, key), _value(function, key, marks), marks.end) for key in keys]
    required = schema_of(function).get("required")
    is_required = [isinstance(required, list) and key in required for key in keys]
    if not pairs:
        return _text("")
    if not function.strict:
        listed = {"tags": pairs, "separator": marks.separator, "at_least_one": any(is_required)}
        return {"type": "tags_with_separator", **listed}
    # In the schema's order. Only the first that is written has no separator before it.
    later = [_sequence(separator, pair) for pair in pairs]
    later = [each if needed else _optional(each) for each, needed in zip(later, is_required, strict=True)]
    firsts = range(is_required.index(True) + 1 if any(is_required) else len(pairs))
    ways = _either(*(_sequence(pairs[first], *later[first + 1 :]) for first in firsts))
    return ways if any(is_required) else _optional(ways)


def _value(function: Function, key: str, marks: Pairs) -> Layout:
    whole, types = schema_of(function), types_of(function, key)
    own = properties_of(function)[key]
    shared = {name: whole[name] for name in (STRICT, "$defs", "definitions") if name in whole}
    as_json = _schema((own if isinstance(own, dict) else {}) | shared)
    if marks.end and "string" in types:
        choices = choices_of(function, key)
        return _either(*map(_text, choices)) if choices and len(types) == 1 else _free_text(marks.end)
    if marks.end or function.strict:
        return as_json
    literals = " | ".join(sorted(types & _PYTHON_TYPES)) or "value"
    return _either(as_json, {"type": "grammar", "grammar": f"root ::= {literals}{_PYTHON_LITERALS}"})


def _schema(schema: Any) -> Layout:
    return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": 1}


def _tag(begin: str, content: Layout, end: str) -> Layout:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _text(text: str) -> Layout:
    return {"type": "const_string", "value": text}


def _pattern(pattern: str) -> Layout:
    return {"type": "regex", "pattern": pattern}


def _free_text(until: str) -> Layout:
    return {"type": "any_text", "excludes": [until]}


def _sequence(*elements: Layout) -> Layout:
    return {"type": "sequence", "elements": list(elements)}


def _either(*elements: Layout) -> Layout:
    return {"type": "or", "elements": list(elements)}


def _optional(content: Layout) -> Layout:
    return {"type": "optional", "content": content}
