"""A chat's prompt, guide and reader, with no model. Every mark is spelled out, so a text can be cut inside one."""

import json

import msgspec

from omni.backends.fake import CharacterTokenizer
from omni.chat.chat_format import ChatFormat
from omni.client.chunks import Chunk, join_chunks
from omni.transport.messages import Options
from tests.http import templates

QUESTION = [{"role": "user", "content": "Hello"}]


class Templated(CharacterTokenizer):
    def __init__(self, template):
        self.template_source = template

    def render_chat(self, messages, **options):
        try:
            return templates.render(self.template_source, messages, bos_token="<s>", eos_token="</s>", **options)
        except Exception as error:
            raise ValueError(f"the chat template refused the messages: {error}") from None


class Prepared:
    def __init__(self, template, messages=QUESTION, reasoning_parser=None, **options):
        chat_format = ChatFormat(Templated(template), reasoning_parser, None)
        guide, options = options.pop("guide", None), msgspec.convert(options, Options)
        options.guide, self.prompt = guide, messages
        if not isinstance(messages, str):
            variables = options.chat_template_kwargs | {"add_generation_prompt": not options.continue_final_message}
            variables |= {"continue_final_message": True} if options.continue_final_message else {}
            self.prompt = chat_format.render(messages, options, variables)
        self.expected = chat_format.expect(messages, list(map(ord, self.prompt)), options)

    def language(self, language):
        guide = {name: value for name, value in msgspec.structs.asdict(self.expected.guide).items() if value}
        return language(self.expected.preamble, **guide)

    def read(self, text, size=None, reason="stop", admitted=None):
        """The reply, whose text came in pieces of `size` characters."""
        reader, size = self.expected.reader(), size or len(text) or 1
        if admitted is not None:
            reader.validate = admitted.compiled.validate
        pieces = [reader.read(text[start : start + size]) for start in range(0, len(text), size)]
        return join_chunks(Chunk(text=piece, **details) for piece, details in [*pieces, reader.read("", reason)])


def calls_in(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]
