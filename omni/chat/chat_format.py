"""One model's chats: how one becomes a prompt, and what the reply to that prompt may hold."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec

from omni.chat import history
from omni.chat.call_formats import CALL_FORMATS, GENERIC, CallFormat, check_parser
from omni.chat.call_guide import call_guide
from omni.chat.framings import FRAMINGS, Framing, framing_named
from omni.chat.reader import ReplyFormat, ReplyReader
from omni.chat.shipped import shipped_format
from omni.chat.tool_support import ToolSupport, tool_support
from omni.errors import LaunchError
from omni.guided.preamble import Preamble
from omni.options.guide import Guide
from omni.options.tools import Offer, functions_of
from omni.tokenizer import TextDecoder, Tokenizer
from omni.tokenizer.chat_template import SWITCHES, ChatTemplate, Message
from omni.transport.messages import Options, Prompt

_TAIL_TOKENS = 32
_QUESTION: list[Message] = [{"role": "user", "content": "?"}]
_BLANK_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True)
class Expected:
    """What one request's reply may hold, and how it is held to that."""

    tokenizer: Tokenizer
    form: ReplyFormat
    guide: Guide | None
    preamble: Preamble  # before what the guide shapes
    skips_special_tokens: bool
    special_marks: Mapping[int, str]  # the special tokens that its framing has
    for_parts: "Expected | None" = None  # how to find the parts of a reply whose text goes out unread
    begins_text: bool = False  # as an encoder-decoder's does, unless it is given its first words

    def decoder(self) -> TextDecoder:
        decoder = self.tokenizer.decoder(self.skips_special_tokens, self.begins_text)
        needs_marks = self.special_marks and self.skips_special_tokens
        return _KeepingMarks(decoder, self.special_marks) if needs_marks else decoder

    def reader(self) -> ReplyReader | None:
        return None if self.form == ReplyFormat() else ReplyReader(self.form)


class _KeepingMarks:
    """Skips special tokens, but not those that the reply's reader goes by."""

    def __init__(self, decoder: TextDecoder, marks: Mapping[int, str]) -> None:
        self._decoder, self._marks, self.flush = decoder, marks, decoder.flush

    def push(self, token_id: int) -> str:
        return self.flush() + self._marks[token_id] if token_id in self._marks else self._decoder.push(token_id)


class ChatFormat:
    """Safe in any thread. A `ValueError` says what is wrong with a request."""

    def __init__(self, tokenizer: Tokenizer, reasoning_parser: str | None, tool_call_parser: str | None) -> None:
        """With a `reasoning_parser`, any reply's thought is taken out of its text, and not only a chat's."""
        if reasoning_parser is not None and not tokenizer.has_text:
            raise LaunchError("--reasoning-parser reads text, and this model has no tokenizer files")
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer)
        self._reasoning_parser, self._tool_call_parser = reasoning_parser, tool_call_parser

    def render(self, messages: list[Message], options: Options, template_options: dict[str, Any]) -> str:
        messages = list(map(history.with_thought_fields, messages))
        offer = _offer(options)
        if offer.functions or history.has_calls(messages):
            support, form = self._tools(options, offer)
            form = form or CALL_FORMATS["hermes"]
            messages = [history.with_parsed_calls(index, each) for index, each in enumerate(messages)]
            if not support.writes_calls:
                messages = [history.with_calls_as_text(each, form) for each in messages]
            if not support.writes_results:
                messages = history.with_results_as_text(messages)
            functions = functions_of(options.tools) if offer.functions else []
            if functions and not support.lists_tools:
                messages = history.with_instructions(messages, functions, form)
            elif functions:
                blank = _BLANK_FUNCTION if support.needs_descriptions else {}
                described = [blank | each for each in msgspec.to_builtins(functions)]
                tools = [{"type": "function", "function": {"name": each["name"], **each}} for each in described]
                template_options = template_options | {"tools": tools}
        return self._template.render(messages, template_options)

    def expect(self, prompt: Prompt | None, token_ids: Sequence[int], options: Options) -> Expected:
        """`token_ids` are what `prompt` has become."""
        # A guide counts every token's text, so none may be left out.
        skips = options.skip_special_tokens and options.guide is None
        plain = Expected(self._tokenizer, ReplyFormat(), options.guide, Preamble(), skips, {})
        if not options.max_tokens:
            return plain
        last = prompt[-1] if isinstance(prompt, list) and prompt else None
        if not isinstance(last, dict):
            framed = self._framed(plain, token_ids, None, options)
            return framed if self._reasoning_parser else replace(plain, for_parts=framed)
        offer, shipped = _offer(options), self._tokenizer.response_template
        calls = self._tools(options, offer)[1] if offer.functions else None
        if shipped and (calls is None if offer.functions else not (self._framing or options.guide)):
            form = shipped_format(shipped, self._decode(token_ids), offer, options.guide)
            return replace(plain, form=form, skips_special_tokens=False)
        is_continued = options.continue_final_message or options.chat_template_kwargs.get("continue_final_message")
        framed = self._framed(plain, token_ids, _last_text(last) if is_continued else None, options)
        return framed if calls is None else self._with_calls(framed, offer, calls)

    def _framed(self, plain: Expected, token_ids: Sequence[int], begun: str | None, options: Options) -> Expected:
        if (framing := self._framing) is None:
            return plain
        preamble = self._preamble(framing, token_ids, begun, options.chat_template_kwargs)
        if plain.guide is not None and not (preamble.end or framing.next_message or options.tools):
            return plain  # whatever it writes is what the guide asked for
        form = ReplyFormat(framing, prefix=framing.start if preamble.end and not preamble.start else "")
        return replace(plain, form=form, preamble=preamble, special_marks=self._special_marks)

    def _with_calls(self, framed: Expected, offer: Offer, calls: CallFormat) -> Expected:
        answer, stop_marks = framed.guide, [self._decode([each]) for each in self._tokenizer.eos_token_ids]
        return replace(
            framed,
            form=replace(
                framed.form, calls=calls, functions=tuple(offer.functions), answer_schema=answer and answer.json
            ),
            guide=call_guide(offer, calls, framed.form.framing, framed.preamble, answer, stop_marks),
            # The guide has the answer's start, since a call has none.
            preamble=msgspec.structs.replace(
                framed.preamble, answer_start="", may_be_all=not (offer.is_forced or answer)
            ),
            skips_special_tokens=False,
        )

    @property
    def has_thoughts(self) -> bool:
        return bool(self._framing or self._tokenizer.response_template)

    def _decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode([each for each in token_ids if each >= 0], skip_special_tokens=False)

    @cached_property
    def _framing(self) -> Framing | None:
        source = self._tokenizer.template_source
        found = next((each for each in FRAMINGS.values() if each.sign in source), None)
        framing = found if self._reasoning_parser is None else framing_named(self._reasoning_parser)
        if framing is None:
            return None
        reply = history.with_thought_fields({"role": "assistant", "content": ".", "thinking": "."})
        with suppress(ValueError):  # some models break the line before they think
            prompt = self._template.render(_QUESTION, {"add_generation_prompt": True})
            whole = self._template.render([*_QUESTION, reply], {"add_generation_prompt": False})
            if whole.startswith(f"{prompt}\n{framing.start}"):
                return replace(framing, start="\n" + framing.start)
        return framing

    @cached_property
    def _special_marks(self) -> dict[int, str]:
        tokenizer, marks = self._tokenizer, self._framing.marks if self._framing else ()
        token_ids = [each for mark in marks for each in tokenizer.encode(mark, add_special_tokens=False)]
        special = [each for each in token_ids if not tokenizer.decode([each], skip_special_tokens=True)]
        return {each: text for each in special if (text := self._decode([each]))}

    @cached_property
    def _tool_support(self) -> ToolSupport:
        # A model with no template is refused for that.
        self._template.render(_QUESTION, {"add_generation_prompt": True})
        return tool_support(self._template, self._tokenizer, self._framing)

    def _tools(self, options: Options, offer: Offer) -> tuple[ToolSupport, CallFormat | None]:
        """With no format, the checkpoint's own response template reads the calls."""
        check_parser(parser := options.tool_call_parser or self._tool_call_parser)
        support = ToolSupport() if parser == GENERIC else self._tool_support
        form = CALL_FORMATS.get(parser or "", support.form)
        if form is None and offer.functions and (support.lists_tools or support.writes_calls):
            if "tool_calls" in (self._tokenizer.response_template or {}).get("fields", ()):
                return support, None
            raise ValueError(
                "this model's chat template writes tool calls in a format that no parser here reads: start the server "
                f"with --tool-call-parser {GENERIC}, which asks the model for another format in the system message"
            )
        return support, form or CALL_FORMATS["hermes"]

    def _preamble(
        self, framing: Framing, token_ids: Sequence[int], begun: str | None, variables: Mapping[str, Any]
    ) -> Preamble:
        """`begun` is the message that the reply continues."""
        # Only the prompt's very end counts: a mark further back may be a user's own text.
        tail = self._decode(token_ids[-_TAIL_TOKENS:]).rstrip()
        start, answer_start = framing.start.strip(), "".join(framing.answer_starts[:1])
        whole = Preamble(framing.start, framing.end, framing.next_message, answer_start)
        if tail.endswith(start) or (begun and begun.rfind(start) > begun.rfind(framing.end)):
            return msgspec.structs.replace(whole, start="")
        if begun is not None:
            return Preamble()
        is_off = tail.endswith(framing.end) or any(variables.get(switch) is False for switch in SWITCHES)
        return Preamble(answer_start=answer_start) if is_off else whole


def _last_text(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else str(content[-1].get("text", ""))


def _offer(options: Options) -> Offer:
    if options.tools and "tools" in options.chat_template_kwargs:
        raise ValueError("tools are given both as an option and in chat_template_kwargs: give only the option")
    return Offer.of(options.tools, options.tool_choice, options.parallel_tool_calls)
