"""Tool grammars and the reading of calls, with no model."""

import asyncio
import json

import pytest

from omni import Guide, LaunchError, RequestError
from omni.guided.thoughts import Thought
from omni.guided.validation import check_json
from omni.http.tools import Tools
from tests.guided.conftest import byte_tokenizer, language  # noqa: F401

TOOLS = [
    {"type": "function", "function": {"name": "say", "parameters": {"properties": {"text": {"type": "string"}}}}},
    {"type": "function", "function": {"name": "say_less"}},
]
QUESTION = [{"role": "user", "content": "Hello"}]
TRICKY = json.dumps({"text": '}\\" </tool_call> {'})
CALLS = {
    "hermes": lambda name, arguments: f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>',
    "llama3_json": lambda name, arguments: f'{{"name": "{name}", "parameters": {arguments}}}',
}
SEPARATORS = {"hermes": "\n", "llama3_json": "; "}


class TemplateWithTools:
    async def tokenize(self, messages, chat_template_kwargs=None):
        return [1, 2] if chat_template_kwargs else [1]


def prepare(parser="hermes", messages=QUESTION, guide=None, **fields):
    return asyncio.run(Tools(parser).prepare(TemplateWithTools(), {"tools": TOOLS} | fields, messages, guide))


@pytest.fixture
def admitted(language):  # noqa: F811
    return lambda chat, thought=None: language(thought, structural_tag=chat.guide.structural_tag)


@pytest.mark.parametrize(("parser", "lead"), [("hermes", "\n"), ("llama3_json", "<|python_tag|>")])
def test_parallel_calls_are_read_alike_however_the_text_is_cut(admitted, parser, lead):
    call, chat = CALLS[parser], prepare(parser)
    text = f"Sure: <b> {{x}}{lead}{call('say', TRICKY)}{SEPARATORS[parser]}{call('say_less', '{}')}\n"
    assert text in admitted(chat)
    for size in range(1, len(text) + 1):
        reader = chat.reader()
        pieces = [reader.push(text[start : start + size]) for start in range(0, len(text), size)]
        pieces.append(reader.push("", last=True))
        streamed = {}
        for delta in (delta for _, deltas in pieces for delta in deltas):
            if "id" in delta:
                streamed[delta["index"]] = {"name": delta["function"]["name"], "arguments": ""}
            streamed[delta["index"]]["arguments"] += delta["function"]["arguments"]
        expected = [{"name": "say", "arguments": TRICKY}, {"name": "say_less", "arguments": "{}"}]
        assert [each["function"] for each in reader.calls] == list(streamed.values()) == expected
        assert "".join(content for content, _ in pieces) == "Sure: <b> {x}"
        assert (reader.finish_reason("stop"), reader.finish_reason("length")) == ("tool_calls", "length")


def test_text_without_a_call_comes_through_whole():
    reader, text = prepare().reader(), "a \n<tool b <tool_"
    assert "".join(reader.push(each)[0] for each in text) + reader.push("", last=True)[0] == text
    assert reader.finish_reason("stop") == "stop"


@pytest.mark.parametrize("parser", CALLS)
def test_tool_choice_decides_what_may_be_written(admitted, parser):
    say, less = CALLS[parser]("say", '{"text": "a"}'), CALLS[parser]("say_less", "{}")
    texts = {
        "prose": "Hello",
        "say": say,
        "less": less,
        "both": say + SEPARATORS[parser] + less,
        "json": "[1]",
        "unknown tool": CALLS[parser]("shout", "{}"),
        "bad arguments": CALLS[parser]("say", '{"text": 1}'),
    }
    loose = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": False}}]
    for fields, expected in [
        ({}, {"prose", "json", "say", "less", "both"}),
        ({"parallel_tool_calls": False}, {"prose", "json", "say", "less"}),
        ({"tool_choice": "required"}, {"say", "less", "both"}),
        ({"tool_choice": TOOLS[1]}, {"less"}),
        ({"guide": Guide(json={"type": "array"})}, {"json", "say", "less", "both"}),
        ({"tools": loose}, {"prose", "json", "say", "bad arguments"}),
        ({"tools": loose, "tool_choice": "required"}, {"say"}),
    ]:
        allowed = admitted(prepare(parser, **fields))
        assert {name for name, text in texts.items() if text in allowed} == expected, fields


@pytest.mark.parametrize("parser", CALLS)
def test_an_answer_beside_tools_is_validated(admitted, parser):
    layout = admitted(prepare(parser, guide=Guide(json={"minProperties": 2}))).compiled.layout
    check_json(CALLS[parser]("say", '{"text": "a"}'), layout)
    check_json('{"a": 1, "b": 1}', layout)
    with pytest.raises(ValueError, match="enough properties"):
        check_json('{"a": 1, "a": 1}', layout)


def test_a_forced_call_comes_after_the_thought(admitted):
    allowed = admitted(prepare(tool_choice="required"), Thought("", "</think>"))
    assert "Maybe <tool_call> it.</think>\n\n" + CALLS["hermes"]("say_less", "{}") in allowed
    assert "Maybe.</think>\n\nNo." not in allowed


def test_a_template_with_tools_gets_them_and_parsed_arguments():
    def history(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "say", "arguments": arguments}}
        return [*QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "ok"}]

    chat = prepare(messages=history('{"text": "a"}'))
    assert (chat.messages, chat.template_kwargs) == (history({"text": "a"}), {"tools": TOOLS})
    with pytest.raises(RequestError, match=r"messages\[1\] calls 'say' with invalid JSON"):
        prepare(messages=history("{"))


def test_an_unknown_parser_is_a_launch_error():
    with pytest.raises(LaunchError, match=r"'pythonic' is unknown.*hermes"):
        Tools("pythonic")
