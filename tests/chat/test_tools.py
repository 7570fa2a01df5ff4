"""Tool grammars and the reading of calls, with no model."""

import json

import pytest

from omni import Guide
from tests.chat.support import QUESTION, Prepared, calls_in
from tests.guided.conftest import byte_tokenizer, language  # noqa: F401
from tests.http import templates

TOOLS = [
    {"type": "function", "function": {"name": "say", "parameters": {"properties": {"text": {"type": "string"}}}}},
    {"type": "function", "function": {"name": "say_less"}},
]
TRICKY = json.dumps({"text": '}\\" </tool_call> {'})
CALLS = {
    "hermes": lambda name, arguments: f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>',
    "llama3_json": lambda name, arguments: f'{{"name": "{name}", "parameters": {arguments}}}',
}
SEPARATORS = {"hermes": "\n", "llama3_json": "; "}


def prepare(parser="hermes", messages=QUESTION, template=templates.HERMES, **options):
    return Prepared(template, messages, **{"tools": TOOLS, "tool_call_parser": parser} | options)


def only(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def with_call(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "say", "arguments": arguments}}
    return [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "ok"}]


@pytest.fixture
def admitted(language):  # noqa: F811
    return lambda chat: chat.language(language)


@pytest.mark.parametrize(("parser", "lead"), [("hermes", "\n"), ("llama3_json", "<|python_tag|>")])
def test_parallel_calls_are_read_alike_however_the_text_is_cut(admitted, parser, lead):
    call, chat = CALLS[parser], prepare(parser)
    text = f"Sure: <b> {{x}}{lead}{call('say', TRICKY)}{SEPARATORS[parser]}{call('say_less', '{}')}"
    assert text in admitted(chat)
    for size in range(1, len(text) + 1):
        read = chat.read(text, size)
        assert [(each.name, each.arguments) for each in read.tool_calls] == [("say", TRICKY), ("say_less", "{}")]
        assert read.text == "Sure: <b> {x}"


def test_arguments_that_are_json_go_out_as_they_come():
    assert (
        prepare().expected.reader().read(CALLS["hermes"]("say", '{"text": "abc"}')[:-17])[1]["tool_calls"][0].arguments
        == '{"text": "ab'
    )


def test_text_without_a_call_comes_through_whole():
    read = prepare().read(text := "a \n<tool b <tool_ ", 1)
    assert (read.text, read.tool_calls) == (text, [])


@pytest.mark.parametrize("fields", [{}, {"tool_choice": "required"}])
@pytest.mark.parametrize("strict", [None, False])
def test_a_tool_that_is_not_strict_gets_all_its_arguments_in_any_order(admitted, strict, fields):
    parameters = {"properties": {name: {"type": "integer"} for name in "abc"}, "required": ["b"]}
    function = {"name": "say", "parameters": parameters, "strict": strict}
    chat, arguments = prepare(tools=[{"type": "function", "function": function}], **fields), '{"c": 1, "b": 2, "a": 3}'
    assert (call := CALLS["hermes"]("say", arguments)) in admitted(chat)
    assert chat.read(call).tool_calls[0].arguments == arguments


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
        ({"tool_choice": only("auto", TOOLS[1])}, {"prose", "json", "less"}),
        ({"tool_choice": only("required", *TOOLS)}, {"say", "less", "both"}),
        ({"guide": Guide(json={"type": "array"})}, {"json", "say", "less", "both"}),
        ({"tools": loose}, {"prose", "json", "say", "bad arguments"}),
        ({"tools": loose, "tool_choice": "required"}, {"say"}),
    ]:
        allowed = admitted(prepare(parser, **fields))
        assert {name for name, text in texts.items() if text in allowed} == expected, fields


@pytest.mark.parametrize("parser", CALLS)
def test_an_answer_beside_tools_is_validated(admitted, parser):
    allowed = admitted(chat := prepare(parser, guide=Guide(json={"minProperties": 2})))
    assert chat.read(CALLS[parser]("say", '{"text": "a"}'), admitted=allowed).tool_calls
    assert chat.read('{"a": 1, "b": 1}', 1, admitted=allowed).text
    with pytest.raises(ValueError, match="enough properties"):
        chat.read('{"a": 1, "a": 1}', 1, admitted=allowed)


def test_a_forced_call_comes_after_the_thought(admitted):
    allowed = admitted(prepare(tool_choice="required", template=templates.HERMES + "<think>{# </think> #}"))
    assert "Maybe <tool_call> it.</think>\n\n" + CALLS["hermes"]("say_less", "{}") in allowed
    assert "Maybe.</think>\n\nNo." not in allowed


def test_a_template_with_tools_gets_them_all_and_parsed_arguments():
    chat = prepare(messages=with_call('{"text": "a"}'), tool_choice=only("auto", TOOLS[1]))
    assert chat.prompt == templates.render(templates.HERMES, with_call({"text": "a"}), tools=TOOLS)


def in_history(arguments):
    prompt = prepare(messages=with_call(arguments)).prompt
    return json.loads(prompt.partition("<tool_call>")[2].partition("</tool_call>")[0])["arguments"]


def test_arguments_cut_anywhere_are_read_as_far_as_they_go():
    whole = r' {"text": "caf\u00e9 \"x\"", "more": [-1.5e3, true, null, {"a": {}}]}'
    for end in range(len(whole) + 1):
        arguments = in_history(whole[:end])
        assert list(arguments) == ["text", "more"][: len(arguments)], whole[:end]
        assert 'café "x"'.startswith(arguments.get("text", ""))
    assert arguments == json.loads(whole)


@pytest.mark.parametrize("text", ["say hello", "[1]", r'{"a": "\ud800x"}'])
def test_arguments_that_cannot_be_read_stay_text(text):
    assert in_history(text) == {"arguments": text}


@pytest.mark.parametrize(
    ("template", "parser"),
    [("HERMES", "hermes"), ("LLAMA_3", "llama3_json"), ("LISTS_ONLY", "hermes"), ("GEMMA_2", "hermes")],
)
def test_the_parser_follows_the_template(admitted, template, parser):
    chat = prepare(None, with_call('{"text": "a"}'), template=getattr(templates, template), tool_choice="required")
    call = CALLS[parser]("say", '{"text": "a"}')
    assert call in admitted(chat)
    assert calls_in(chat.read(call)) == [("say", {"text": "a"})]
    assert call in chat.prompt


@pytest.mark.parametrize("template", [templates.MISTRAL, templates.XML_CALLS])
def test_tools_are_refused_with_the_flag_to_set_if_no_parser_reads_the_templates_calls(template):
    with pytest.raises(ValueError, match="--tool-call-parser generic"):
        prepare(None, template=template)
    assert CALLS["hermes"]("FUNCTION_NAME", "{...}") in prepare("generic", template=template).prompt
    assert prepare("hermes", template=template).prompt == templates.render(template, QUESTION, tools=TOOLS)


@pytest.mark.parametrize(
    ("schema", "held", "broken"),
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 1], ["a"]),
        ({"type": "string", "pattern": "^[a-c]+$", "maxLength": 2}, "abc", "d"),
        ({"type": "string", "pattern": "^[0-9-]+$", "format": "date"}, "2024-01-31", "May"),
        ({"type": "string", "pattern": r"^(?!x)\w+\b"}, "abc", 1),
        ({"type": "number", "multipleOf": 0.5, "minimum": 1}, 1.5, 0),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, "a"),
        ({"type": "integer", "not": {"const": 1}, "if": {}, "then": {}}, 2, "a"),
        ({"type": "string", "allOf": [{"pattern": "a"}, {"pattern": "b"}]}, "ab", 1),
    ],
)
def test_a_tool_that_is_not_strict_is_held_to_the_keywords_that_a_grammar_can_hold(admitted, schema, held, broken):
    def chat(**fields):
        function = {"name": "say", "parameters": {"properties": {"a": schema}, "required": ["a"]}, **fields}
        return prepare(tools=[{"type": "function", "function": function}], tool_choice="required")

    good, bad = (CALLS["hermes"]("say", json.dumps({"a": value})) for value in (held, broken))
    for allowed in (admitted(chat()), admitted(chat(strict=False))):
        assert good in allowed and bad not in allowed
        assert calls_in(chat().read(good, admitted=allowed)) == [("say", {"a": held})]
    with pytest.raises(ValueError, match="can't be enforced"):
        admitted(chat(strict=True))


@pytest.mark.parametrize("schema", [{"$ref": "other.json"}, {"required": True}, {"minLength": 3, "maxLength": 2}])
def test_a_tool_that_is_not_strict_takes_any_object_if_its_schema_makes_no_grammar(admitted, schema):
    function = {"name": "say", "parameters": {"properties": {"a": schema}}}
    allowed = admitted(prepare(tools=[{"type": "function", "function": function}], tool_choice="required"))
    assert CALLS["hermes"]("say", '{"a": 1}') in allowed
    assert CALLS["hermes"]("say", "[1]") not in allowed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"parser": "pythonic"}, r"'pythonic' is unknown.*hermes"),
        ({"chat_template_kwargs": {"tools": TOOLS}}, "give only the option"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "rename it"),
    ],
)
def test_what_cannot_work_is_refused_by_name(options, words):
    with pytest.raises(ValueError, match=words):
        prepare(**options)
