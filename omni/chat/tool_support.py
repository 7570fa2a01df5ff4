"""What a chat template does with tools, found by rendering a chat that uses one."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from omni.chat.call_formats import CALL_FORMATS, CallFormat
from omni.chat.framings import Framing
from omni.chat.reader import ReplyFormat, ReplyReader
from omni.options.tools import Function
from omni.tokenizer import Tokenizer
from omni.tokenizer.chat_template import ChatTemplate, Message

_PARAMETERS = {"type": "object", "properties": {"reason": {"type": "string", "description": "Why."}}}
_FUNCTION: dict[str, Any] = {"name": "sample_wait", "description": "Waits.", "parameters": _PARAMETERS}
_QUESTION = {"role": "user", "content": "sample0"}
_ARGUMENTS = {"reason": "sample1"}
_CALL = {"id": "123456789", "type": "function", "function": {"name": _FUNCTION["name"], "arguments": _ARGUMENTS}}
_REPLY = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "sample2", "tool_call_id": _CALL["id"]}
_WRITABLE = CALL_FORMATS["lfm2"], CALL_FORMATS["hermes"]  # for templates that leave earlier calls to `content`


class ToolSupport(NamedTuple):
    lists_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    needs_descriptions: bool = False
    form: CallFormat | None = None  # of the calls that it writes or asks for, if they can be read


def tool_support(template: ChatTemplate, tokenizer: Tokenizer, framing: Framing | None) -> ToolSupport:
    def render(messages: list[Message], function: dict[str, Any] = _FUNCTION) -> str:
        tools = [{"type": "function", "function": function}]
        with suppress(ValueError):
            return template.render(messages, {"tools": tools, "add_generation_prompt": messages[-1] is not _REPLY})
        return ""

    listing, history = render([_QUESTION]), render([_QUESTION, _REPLY, _RESULT])
    lists_tools, writes_calls = _FUNCTION["name"] in listing, _ARGUMENTS["reason"] in history
    if writes_calls:
        reply = render([_QUESTION, _REPLY]).rpartition(_QUESTION["content"])[2]
        form = next((each for each in CALL_FORMATS.values() if _reads(each, framing, reply)), None)
    else:  # it may still tell the model how to call, or the model may have a token for that
        tokens = (each for each in _WRITABLE if len(tokenizer.encode(each.trigger, add_special_tokens=False)) == 1)
        form = next((each for each in _WRITABLE if each.trigger in listing), next(tokens, None))
    needs_descriptions = lists_tools and not render([_QUESTION], {"name": _FUNCTION["name"]})
    writes_results = (lists_tools or writes_calls) and str(_RESULT["content"]) in history
    return ToolSupport(lists_tools, writes_calls, writes_results, needs_descriptions, form)


def _reads(form: CallFormat, framing: Framing | None, reply: str) -> bool:
    """`reply` ends in the marks that close a turn, which a model's own text would lack."""
    reply_format = ReplyFormat(framing, calls=form, functions=(Function(**_FUNCTION),))
    if not all(mark in reply for mark in (form.trigger, form.block[0])):
        return False
    last = max(reply.rfind("}"), reply.rfind("]")) + 1
    for text in (reply, reply[:last]):
        with suppress(ValueError, LookupError):
            calls = ReplyReader(reply_format).read(text, "stop")[1]["tool_calls"]
            if [json.loads(each.arguments) for each in calls] == [_ARGUMENTS]:
                return True
    return False
