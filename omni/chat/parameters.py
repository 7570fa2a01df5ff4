"""A function's parameters, for the formats that write each value as bare text."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from omni.options.tools import Function

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ANY_TYPE = frozenset((*_TYPE_NAMES.values(), "null"))
PYTHON_SPELLINGS = {"True": True, "False": False, "None": None}  # which many templates write, and so models too


def properties_of(function: Function) -> dict[str, Any]:
    properties = (function.parameters or {}).get("properties")
    return properties if isinstance(properties, dict) else {}


def types_of(function: Function, key: str) -> frozenset[str]:
    """The JSON types that a parameter's values may have."""
    return frozenset(name for name, _ in _forms_of(function, key)) or _ANY_TYPE


def choices_of(function: Function, key: str) -> list[str]:
    """The only strings that a parameter may be, if its schema lists them."""
    strings = [value for name, value in _forms_of(function, key) if name == "string"]
    return [] if None in strings else strings


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def typed(text: str, function: Function, key: str) -> Any:
    """Text that reads as a value of the parameter's type is that value. transformers' casts follow no `$ref`."""
    types, choices, word = types_of(function, key), choices_of(function, key), text.strip()
    if text in choices or word in choices:
        return text if text in choices else word
    with suppress(ValueError, RecursionError):
        value = PYTHON_SPELLINGS[word] if word in PYTHON_SPELLINGS else json.loads(word, parse_constant=int)
        kinds = {"integer", "number"} if type_of(value) == "integer" else {type_of(value)}
        if not isinstance(value, str) and (kinds & types or "string" not in types):
            return value
    return text


def _forms_of(function: Function, key: str) -> Iterator[tuple[str, Any]]:
    """Each type that it may have, with the one value that it then is, or None for any."""
    pending, followed = [properties_of(function).get(key)], set()
    for schema in pending:  # it grows
        match schema:
            case {"const": value}:
                yield type_of(value), value
            case {"enum": list(values)}:
                yield from ((type_of(value), value) for value in values)
            case {"type": names}:
                yield from ((str(name), None) for name in (names if isinstance(names, list) else [names]))
            case {"$ref": str(path)} if path not in followed:
                followed.add(path)
                target: Any = function.parameters
                for step in path.split("/")[1:]:
                    target = target.get(step) if isinstance(target, dict) else None
                pending.append(target)
            case {"anyOf": list(branches)} | {"oneOf": list(branches)} | {"allOf": list(branches)}:
                pending += branches
