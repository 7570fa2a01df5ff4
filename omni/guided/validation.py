"""Checks finished JSON against the schema as its author wrote it, for what a grammar can't express."""

import json
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry

_TAG_LISTS = ("triggered_tags", "tags_with_separator")
_LIMIT_SECONDS = 2.0


def validator_of(schema: dict[str, Any] | bool) -> Any:
    draft = schema.get("$schema") if isinstance(schema, dict) else None
    named = {"$schema": draft} if isinstance(draft, str) and "draft-03" not in draft else {}
    return validator_for(named, Draft202012Validator)(schema, registry=Registry())  # the default one fetches URLs


def check_json(text: str, layout: dict[str, Any]) -> None:
    """Raise `ValueError` unless the JSON in `text` is valid. `layout`, a structural-tag format, says where it is."""
    # Signals reach only the main thread, where `omni serve` and `Engine` run their step loop.
    with _time_limit() if threading.current_thread() is threading.main_thread() else nullcontext():
        _check(text, layout)


def _check(text: str, layout: dict[str, Any]) -> None:
    if _is_json(layout):
        _check_value(json.loads(text), layout)
    elif layout["type"] == "tag":
        _check_tags(text, [layout])
    elif layout["type"] in _TAG_LISTS:
        _check_tags(text, layout["tags"])
    elif layout["type"] == "or":
        errors = []
        for element in layout["elements"]:
            try:
                return _check(text, element)
            except ValueError as error:
                errors.append(error)
        raise errors[0]
    return None


def _check_tags(text: str, tags: list[dict[str, Any]]) -> None:
    begins = [tag["begin"] for tag in tags]
    if not all(isinstance(tag["begin"], str) and tag["begin"] and _is_json(tag["content"]) for tag in tags):
        return  # their JSON can't be found without parsing the grammar
    opening = re.compile("|".join(map(re.escape, sorted(begins, key=len, reverse=True))))
    position = 0
    while match := opening.search(text, position):
        value, position = json.JSONDecoder().raw_decode(text, match.end())
        schemas = [tag["content"] for tag in tags if tag["begin"] == match[0]]
        if not any(validator_of(each["json_schema"]).is_valid(value) for each in schemas):
            _check_value(value, schemas[0])


def _is_json(layout: dict[str, Any]) -> bool:
    return bool(layout["type"] == "json_schema" and layout.get("style", "json") == "json")


def _check_value(value: Any, layout: dict[str, Any]) -> None:
    if error := best_match(validator_of(layout["json_schema"]).iter_errors(value)):
        raise ValueError(f"{error.message:.200}, at {error.json_path}")


@contextmanager
def _time_limit() -> Iterator[None]:
    """A schema's pattern can backtrack for hours, on the step loop, and only a signal interrupts `re`."""

    def give_up(*_: object) -> None:
        raise TimeoutError(f"validating the output took over {_LIMIT_SECONDS:g} s: simplify the schema's patterns")

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _LIMIT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
