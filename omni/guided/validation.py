"""Checks finished JSON against the schema as its author wrote it, for what a grammar can't express."""

import gc
import json
import math
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry

from omni.options.guide import STRICT

_TAG_LISTS = ("triggered_tags", "tags_with_separator")
_POLL_SECONDS = 0.02
_LIMIT_SECONDS = 0.1
_SECONDS_PER_CHARACTER = 2e-5  # on top, since long output takes long even under a plain schema


def validator_of(schema: dict[str, Any] | bool) -> Any:
    draft = schema.get("$schema") if isinstance(schema, dict) else None
    named = {"$schema": draft} if isinstance(draft, str) and "draft-03" not in draft else {}
    return validator_for(named, Draft202012Validator)(schema, registry=Registry())  # the default one fetches URLs


def is_strict(schema: dict[str, Any] | bool) -> bool:
    return isinstance(schema, bool) or schema.get(STRICT) is not False


def check_json(text: str, layout: dict[str, Any]) -> None:
    """Raise `ValueError` unless the JSON in `text` is valid. `layout`, a structural-tag format, says where it is."""
    with time_limit(_LIMIT_SECONDS + _SECONDS_PER_CHARACTER * len(text)):
        _check(text, layout)


def _check(text: str, layout: dict[str, Any]) -> None:
    if is_json(layout):
        _check_value(json.loads(text), layout)
    elif layout["type"] == "tag":
        _check_tags(text, [layout])
    elif layout["type"] in _TAG_LISTS:
        _check_tags(text, layout["tags"])
    elif layout["type"] == "or":
        errors = []
        for element in [each for each in layout["elements"] if _may_fit(text, each)]:
            try:
                return _check(text, element)
            except ValueError as error:
                errors.append(error)
        raise errors[0] if errors else ValueError("it fits no branch of the format")
    return None


def _may_fit(text: str, layout: dict[str, Any]) -> bool:
    """False for a branch that `text` can't have taken: it would find no JSON there, and so pass anything."""
    match layout:
        case {"type": "tag", "begin": str(begin)}:
            return text.lstrip("\n").startswith(begin.lstrip("\n"))  # line breaks after a thought have been cut
        case {"type": "tags_with_separator", "tags": tags}:
            return any(_may_fit(text, tag) for tag in tags) if text else not layout["at_least_one"]
        case {"type": "triggered_tags", "tags": tags, "at_least_one": True}:
            return any(not isinstance(tag["begin"], str) or tag["begin"].lstrip("\n") in text for tag in tags)
    return True


def _check_tags(text: str, tags: list[dict[str, Any]]) -> None:
    begins = [tag["begin"] for tag in tags]
    if not all(isinstance(tag["begin"], str) and tag["begin"] and is_json(tag["content"]) for tag in tags):
        return  # their JSON can't be found without parsing the grammar
    opening = re.compile("|".join(map(re.escape, sorted(begins, key=len, reverse=True))))
    position = 0
    while match := opening.search(text, position):
        value, position = json.JSONDecoder().raw_decode(text, match.end())
        schemas = [tag["content"] for tag in tags if tag["begin"] == match[0]]
        if not any(_validator(each).is_valid(value) for each in schemas):
            _check_value(value, schemas[0])


def is_json(layout: dict[str, Any]) -> bool:
    return bool(layout["type"] == "json_schema" and layout.get("style", "json") == "json")


def _validator(layout: dict[str, Any]) -> Any:
    return validator_of(layout["json_schema"] if is_strict(layout["json_schema"]) else True)


def _check_value(value: Any, layout: dict[str, Any]) -> None:
    if error := best_match(_validator(layout).iter_errors(value)):
        raise ValueError(f"{error.message:.200}, at {error.json_path}")


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """A schema's pattern can backtrack for hours, on the step loop, and only a signal interrupts `re`."""
    if threading.current_thread() is not threading.main_thread():
        yield  # signals reach only the main thread, where `omni serve` and `Engine` run their step loop
        return
    deadline = time.thread_time() + seconds  # the timer itself counts the work of every thread

    def give_up_if_late(*_: object) -> None:
        nonlocal deadline
        if time.thread_time() > deadline:
            deadline = math.inf
            raise TimeoutError(f"validating the output took over {seconds:.2g} s: simplify the schema's patterns")

    was_collecting = gc.isenabled()
    signal.signal(signal.SIGVTALRM, give_up_if_late)
    try:
        gc.disable()  # a full collection would be charged to this output
        signal.setitimer(signal.ITIMER_VIRTUAL, _POLL_SECONDS, _POLL_SECONDS)
        try:
            yield
        finally:
            deadline = math.inf  # so that nothing interrupts the clean-up
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if was_collecting:
            gc.enable()
