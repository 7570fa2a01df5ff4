"""Rewrites a chat into the shape that the model's template takes, where the template would refuse or drop part of it.

Templates state their rules only as code, so each rule is found by rendering a small chat that breaks it.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from hashlib import sha256
from typing import Any, Literal, get_args

from omni.tokenizer import Tokenizer

Message = dict[str, Any]
Rewrite = Callable[[list[Message]], list[Message]]

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(ReasoningEffort)
SWITCHES = ("enable_thinking", "thinking")  # the variables by which templates turn thoughts off
THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of them
_BEFORE_CALL = "sample_text"
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")  # the only ids that Mistral's templates take


class ChatTemplate:
    """Safe in any thread."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def render(self, messages: list[Message], options: dict[str, Any]) -> str:
        """Each message has a `role`, and a `content` that is a string or a list of parts."""
        if (effort := options.get("reasoning_effort")) in EFFORTS:
            options = options | {"reasoning_effort": self._nearest_efforts[effort]}
        return self._tokenizer.render_chat(_rewritten(messages, self._rewrites), **options)

    @cached_property
    def _nearest_efforts(self) -> dict[Any, str]:
        """Some templates refuse all but a few levels, and clients send any."""

        def is_taken(effort: str) -> bool:
            switches = dict.fromkeys(SWITCHES, effort != "none")
            return self._shows(_sample("user"), self._rewrites, reasoning_effort=effort, **switches)

        def nearest(effort: str) -> str:
            others = [each for each in reversed(taken) if each != "none" or effort == "none"]
            return min(others, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)), default=effort)

        taken = list(filter(is_taken, EFFORTS))
        return {effort: nearest(effort) for effort in EFFORTS}

    @cached_property
    def _rewrites(self) -> list[Rewrite]:
        needed: list[Rewrite] = []
        for rewrite, sample in _SAMPLES:
            if not self._shows(sample, needed) and self._shows(sample, [rewrite, *needed]):
                needed.insert(0, rewrite)
        return needed

    def _shows(self, sample: list[Message], rewrites: Sequence[Rewrite], **variables: Any) -> bool:
        try:
            text = self._tokenizer.render_chat(_rewritten(sample, rewrites), add_generation_prompt=True, **variables)
        except ValueError:
            return False
        names = [call["function"]["name"] for message in sample for call in _calls(message)]
        names += [message["thinking"] for message in sample if "thinking" in message]
        is_in_order = _BEFORE_CALL not in text.partition("result0")[2]
        return is_in_order and all(word in text for word in [*names, *(message["content"] for message in sample)])


def _rewritten(messages: list[Message], rewrites: Sequence[Rewrite]) -> list[Message]:
    for rewrite in rewrites:
        messages = rewrite(messages)
    return messages


def _content_as_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": _parts(message["content"])} for message in messages]


def _join_repeated_roles(messages: list[Message]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        is_repeat = joined and joined[-1]["role"] == message["role"] and message["role"] in ("user", "assistant")
        if is_repeat and not _calls(joined[-1]) and not _calls(message):
            message = _joined(joined.pop(), message)
        joined.append(message)
    return joined


def _open_with_user(messages: list[Message]) -> list[Message]:
    first = next((index for index, message in enumerate(messages) if message["role"] != "system"), 0)
    if messages[first]["role"] != "assistant":
        return messages
    return [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]


def _system_as_user(messages: list[Message]) -> list[Message]:
    moved: list[Message] = []
    for message in reversed(messages):
        if message["role"] == "system":
            message = message | {"role": "user"}
            if moved and moved[-1]["role"] == "user":
                message = _joined(message, moved.pop())
        moved.append(message)
    return moved[::-1]


def _system_as_user_unless_asked(messages: list[Message]) -> list[Message]:
    """For templates that write the system message only into a user's last message."""
    return messages if messages[-1]["role"] == "user" else _system_as_user(messages)


def _later_system_as_user(messages: list[Message]) -> list[Message]:
    return messages[:1] + _system_as_user(messages[1:])


def _shorten_call_ids(messages: list[Message]) -> list[Message]:
    def short(call_id: object) -> str:
        return str(call_id) if _SHORT_ID.fullmatch(str(call_id)) else sha256(str(call_id).encode()).hexdigest()[:9]

    shortened = []
    for message in messages:
        if calls := _calls(message):
            message = message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in calls]}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": short(message.get("tool_call_id"))}
        shortened.append(message)
    return shortened


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [each | {"tool_calls": list(map(as_text, _calls(each)))} if _calls(each) else each for each in messages]


def _text_into_thought(messages: list[Message]) -> list[Message]:
    """For templates that have one place for whatever comes before a call."""

    def merged(message: Message) -> Message:
        texts = [message.get("thinking"), *(part.get("text") for part in _parts(message["content"]))]
        thought = "\n\n".join(map(str, filter(None, texts)))
        return message | {"content": ""} | dict.fromkeys(THOUGHT_FIELDS if thought else (), thought)

    return [merged(each) if _calls(each) else each for each in messages]


def _text_apart_from_calls(messages: list[Message]) -> list[Message]:
    """For templates that would write it after the calls' results, and end the turn there."""
    apart = []
    for message in messages:
        if _calls(message) and any(part.get("text") for part in _parts(message["content"])):
            said = {name: value for name, value in message.items() if name != "tool_calls"}
            apart += [said, {"role": message["role"], "content": "", "tool_calls": _calls(message)}]
        else:
            apart.append(message)
    return apart


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call is followed by its own result. Results that name no call go with the calls in order."""
    turns: list[Message] = []
    pending = messages[::-1]
    while pending:
        message = pending.pop()
        calls = _calls(message)
        if len(calls) < 2:
            turns.append(message)
            continue
        results = []
        while pending and pending[-1]["role"] == "tool":
            results.append(pending.pop())
        places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
        groups = [[message | {"tool_calls": calls[:1]}]]
        groups += [[{"role": message["role"], "content": "", "tool_calls": [call]}] for call in calls[1:]]
        for place, result in enumerate(results):
            groups[places.get(str(result.get("tool_call_id")), min(place, len(calls) - 1))].append(result)
        turns += [turn for group in groups for turn in group]
    return turns


def _reply_after_calls(messages: list[Message]) -> list[Message]:
    """For templates that want the user and the assistant to alternate, and count neither calls nor results."""
    replied: list[Message] = []
    last_speaker = None
    for message in messages:
        if message["role"] in ("user", "assistant") and not _calls(message):
            follows_calls = replied and (replied[-1]["role"] == "tool" or _calls(replied[-1]))
            if follows_calls and message["role"] == last_speaker:
                replied.append({"role": "assistant" if last_speaker == "user" else "user", "content": ""})
            last_speaker = message["role"]
        replied.append(message)
    return replied


def _calls(message: Message) -> list[dict[str, Any]]:
    """Empty if they are malformed, which is for the template to refuse."""
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list) and all(isinstance(call, dict) for call in calls) else []


def _parts(content: str | list[dict[str, str]]) -> list[dict[str, str]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _joined(first: Message, second: Message) -> Message:
    contents = [content for content in (first["content"], second["content"]) if content]
    if all(isinstance(content, str) for content in contents):
        return first | second | {"content": "\n\n".join(contents)}
    parts = [part for content in contents for part in [*_parts("\n\n"), *_parts(content)]]
    return first | second | {"content": parts[1:]}


def _sample(*roles: str) -> list[Message]:
    return [{"role": role, "content": f"sample{index}"} for index, role in enumerate(roles)]


def _sample_with_calls(*call_ids: str, **fields: str) -> list[Message]:
    calls = [
        {"id": call_id, "type": "function", "function": {"name": f"function{index}", "arguments": {"a": 1}}}
        for index, call_id in enumerate(call_ids)
    ]
    results = [{"role": "tool", "content": f"result{at}", "tool_call_id": each} for at, each in enumerate(call_ids)]
    return [*_sample("user"), {"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


_THOUGHT_AND_TEXT = _sample_with_calls(
    "123456789", content=_BEFORE_CALL, **dict.fromkeys(THOUGHT_FIELDS, "sample_thought")
)
# Each rewrite, and a chat that needs it. A sample passes through the rewrites above it, so they are applied upwards.
_SAMPLES: list[tuple[Rewrite, list[Message]]] = [
    (_content_as_parts, _sample("user", "assistant", "user")),
    (_join_repeated_roles, _sample("user", "user")),
    (_open_with_user, _sample("assistant", "user")),
    (_arguments_as_text, _sample_with_calls("123456789")),
    (_text_apart_from_calls, _THOUGHT_AND_TEXT),
    (_text_into_thought, _THOUGHT_AND_TEXT),
    (_text_apart_from_calls, _sample_with_calls("123456789", content=_BEFORE_CALL)),
    (_shorten_call_ids, _sample_with_calls("call_0123456789abcdef")),
    (_one_call_a_turn, _sample_with_calls("123456789", "abcdefghi")),
    (_reply_after_calls, [*_sample_with_calls("123456789"), {"role": "user", "content": "again"}]),
    (_system_as_user, _sample("system", "user")),
    (_system_as_user_unless_asked, [*_sample("system", "user"), *_sample_with_calls("123456789")[1:]]),
    (_later_system_as_user, _sample("user", "assistant", "system", "user")),
]
