"""Guides and tools through the `openai` client, against SmolLM2, whose chat template knows no tools."""

import json
import re

import jsonschema
import openai
import pydantic
import pytest

from omni.config import ServerConfig
from omni.http.gateway import Gateway

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "The weather.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "get_time"}},
]
WEATHER = {"type": "function", "function": {"name": "get_weather"}}


@pytest.fixture(scope="module")
def client(smollm):
    with Gateway(ServerConfig(port=0, api_key="", log_interval_s=0)) as gateway:
        gateway.connect(smollm.address, smollm.info())
        with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
            yield client


@pytest.fixture(scope="module")
def asked(smollm):
    return {"model": smollm.info().model, "messages": QUESTION, "temperature": 0, "max_tokens": 48}


@pytest.fixture
def chat(client, asked):
    return lambda **fields: client.chat.completions.create(**asked, extra_body=fields).choices[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "structural_tag", "format": {"type": "json_schema", "json_schema": SCHEMA}}},
        {"structured_outputs": {"json": SCHEMA}},
        {"guided_json": json.dumps(SCHEMA), "guided_whitespace_pattern": ""},
        {"json_schema": SCHEMA, "response_format": {"type": "text"}},
    ],
)
def test_each_way_to_give_a_schema_holds(chat, fields):
    choice = chat(**fields)
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object"}, "max_tokens": 3}, r'\{(".*|\})'),
        ({"guided_json": {}, "max_tokens": 2}, r'["{\[\d-].*|true|false|null'),
        ({"guided_regex": r"\d{3}"}, r"\d{3}"),
        ({"guided_choice": ["c++", "日本"]}, r"c\+\+|日本"),
        ({"guided_choice": ["décembre"]}, "décembre"),
        ({"structured_outputs": {"choice": ["(x)"]}}, r"\(x\)"),
        ({"guided_grammar": 'root ::= "a" [bc]'}, "a[bc]"),
        ({"grammar": 'root ::= "a" [bc]'}, "a[bc]"),
    ],
)
def test_other_constraints_hold(chat, fields, pattern):
    assert re.fullmatch(pattern, chat(**fields).message.content)


def test_completions_are_guided_too(client, asked):
    reply = client.completions.create(model=asked["model"], prompt="Hi", n=2, extra_body={"guided_regex": "[xy]{2}"})
    assert [bool(re.fullmatch("[xy]{2}", choice.text)) for choice in reply.choices] == [True, True]


def test_the_client_parses_a_pydantic_model(client, asked):
    class Forecast(pydantic.BaseModel):
        is_raining: bool

    assert isinstance(
        client.chat.completions.parse(**asked, response_format=Forecast).choices[0].message.parsed, Forecast
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"guided_json": ""}, "guided_json.*empty"),
        ({"guided_regex": ""}, "guided_regex.*empty"),
        ({"guided_choice": []}, "guided_choice.*empty"),
        ({"guided_choice": "a"}, "Expected `array.*guided_choice"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex and response_format"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "give only one"),
        ({"structured_outputs": {"regexp": "a"}}, "regexp"),
        ({"structured_outputs": {}}, "no constraint"),
        ({"response_format": {"type": "json_schema"}}, "needs"),
        ({"response_format": {"type": "yaml"}}, "yaml"),
        ({"guided_json": {"uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {}, "guided_whitespace_pattern": "\n+"}, "whitespace_pattern"),
        ({"tools": TOOLS[1:], "tool_choice": WEATHER}, "names 'get_weather'"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "custom tools are not supported"),
        ({"tools": TOOLS, "function_call": "auto"}, "use only tools"),
        ({"tools": TOOLS * 2}, "more than one"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "guided_regex": "a"}, "tools and another constraint"),
    ],
)
def test_bad_constraints_get_400(chat, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(**fields)


def test_a_named_tool_gets_valid_arguments_whole_and_streamed(client, asked):
    choice = client.chat.completions.create(**asked, tools=TOOLS, tool_choice=WEATHER).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("stop", None, "get_weather")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)

    stream = client.chat.completions.create(**asked, tools=TOOLS, tool_choice=WEATHER, stream=True)
    choices = [chunk.choices[0] for chunk in stream]
    first, *rest = deltas = [delta for each in choices for delta in each.delta.tool_calls or ()]
    assert (first.function.name, first.type, choices[-1].finish_reason) == ("get_weather", "function", "stop")
    assert first.id and rest and not any(each.id for each in rest)
    assert "".join(each.function.arguments for each in deltas) == call.function.arguments
    assert not any(each.delta.content for each in choices)


def test_the_older_functions_get_a_function_call_whole_and_streamed(client, asked):
    fields = asked | {"functions": [TOOLS[1]["function"]], "function_call": {"name": "get_time"}}
    choice = client.chat.completions.create(**fields).choices[0]
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, json.loads(call.arguments)) == ("stop", "get_time", {})
    deltas = [chunk.choices[0].delta.function_call for chunk in client.chat.completions.create(**fields, stream=True)]
    assert "".join((each.name or "") + each.arguments for each in deltas if each) == call.name + call.arguments


def test_a_response_format_that_says_it_is_not_strict_may_have_any_keyword(chat):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    named = {"name": "pair", "schema": schema, "strict": False}
    assert chat(response_format={"type": "json_schema", "json_schema": named}).message.content == "[1, 1]"


def test_a_required_tool_is_called(chat):
    choice = chat(tools=TOOLS, tool_choice="required", max_tokens=100)
    assert choice.finish_reason == "tool_calls"
    for call in choice.message.tool_calls:
        schema = {"get_weather": SCHEMA, "get_time": {"const": {}}}[call.function.name]
        jsonschema.validate(json.loads(call.function.arguments), schema)


def test_tool_choice_none_is_a_plain_chat(chat):
    assert chat(tools=TOOLS, tool_choice="none", max_tokens=6).message == chat(max_tokens=6).message


def test_calls_and_results_in_the_history_reach_the_model(client, asked, smollm):
    call = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city":"Paris"}'}}
    history = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Hail"},
    ]
    changed = {"messages": QUESTION + history, "max_tokens": 2, "extra_body": {"return_token_ids": True}}
    reply = client.chat.completions.create(**asked | changed, tools=TOOLS)
    prompt = smollm.detokenize(reply.prompt_token_ids)
    assert '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>' in prompt
    assert all(text in prompt for text in ("Hail", "get_time", "The weather."))
