"""The response template that a checkpoint ships, for a format that isn't known here. It reads, and guides nothing."""

from typing import Any

from omni.chat.reader import ReplyFormat
from omni.options.guide import Guide
from omni.options.tools import Offer
from omni.tokenizer.chat_template import THOUGHT_FIELDS

_OUR_NAMES = {**dict.fromkeys(THOUGHT_FIELDS, "reasoning"), "tool_calls": "parsed_calls"}


def shipped_format(template: dict[str, Any], prompt: str, offer: Offer, guide: Guide | None) -> ReplyFormat:
    if guide is not None or offer.is_forced or offer.is_single or any(each.strict for each in offer.functions):
        raise ValueError(
            "this model's tool calls are read by its own response template, and no grammar is known for them: "
            "leave out strict, tool_choice, parallel_tool_calls and any constraint, or use --tool-call-parser generic"
        )
    fields = {
        _OUR_NAMES.get(name, name): field | {"optional": True}
        for name, field in template["fields"].items()
        if offer.functions or name != "tool_calls"
    }
    return ReplyFormat(prefix=prompt, functions=tuple(offer.functions), shipped=template | {"fields": fields})
