"""Each family's published template against our guide and our reader."""

import jsonschema
import pytest

from omni import Guide
from omni.chat.call_formats import CALL_FORMATS
from tests.chat.support import Prepared, calls_in
from tests.chat_templates import ANSWER, ARGUMENTS, THINKING, THOUGHT, TOOLS, Template, reply
from tests.guided.conftest import byte_tokenizer, language  # noqa: F401

FAMILIES = {
    **{"qwen3": "hermes", "qwen3_5_think": "qwen3_coder", "qwen3_coder": "qwen3_coder"},
    **{"nemotron_3_nano": "qwen3_coder", "glm4moe": "glm", "glm5": "glm", "gemma4": "gemma4", "gptoss": "harmony"},
    **{"llama3_1": "llama3_json", "mistral_medium_3_5": "mistral", "mistral_7b_v0_3": "mistral_v3"},
    **{"mistral_nemo": "mistral_nemo", "lfm2_2_5_v3": "lfm2", "olmo3_instruct": "olmo3", "deepseekv3": "deepseek_v3"},
    **{"deepseekv3_v5": "deepseek_v31", "deepseekv4_1_flash": "deepseek_v41", "inkling": "inkling"},
    **{"muse_spark": "muse"},
}
families = pytest.mark.parametrize("name", FAMILIES)
NOTHING = {"type": "function", "function": {"name": "get_weather_now"}}  # whose name begins with the other's


def prepared(name, **options):
    return Prepared(Template(name).source, chat_template_kwargs=THINKING, **options)


def script(name, message, tools=TOOLS):
    text, end = Template(name).script(message, tools)
    return text + end if end == "<|call|>" else text  # here it is no stop token


def tool(properties, name="get_weather", strict=None, **keywords):
    parameters = {"type": "object", "properties": properties, **keywords}
    return {
        "type": "function",
        "function": {"name": name, "description": "", "parameters": parameters, "strict": strict},
    }


def test_every_format_has_a_published_template_here():
    assert {*FAMILIES.values(), "qwen"} == CALL_FORMATS.keys()


@families
def test_a_thought_and_a_call_are_admitted_and_read_alike_however_the_text_is_cut(name, language):  # noqa: F811
    text = script(name, reply(calls=[ARGUMENTS]))
    for choice in ("auto",) if name == "inkling" else ("required", "auto"):  # which writes an empty answer first
        chat = prepared(name, tools=[*TOOLS, NOTHING], tool_choice=choice)
        assert text in chat.language(language)
    assert chat.expected.form.calls is CALL_FORMATS[FAMILIES[name]]
    for size in range(1, len(text) + 1):
        read = chat.read(text, size)
        assert (read.reasoning, read.text) == (THOUGHT if THOUGHT in text else "", "")
        assert calls_in(read) == [("get_weather", ARGUMENTS)]


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"gptoss", "llama3_1"}))  # these write one call a turn
def test_several_calls_beside_text(name, language):  # noqa: F811
    message = reply("Let me see.", calls=[{"city": "A"}, {"city": "B"}])
    text, chat = script(name, message), prepared(name, tools=TOOLS)
    assert text in chat.language(language)
    assert text not in prepared(name, tools=TOOLS, parallel_tool_calls=False).language(language)
    for size in (1, 7, len(text)):
        read = chat.read(text, size)
        assert read.text == ("Let me see." if "Let me see." in text else "")
        assert [arguments for _, arguments in calls_in(read)] == [{"city": "A"}, {"city": "B"}]


@families
def test_a_call_with_no_arguments(name, language):  # noqa: F811
    chat = prepared(name, tools=[*TOOLS, NOTHING])
    text = script(name, reply(calls=[{}], name="get_weather_now"))
    assert text in chat.language(language)
    assert calls_in(chat.read(text, 1)) == [("get_weather_now", {})]


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"lfm2_2_5_v3"}))  # which escapes nothing in its history
def test_values_come_back_exactly(name, language):  # noqa: F811
    code = '  if a < b: {\n\t"x}", \\ [1], k: v\n}\n</function>\n</tool_call> ]\n'
    properties = {
        "code": {"type": "string"},
        "digits": {"type": "string"},
        "nested": {"$ref": "#/$defs/Place"},
        "number": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "with-dash": {"enum": [1, 2]},
    }
    place = {"type": "object", "properties": {"x": {"type": "string"}}}
    arguments = {"code": code, "digits": "12", "nested": {"x": "1"}, "number": 1.5, "with-dash": 2}
    tools = [tool(properties, **{"$defs": {"Place": place}})]
    text, chat = script(name, reply(calls=[arguments]), tools), prepared(name, tools=tools)
    assert text in chat.language(language)
    assert calls_in(chat.read(text, 1)) == calls_in(chat.read(text)) == [("get_weather", arguments)]


@families
def test_whatever_a_strict_tools_guide_admits_is_read_as_arguments_that_fit(name, language):  # noqa: F811
    properties = {
        "unit": {"enum": ["c", "f"]},
        "on": {"type": "boolean"},
        "pair": {"type": "array", "items": {"enum": [1, "a"]}, "minItems": 2, "maxItems": 2},
    }
    tools = [tool(properties, strict=True, required=["on"], additionalProperties=False)]
    chat = prepared(name, tools=tools, tool_choice=tools[0])
    before = script(name, reply(calls=[{}]), tools)
    thought = before[: before.index("</think>") + 8] if chat.expected.form.prefix else ""
    admitted = language(structural_tag=chat.expected.guide.structural_tag)
    for text in admitted.samples(10):
        [(_, arguments)] = calls_in(chat.read(thought + text, 3, admitted=admitted))
        jsonschema.validate(arguments, tools[0]["function"]["parameters"])


@pytest.mark.parametrize("name", ["qwen3", "muse_spark"])
def test_a_strict_call_that_breaks_its_schema_is_an_error(name, language):  # noqa: F811
    tools = [tool({"city": {"type": "string", "maxLength": 2}}, strict=True)]
    chat = prepared(name, tools=tools)
    with pytest.raises(ValueError, match=r"doesn't fit its schema.*too long"):
        chat.read(script(name, reply(calls=[{"city": "Rome"}]), tools), admitted=chat.language(language))


@families
def test_a_call_that_is_cut_short_never_passes_for_another(name):
    text, chat = script(name, reply(calls=[ARGUMENTS])), prepared(name, tools=TOOLS)
    [whole] = chat.read(text).tool_calls
    cut = [call for end in range(len(text)) for call in chat.read(text[:end], 1, reason="length").tool_calls]
    assert all(call.name == whole.name and whole.arguments.startswith(call.arguments) for call in cut)
    if chat.expected.form.calls.streams:
        assert len({call.arguments for call in cut}) > len(whole.arguments) - 9


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "gptoss", "inkling", "muse_spark"])
@pytest.mark.parametrize("tools", [[], TOOLS])
def test_a_guide_starts_after_the_thought(name, tools, language):  # noqa: F811
    chat = prepared(name, tools=tools, guide=Guide(json={"const": 4}))
    admitted, text = chat.language(language), script(name, reply("4")).removesuffix("<|end_message|>")
    assert text in admitted and text.replace("4", "5") not in admitted
    assert (chat.read(text, 1).reasoning, chat.read(text, 1).text) == (THOUGHT, "4")


@pytest.mark.parametrize("name", sorted(FAMILIES))
def test_an_answer_is_admitted_beside_tools(name, language):  # noqa: F811
    chat, text = prepared(name, tools=TOOLS), script(name, reply(ANSWER))
    assert text in chat.language(language)
    assert chat.read(text, 1).text.strip() == ANSWER


@pytest.mark.parametrize("name", sorted(FAMILIES))
def test_a_reply_with_a_thought_text_and_two_calls_is_taken_as_history(name):
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": "get_weather", "arguments": f'{{"city": "C{n}"}}'}}
        for n in range(2)
    ]
    history = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Looking", "reasoning_content": "Pondering", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": f"call_{n}", "content": f"R{n}"} for n in range(2)),
    ]
    prompt = prepared(name, messages=history, tools=[*TOOLS, NOTHING]).prompt
    shows_thoughts = THOUGHT in Template(name).render([history[0], reply(calls=[{}])], tools=TOOLS)
    words = ["C0", "C1", "R0", "R1", "get_weather_now"] + ["Pondering"] * shows_thoughts
    assert [word for word in words if word not in prompt] == []
    assert '\\"city' not in prompt


def test_a_template_that_leaves_calls_to_their_content_gets_them_in_the_models_format(monkeypatch):
    monkeypatch.setattr("tests.chat.support.Templated.encode", lambda _, text, **__: [0] * (1 + ("|" not in text)))
    history = [{"role": "user", "content": "Hello"}, reply(calls=[{"city": "Rome"}])]
    chat = prepared("lfm2", messages=history, tools=TOOLS)
    call = '<|tool_call_start|>[get_weather(city="Rome")]<|tool_call_end|>'
    assert call in chat.prompt and calls_in(chat.read(call)) == [("get_weather", {"city": "Rome"})]


def test_a_name_that_python_cannot_spell_is_refused_where_calls_are_python():
    with pytest.raises(ValueError, match="can't have the name '-i'"):
        prepared("lfm2_2_5_v3", tools=[tool({"-i": {}})])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gptoss", '<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city": "A"}<|call|>'),
        ("qwen3_coder", "So:\n<function=get_weather>\n<parameter=city>\nA\n</parameter>\n</function>\n</tool_call>"),
        ("llama3_1", '{"type": "function", "name": "get_weather", "parameters": {"city": "A"}}'),
    ],
)
def test_a_call_as_models_write_it_though_their_templates_do_not(name, text, language):  # noqa: F811
    chat = prepared(name, tools=[*TOOLS, NOTHING])
    assert text in chat.language(language)
    assert calls_in(chat.read(text, 1)) == [("get_weather", {"city": "A"})]


@pytest.mark.parametrize("name", ["qwen3_coder", "glm5", "gemma4", "lfm2_2_5_v3", "deepseekv4_1_flash", "muse_spark"])
@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "object", "additionalProperties": {"type": "string"}},
        {"$ref": "#/$defs/A", "$defs": {"A": {"type": "object", "properties": {"port": {"type": "string"}}}}},
        {"anyOf": [{"type": "object", "properties": {key: {"type": "string"}}} for key in ("host", "port")]},
    ],
)
def test_a_parameter_outside_the_roots_properties_keeps_its_type(name, parameters, language):  # noqa: F811
    tools = [{"type": "function", "function": {"name": "get_weather", "description": "", "parameters": parameters}}]
    text, chat = script(name, reply(calls=[{"port": "8080"}])), prepared(name, tools=tools)
    assert text in chat.language(language)
    assert calls_in(chat.read(text)) == [("get_weather", {"port": "8080"})]


@pytest.mark.parametrize("name", ["gptoss", "muse_spark", "inkling"])
def test_an_answer_that_the_prompt_has_begun_goes_on_beside_tools(name, language):  # noqa: F811
    begun = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "It is"}]
    assert " four" in prepared(name, messages=begun, tools=TOOLS, continue_final_message=True).language(language)


def test_a_call_cannot_hide_in_a_thought_that_is_never_closed(language):  # noqa: F811
    text = script("qwen3", reply(calls=[ARGUMENTS]))
    assert text.replace("</think>", "") not in prepared("qwen3", tools=TOOLS).language(language)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5", "mistral_nemo", "gptoss"])
def test_after_a_result_the_prompt_has_the_system_message_and_the_text_before_its_call(name):
    result = {"role": "tool", "tool_call_id": "abcdefgh0", "content": "Hail"}
    chat = [{"role": "system", "content": "Brief"}, {"role": "user", "content": "Hello"}]
    prompt = prepared(name, messages=[*chat, reply("Looking", "", [ARGUMENTS]), result], tools=TOOLS).prompt
    assert prompt.index("Brief") < prompt.index("Looking") < prompt.index("Paulo") < prompt.index("Hail")


def test_half_a_surrogate_pair_in_a_list_of_calls_can_be_sent():
    text = '[TOOL_CALLS][{"name": "get_weather", "arguments": {"city": "\\ud83d"}}]'
    assert prepared("mistral_nemo", tools=TOOLS).read(text).tool_calls[0].arguments.encode() == b'{"city": "\\ud83d"}'
