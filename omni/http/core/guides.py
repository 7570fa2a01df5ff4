"""The ways in which OpenAI, vLLM and llama.cpp ask for constrained output, as a `Guide`."""

from typing import Any, Literal

import msgspec

from omni.errors import RequestError, reraising
from omni.http.core.bodies import Fields, read_struct
from omni.options.guide import STRICT, Guide

_KIND_OF = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
_KIND_OF |= {"grammar": "grammar", "json_schema": "json"}

_ANY_OBJECT = {"type": "object"}


class _NamedSchema(msgspec.Struct):
    schema: Any = msgspec.field(default_factory=_ANY_OBJECT.copy)
    strict: bool | None = None


class _ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: _NamedSchema | None = None
    schema: Any = None  # where llama.cpp puts it


class _StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Any = None
    json_object: bool | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None  # true asks for what is the default here


class GuideFields(msgspec.Struct):
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    grammar: str | None = None
    json_schema: Any = None


def guide_from(fields: Fields) -> Guide | None:
    """The checked guide that a request's body asks for."""
    given = read_struct(fields, GuideFields)
    outputs = given.structured_outputs or _StructuredOutputs()
    ways = {name: (kind, getattr(given, name)) for name, kind in _KIND_OF.items()}
    if (wanted := given.response_format) and wanted.type == "structural_tag":
        ways["response_format"] = "structural_tag", fields["response_format"]
    elif wanted:
        ways["response_format"] = "json", _schema_in(wanted)
    for kind in ("json", "regex", "choice", "grammar", "structural_tag"):
        ways[f"structured_outputs.{kind}"] = kind, getattr(outputs, kind)
    ways["structured_outputs.json_object"] = "json", _ANY_OBJECT if outputs.json_object else None
    asked = [name for name, (_, value) in ways.items() if value is not None]
    whitespace = _whitespace_pattern(given.guided_whitespace_pattern, outputs)
    if len(asked) > 1:
        raise RequestError(f"{' and '.join(asked)} each constrain the output: give only one")
    if not asked:
        if whitespace is not None or given.structured_outputs:
            name = "structured_outputs" if given.structured_outputs else "guided_whitespace_pattern"
            raise RequestError(f"{name} is given, but no constraint: add a JSON Schema, or leave it out")
        return None
    kind, value = ways[asked[0]]
    with reraising(ValueError, RequestError, asked[0]):
        return Guide(**{kind: value}, whitespace_pattern=whitespace).checked()


def _schema_in(wanted: _ResponseFormat) -> Any:
    schema = wanted.json_schema.schema if wanted.json_schema else wanted.schema
    if wanted.type == "text" and schema is not None:
        raise RequestError('response_format has a schema, but its type is "text": make it "json_schema"')
    if wanted.type == "json_schema" and schema is None:
        raise RequestError('response_format of type "json_schema" needs {"json_schema": {"schema": ...}}')
    if wanted.json_schema and wanted.json_schema.strict is False and isinstance(schema, dict):
        return schema | {STRICT: False}
    return _ANY_OBJECT if schema is None and wanted.type == "json_object" else schema


def _whitespace_pattern(older: str | None, outputs: _StructuredOutputs) -> str | None:
    patterns = [each for each in (older, outputs.whitespace_pattern) if each is not None]
    if len(patterns) + bool(outputs.disable_any_whitespace) > 1:
        raise RequestError("give only one of guided_whitespace_pattern, whitespace_pattern and disable_any_whitespace")
    if outputs.disable_any_whitespace is False and not patterns and (outputs.json is not None or outputs.json_object):
        return r"\s*"
    return patterns[0] if patterns else None
