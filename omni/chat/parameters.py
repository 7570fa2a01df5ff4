"""A function's parameters, for the formats that write each value as bare text."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

from omni.options.tools import Function

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
JSON_TYPES = frozenset((*_TYPE_NAMES.values(), "null"))
_SPELLINGS = {"True": True, "False": False, "None": None}  # Python's, which many templates write, and so models too


def properties_of(function: Function) -> dict[str, Any]:
    """The schema of each named parameter, from any branch of the function's own."""
    found: dict[str, Any] = {}
    for branch in _branches(function.parameters, function):
        for key, schema in _mapping(branch.get("properties")).items():
            found[key] = {"anyOf": [found[key], schema]} if key in found else schema
    return found


def other_values_of(function: Function) -> Any:
    """The schema of a parameter that has no name there, or False if it isn't meant to have any."""
    branches = _branches(function.parameters, function)
    given = [each["additionalProperties"] for each in branches if "additionalProperties" in each]
    names_none = bool(function.parameters) and not any("properties" in each for each in branches)
    return next((each for each in given if each is not False), names_none and not given)


def python_spellings_of(function: Function, key: str) -> list[str]:
    """Of the values that a parameter may have. None of them could be a string that it takes."""
    forms = list(_forms_of(function, key))
    allowed = [
        word for word, value in _SPELLINGS.items() if {(_type_of(value), None), (_type_of(value), value)} & {*forms}
    ]
    return [] if ("string", None) in forms else allowed


def types_of(function: Function, key: str) -> frozenset[str]:
    """The JSON types that a parameter's values may have."""
    return frozenset(name for name, _ in _forms_of(function, key)) or JSON_TYPES


def choices_of(function: Function, key: str) -> list[str]:
    """The only strings that a parameter may be, if its schema lists them."""
    strings = [value for name, value in _forms_of(function, key) if name == "string"]
    return [] if None in strings else strings


def _type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def typed(text: str, function: Function, key: str) -> Any:
    """Text that reads as a value of the parameter's type is that value. transformers' casts follow no `$ref`."""
    types, choices, word = types_of(function, key), choices_of(function, key), text.strip()
    if text in choices or word in choices:
        return text if text in choices else word
    with suppress(ValueError, RecursionError):
        value = _SPELLINGS[word] if word in _SPELLINGS else json.loads(word, parse_constant=int)
        kinds = {"integer", "number"} if _type_of(value) == "integer" else {_type_of(value)}
        if not isinstance(value, str) and (kinds & types or "string" not in types):
            return value
    return text


def _forms_of(function: Function, key: str) -> Iterator[tuple[str, Any]]:
    """Each type that it may have, with the one string or boolean that it then is, or None for any."""
    listed = (_mapping(branch.get("properties")) for branch in _branches(function.parameters, function))
    schemas = [properties[key] for properties in listed if key in properties] or [other_values_of(function)]
    for schema in _branches({"anyOf": schemas}, function):
        match schema:
            case {"const": _} | {"enum": list()}:
                for value in [schema["const"]] if "const" in schema else schema["enum"]:
                    yield _type_of(value), value if isinstance(value, str | bool) else None
            case {"type": names}:
                yield from ((str(name), None) for name in (names if isinstance(names, list) else [names]))


def _branches(schema: Any, function: Function) -> list[dict[str, Any]]:
    """The schema, and those that its references and unions lead to."""
    found, followed = [_mapping(schema)], set()
    for each in found:  # it grows
        if isinstance(path := each.get("$ref"), str) and path not in followed:
            followed.add(path)
            found.append(
                reduce(lambda node, step: _mapping(node.get(step)), path.split("/")[1:], function.parameters or {})
            )
        for branches in map(each.get, ("anyOf", "oneOf", "allOf")):
            found += map(_mapping, branches) if isinstance(branches, list) else ()
    return found


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
