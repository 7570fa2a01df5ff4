"""The guide that holds a reply's calls to the model's format and to the tools' schemas."""

import re
from collections.abc import Collection
from typing import Any

from omni.chat.call_formats import KEY, NAME, CallFormat, Pairs, Tag
from omni.chat.framings import Framing
from omni.chat.parameters import JSON_TYPES, choices_of, other_values_of, properties_of, python_spellings_of, types_of
from omni.guided.preamble import GAP, Preamble
from omni.options.guide import STRICT, Guide
from omni.options.tools import Function, Offer

Layout = dict[str, Any]  # one of xgrammar's structural-tag formats

_MAX_COPIED_CHARS = 2**21  # of a tool's definitions, which each parameter that refers to them needs beside it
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


def call_guide(
    offer: Offer,
    form: CallFormat,
    framing: Framing | None,
    preamble: Preamble,
    answer: Guide | None,
    stops: Collection[str],
) -> Guide:
    """What follows the thought. `stops` are the tokens that end a request, and so are never part of its text."""
    if answer is not None and (offer.is_forced or answer.json is None or answer.whitespace_pattern is not None):
        raise ValueError(
            "tools and another constraint are both given: only a JSON Schema with no whitespace pattern "
            'goes with tools, and only with tool_choice "auto"'
        )
    if form.is_list:
        form.read("")  # so that a transformers that lacks its parser refuses now
    end, how_many = "" if form.tag.end in stops else form.tag.end, {"stop_after_first": offer.is_single}
    tags = [tag for function in offer.functions for tag in _call_tags(function, form, end, offer)]
    if form.separator is None:
        one = _sequence(_either(*tags), _pattern(GAP))
        calls = one if offer.is_single else {"type": "plus", "content": one}
    else:
        calls = _separated(tags, form.separator, at_least_one=True) | how_many
    if form.block[0]:
        tags = [calls := _tag(form.block[0], calls, form.block[1])]
    # Or else a thought that was never closed could pass for text, with its calls inside.
    thought_starts = [preamble.start.strip()] if preamble.start else []
    if framing is not None and framing.next_message:
        layout = _messages(calls, framing, preamble, offer, answer)
    elif offer.is_forced or answer is not None:
        layout = calls if answer is None else _either(calls, _schema(answer.json))
    elif form.ends_reply:
        layout = _sequence(_free_text(*form.triggers, *thought_starts), _optional(calls))
    else:
        layout = {"type": "triggered_tags", "triggers": form.triggers, "tags": tags, "excludes": thought_starts}
        layout |= how_many
    # A guide looks for no JSON to validate inside a sequence. The reply's reader does that, in every format.
    return Guide(structural_tag={"type": "structural_tag", "format": _sequence(layout)})


def schema_of(function: Function) -> dict[str, Any]:
    return {"type": "object"} | (function.parameters or {"properties": {}}) | {STRICT: bool(function.strict)}


def _messages(calls: Layout, framing: Framing, preamble: Preamble, offer: Offer, answer: Guide | None) -> Layout:
    """For a reply whose text and calls are each a message. The prompt may have begun the text's."""
    has_begun = not preamble.answer_start
    to_next = _text(framing.end + framing.next_message)
    if offer.is_forced or answer is not None:
        calls = _sequence(to_next, calls) if has_begun else calls
        return (
            calls if answer is None else _either(calls, _sequence(_text(preamble.answer_start), _schema(answer.json)))
        )
    text = _sequence(_either(*map(_text, framing.answer_starts)), _free_text(framing.end))
    last = _either(calls, _sequence(text, _optional(_text(framing.end))))
    if has_begun:
        return _sequence(_free_text(framing.end), _optional(_either(_text(framing.end), _sequence(to_next, last))))
    return _sequence(_optional(_sequence(text, to_next)), last)


def _call_tags(function: Function, form: CallFormat, end: str, offer: Offer) -> list[Layout]:
    begins = [each.replace(NAME, function.name) for each in form.begins]
    arguments = _arguments(function, form.tag, offer)
    if form.ends_reply and len(begins) > 1:  # no trigger must find them, so they can share one copy of the schema
        return [_tag("", _sequence(_either(*map(_text, begins)), arguments), end)]
    return [_tag(begin, arguments, end) for begin in begins]


def _arguments(function: Function, tag: Tag, offer: Offer) -> Layout:
    if isinstance(tag.style, Pairs):
        return _pairs(function, tag.style)
    schema = schema_of(function)
    if tag.style == "json":
        arguments = _schema({"type": "object"} if function.strict is False and not offer.is_forced else schema)
        return _sequence(arguments, _pattern(tag.suffix)) if tag.suffix else arguments
    if tag.style == "qwen_xml" and isinstance(properties := schema.get("properties"), dict):
        spelled = {key: words for key in properties if (words := python_spellings_of(function, key))}
        schema["properties"] = properties | {
            key: {"anyOf": [properties[key], {"enum": spelled[key]}]} for key in spelled
        }
    return _schema(schema) | {"style": tag.style, "any_order": not function.strict, "excludes": list(tag.excludes)}


def _pairs(function: Function, marks: Pairs) -> Layout:
    properties, required = properties_of(function), schema_of(function).get("required")
    for name in () if marks.end else (function.name, *properties):
        if not re.fullmatch(_PYTHON_NAME, name):
            raise ValueError(f"this model writes calls as Python, which can't have the name {name!r:.100}: rename it")
    if repr(properties).count("$ref") * len(repr(function.parameters)) > _MAX_COPIED_CHARS:
        raise ValueError(
            f"tool {function.name!r} has too many references to large definitions for this model: inline them"
        )
    pairs = [
        _tag(marks.begin.replace(KEY, key), _value(function, key, schema, marks), marks.end)
        for key, schema in properties.items()
    ]
    is_required = [isinstance(required, list) and key in required for key in properties]
    if (others := other_values_of(function)) is not False:
        before, after = marks.begin.split(KEY)
        any_pair = _sequence(_pattern(_PYTHON_NAME), _text(after), _value(function, KEY, others, marks))
        pairs.append(_tag(before, any_pair, marks.end))
    elif function.strict and any(is_required):
        # In the schema's order, with each separator toward a pair that must come.
        first, separator = is_required.index(True), _text(marks.separator)
        later = [(_sequence(separator, pairs[at]), is_required[at]) for at in range(first + 1, len(pairs))]
        earlier = [_optional(_sequence(pair, separator)) for pair in pairs[:first]]
        return _sequence(*earlier, pairs[first], *(each if needed else _optional(each) for each, needed in later))
    return _separated(pairs, marks.separator, at_least_one=any(is_required)) if pairs else _text("")


def _value(function: Function, key: str, schema: Any, marks: Pairs) -> Layout:
    whole, types, choices = schema_of(function), types_of(function, key), choices_of(function, key)
    shared = (STRICT, "$defs", "definitions") if "$ref" in repr(schema) else (STRICT,)
    as_json = _schema(
        (schema if isinstance(schema, dict) else {}) | {name: whole[name] for name in shared if name in whole}
    )
    if marks.end and "string" in types:
        return _either(*map(_text, choices)) if choices and len(types) == 1 else _free_text(marks.end)
    if marks.end or function.strict:
        return as_json
    if choices:
        return _either(as_json, *(_text(f"'{each}'") for each in choices if repr(each) == f"'{each}'"))
    literals = " | ".join(sorted(types & JSON_TYPES)) or "value"
    return _either(as_json, {"type": "grammar", "grammar": f"root ::= {literals}{_PYTHON_LITERALS}"})


def _separated(tags: list[Layout], separator: str, *, at_least_one: bool) -> Layout:
    return {"type": "tags_with_separator", "tags": tags, "separator": separator, "at_least_one": at_least_one}


def _schema(schema: Any) -> Layout:
    return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": 1}


def _tag(begin: str, content: Layout, end: str) -> Layout:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _text(text: str) -> Layout:
    return {"type": "const_string", "value": text}


def _pattern(pattern: str) -> Layout:
    return {"type": "regex", "pattern": pattern}


def _free_text(*excludes: str) -> Layout:
    return {"type": "any_text", "excludes": list(excludes)}


def _sequence(*elements: Layout) -> Layout:
    return {"type": "sequence", "elements": list(elements)}


def _either(*elements: Layout) -> Layout:
    return {"type": "or", "elements": list(elements)}


def _optional(content: Layout) -> Layout:
    return {"type": "optional", "content": content}
