"""Tool calls as text: how models write them, reading them out of a stream, and spelling them out in a chat."""

import json
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from omni.errors import RequestError
from omni.guided.thoughts import hold_back

Message = dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    """A call is `begin(name)`, its arguments as a JSON object, and `end`."""

    trigger: str  # what commits free text to a call
    name_key: str
    arguments_key: str
    end: str
    separator: str
    prefix: str = ""  # a token that may announce a call

    def begin(self, name: str) -> str:
        return f'{self.trigger}{self.name_key}{json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '


_HERMES = CallFormat("<tool_call>", '\n{"name": ', "arguments", "}\n</tool_call>", "\n")
FORMATS = {
    "hermes": _HERMES,
    "qwen": _HERMES,
    "llama3_json": CallFormat('{"name": ', "", "parameters", "}", "; ", prefix="<|python_tag|>"),
}


class CallReader:
    """Splits one choice's text into content and calls. A grammar has shaped the calls, so their form is known."""

    def __init__(self, form: CallFormat, names: Iterable[str]) -> None:
        self.calls: list[dict[str, Any]] = []  # as `message.tool_calls`
        self._form = form
        self._name_after = {prefix + form.begin(name): name for name in names for prefix in ("", form.prefix)}
        self._opening = re.compile("|".join(map(re.escape, self._name_after)))
        self._gap = " \n" + form.separator
        self._held = ""
        self._arguments: _ObjectScanner | None = None
        self._num_closing = 0  # characters of the last call's end that are still to come

    def push(self, new_text: str, last: bool = False) -> tuple[str, list[dict[str, Any]]]:
        """The new content, and the new `delta.tool_calls`."""
        if not self._name_after:
            return new_text, []
        text, self._held = self._held + new_text, ""
        content = ""
        deltas: list[dict[str, Any]] = []
        while text:
            if self._arguments is not None:
                text = self._read_arguments(self._arguments, text, deltas)
            elif self._num_closing:
                text, self._num_closing = text[self._num_closing :], max(0, self._num_closing - len(text))
            elif match := self._opening.search(text):
                content += text[: match.start()].rstrip(self._gap)
                deltas.append(self._open_call(self._name_after[match[0]]))
                text = text[match.end() :]
            else:
                return content + self._settled(text, last), deltas
        return content, deltas

    def _open_call(self, name: str) -> dict[str, Any]:
        call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        self.calls.append(call | {"function": {"name": name, "arguments": ""}})
        self._arguments = _ObjectScanner()
        return {"index": len(self.calls) - 1, **call, "function": {"name": name, "arguments": ""}}

    def _read_arguments(self, scanner: "_ObjectScanner", text: str, deltas: list[dict[str, Any]]) -> str:
        end = scanner.find_end(text)
        if end is not None:
            self._arguments, self._num_closing = None, len(self._form.end)
        piece = text[:end]
        if not deltas:  # else the call was opened by this same text
            deltas.append({"index": len(self.calls) - 1, "function": {"arguments": ""}})
        deltas[-1]["function"]["arguments"] += piece
        self.calls[-1]["function"]["arguments"] += piece
        return text[len(piece) :]

    def _settled(self, text: str, last: bool) -> str:
        """The part of `text` that can no longer turn out to lead up to a call."""
        if last:
            return text.rstrip(self._gap) if self.calls else text
        settled = min((hold_back(text, opening)[0] for opening in self._name_after), key=len).rstrip(self._gap)
        self._held = text[len(settled) :]
        return settled


class _ObjectScanner:
    """Finds where a JSON object ends, a piece at a time."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False

    def find_end(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return index + 1
        return None


def spelled_out(messages: list[Message], tools: list[dict[str, Any]], form: CallFormat) -> list[Message]:
    """For a template that would drop the tools and their results. The calls must be text already."""
    plain: list[Message] = []
    for is_result, group in groupby(messages, lambda each: each.get("role") == "tool"):
        if is_result:
            results = [f"<tool_response>\n{_text(message)}\n</tool_response>" for message in group]
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += group
    if not tools:
        return plain
    listing = "\n".join(_dump(tool["function"]) for tool in tools)
    example = f"{form.begin('FUNCTION_NAME')}{{...}}{form.end}"
    instructions = f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}"
    if plain and plain[0].get("role") == "system":
        instructions = f"{_text(plain.pop(0))}\n\n{instructions}"
    return [{"role": "system", "content": instructions}, *plain]


def with_calls_as_text(message: Message, form: CallFormat) -> Message:
    """For a template that would drop the calls."""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    if not functions:
        return message
    calls = form.separator.join(form.begin(each["name"]) + _dump(each["arguments"]) + form.end for each in functions)
    return {"role": message.get("role"), "content": "\n".join(filter(None, [_text(message), calls]))}


def _text(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    if all(isinstance(part.get("text"), str) for part in content):
        return "\n".join(part["text"] for part in content)
    raise RequestError(f"a {message.get('role')} message may hold only text when this model is given tools")


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
