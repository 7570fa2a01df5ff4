"""Reads a reply's text, as it comes, into its thought, its answer and its tool calls."""

import json
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from omni.chat.call_formats import CallFormat
from omni.chat.call_guide import schema_of
from omni.chat.framings import Framing
from omni.chat.parameters import typed
from omni.errors import reraising
from omni.options.tools import Function
from scheduling.delivery.chunks import Details, ToolCall

_PARSING_FAULTS = ValueError, LookupError, TypeError, RecursionError
_HEADER = re.compile(r"<\|| to=")  # how marks begin that no text would
Validate = Callable[[str, Any], None]  # JSON text against a schema. Raises a `ValueError`


@dataclass(frozen=True)
class ReplyFormat:
    """What one request's reply may hold."""

    framing: Framing | None = None
    prefix: str = ""  # of the reply, which the prompt has written
    calls: CallFormat | None = None
    functions: tuple[Function, ...] = ()
    answer_schema: Any = None  # that a reply with tools on offer must fit if it calls none
    shipped: dict[str, Any] | None = None  # the checkpoint's own response template, in place of `framing` and `calls`

    @cached_property
    def template(self) -> Any:
        """transformers' response template. Where two fields' openings match alike, the first by name wins."""
        from transformers.utils.chat_parsing.response_templates import load_response_template  # slow to import

        if self.shipped is not None:
            return load_response_template(self.shipped)
        fields: dict[str, Any] = {}
        skipped = []
        if self.framing is not None:
            fields["reasoning"] = self.framing.thought_field()
            skipped += self.framing.headers()
        if self.calls is not None:
            fields["call"] = self.calls.field(each.name for each in self.functions)
            skipped += self.calls.skipped()
        fields["content"] = {"close_pattern": "|".join(skipped)} if skipped else {}
        return load_response_template({"start_anchor_pattern": r"\A", "fields": fields})


class ReplyReader:
    """A call that can't be read, or that breaks a strict schema, raises a `ValueError`."""

    def __init__(self, form: ReplyFormat) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self.validate: Validate = lambda _text, _schema: None  # the request's guide's, once that has compiled
        self._form = form
        self._functions = {each.name: each for each in form.functions}
        self._parser = ResponseParser(form.template, form.prefix, tools=msgspec.to_builtins(form.functions))
        self.field = "content"  # the one that is being written
        for event in self._parser.initial_events:
            self._follow(event)
        self._answer = self._space = self._arguments = ""
        self._call_id: str | None = None  # of the open call, once its first piece has gone out
        self._num_sent = 0  # of the characters of its arguments
        self._has_calls = False

    def read(self, text: str, finish_reason: str | None = None) -> tuple[str, Details]:
        """The answer's new text, and any new `reasoning` and `tool_calls`."""
        with reraising(_PARSING_FAULTS, ValueError, "the model's reply can't be read"):
            return self._read(text, finish_reason)

    def _read(self, text: str, finish_reason: str | None) -> tuple[str, Details]:
        events = self._parser.feed(text)
        num_uncut = len(events)
        if finish_reason == "stop":
            events += self._parser.finalize()[1]
        elif finish_reason:
            with suppress(*_PARSING_FAULTS):  # a call that was cut short
                events += self._parser.finalize()[1]
        thought, answer, calls = "", "", []
        for index, event in enumerate(events):
            is_cut = index >= num_uncut and finish_reason != "stop"
            self._follow(event)
            match event:
                case {"field": "reasoning", "text": piece}:
                    thought += piece
                case {"field": "parsed_calls", "value": parsed} if not is_cut:
                    self._space, self._has_calls = "", True
                    calls += [_whole(each["function"]) for each in (parsed if isinstance(parsed, list) else [parsed])]
                case {"field": "call", "type": "region_open"}:
                    self._space, self._arguments, self._call_id, self._num_sent, self._has_calls = "", "", None, 0, True
                case {"field": "call", "text": piece} if not is_cut:  # or else it is half a closing mark
                    self._arguments += piece
                case {"field": "call", "value": name}:
                    calls += self._call_so_far(name) if is_cut else self._whole_calls(name)
                case {"field": field, "text": piece} if field not in ("call", "parsed_calls"):
                    is_half_header = index >= num_uncut and bool(self._form.framing) and _HEADER.match(piece)
                    answer += "" if is_half_header else self._without_last_space(piece)
        if self.field == "call":  # no event has the name until the call has ended
            calls += self._call_so_far(self._parser._captures.get("name", ""))
        if finish_reason and not self._has_calls:
            answer += self._space
        if self._form.answer_schema is not None:
            self._answer += answer
            if finish_reason == "stop" and not self._has_calls:
                self.validate(self._answer, self._form.answer_schema)
        details = Details(reasoning=thought) if thought else Details()
        if calls:
            details["tool_calls"] = calls
        return answer, details

    def _follow(self, event: dict[str, Any]) -> None:
        self.field = "content" if event["type"] == "region_close" else event["field"]

    def _without_last_space(self, piece: str) -> str:
        """It waits, since it is no part of the text if a call follows."""
        if not self._functions:
            return piece
        text = self._space + piece
        self._space = text[len(text.rstrip()) :]
        return text.rstrip()

    def _call_so_far(self, name: str) -> list[ToolCall]:
        assert self._form.calls is not None
        return self._piece(name, self._arguments if self._form.calls.streams else "") if name else []

    def _whole_calls(self, name: str) -> list[ToolCall]:
        form = self._form.calls
        assert form is not None
        read = form.read(self._arguments)
        if form.is_list:
            return [
                ToolCall(_new_id(), each["name"], self._checked(each["name"], _dump(each["arguments"])))
                for each in read
            ]
        if form.gives_text:
            read = {key: typed(text, self._functions[name], key) for key, text in read.items()}
        return self._piece(name, self._checked(name, self._arguments if form.streams else _dump(read)))

    def _checked(self, name: str, text: str) -> str:
        if self._functions[name].strict:
            self.validate(text, schema_of(self._functions[name]))
        return text

    def _piece(self, name: str, arguments: str) -> list[ToolCall]:
        unsent, self._num_sent = arguments[self._num_sent :], len(arguments)
        if self._call_id is not None and not unsent:
            return []
        self._call_id = self._call_id or _new_id()
        return [ToolCall(self._call_id, name, unsent)]


def _whole(function: dict[str, Any]) -> ToolCall:
    return ToolCall(_new_id(), str(function["name"]), _dump(function["arguments"]))


def _dump(arguments: Any) -> str:
    """Half a surrogate pair stays an escape, since UTF-8 can't carry it."""
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()


def _new_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"
