"""`/v1/responses`, through the `openai` package and the Agents SDK, against the chat route."""

import asyncio
import json
from typing import Literal

import numpy as np
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from omni import Capture
from omni.http.openai.response_input import messages_from
from omni.testing import FakeServer
from tests.conftest import SMOLLM
from tests.http.support import Http, array_in, gateway_for

EVENT = TypeAdapter(ResponseStreamEvent)
QUESTION = "What is the capital of France?"
GREEDY = {"model": SMOLLM, "temperature": 0, "max_output_tokens": 12}
PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": PARAMETERS, "strict": True}
ANY_TEXT = r"ANY: /[\s\S]+/"


def custom_tool(grammar):
    return {"type": "custom", "name": "exec", "format": {"type": "grammar", "syntax": "lark", "definition": grammar}}


@pytest.fixture(scope="module")
def http(smollm):
    with gateway_for(smollm) as http:
        yield http


def chat_reply(http, messages):
    return http.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=12)["choices"][0]["message"]


def streamed(http, **body):
    status, text = http.send("/v1/responses", GREEDY | body | {"stream": True})
    assert status == 200, text
    events = []
    for block in text.strip().split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {EVENT.validate_python(events[-1]).type}"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def test_a_chain_of_responses_equals_the_same_chat_and_drops_old_instructions(http):
    api = http.openai.responses
    first = api.create(**GREEDY, input=QUESTION, instructions="Be brief.")
    Response.model_validate(first.to_dict())
    history = [{"role": "user", "content": QUESTION}]
    history.append(chat_reply(http, [{"role": "system", "content": "Be brief."}, *history]))
    assert first.output_text == history[-1]["content"]
    expected = chat_reply(http, [*history, {"role": "user", "content": "And of Japan?"}])["content"]
    assert "Tokyo" in expected
    with api.stream(**GREEDY, input="And of Japan?", previous_response_id=first.id) as stream:
        assert stream.get_final_response().output_text == expected
    by_hand = [
        history[0],
        *first.output,
        {"role": "user", "content": [{"type": "input_text", "text": "And of Japan?"}]},
    ]
    assert api.create(**GREEDY, input=by_hand).output_text == expected
    assert api.retrieve(first.id) == first
    api.delete(first.id)
    with pytest.raises(openai.NotFoundError, match="--max-stored-mb"):
        api.create(**GREEDY, input="Again", previous_response_id=first.id)


def test_a_stream_has_every_state_once_and_says_why_it_was_cut(http, smollm):
    events = streamed(http, input=QUESTION, capture={"layers": [3]}, max_output_tokens=3)
    expected = smollm.generate([{"role": "user", "content": QUESTION}], max_tokens=3, capture=Capture([3]))
    states = [event["hidden_states"] for event in events if "hidden_states" in event]
    assert [position for each in states for position in each["positions"]] == expected.positions.tolist()
    np.testing.assert_array_equal(
        np.concatenate([array_in(each["layers"]["3"]) for each in states]), expected.hidden[3]
    )
    assert "".join(event.get("delta", "") for event in events) == expected.text
    last = events[-1]["response"]
    assert (events[-1]["type"], last["incomplete_details"]["reason"]) == ("response.incomplete", "max_output_tokens")
    assert last["usage"]["total_tokens"] == len(expected.prompt_token_ids) + 3


def test_a_streamed_call_is_answered_by_its_id(http):
    events = streamed(
        http,
        input="Weather in Paris?",
        tools=[WEATHER],
        tool_choice={"type": "function", "name": "weather"},
        max_output_tokens=64,
    )
    [call] = (response := events[-1]["response"])["output"]
    assert (
        json.loads("".join(event.get("delta", "") for event in events))
        == json.loads(call["arguments"])
        == {"city": "Paris"}
    )
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "It is snowing in Paris."}
    answer = http.openai.responses.create(**GREEDY, input=[result], previous_response_id=response["id"])
    made = {"id": call["call_id"], "type": "function", "function": {"name": "weather", "arguments": call["arguments"]}}
    history = [
        {"role": "user", "content": "Weather in Paris?"},
        {"role": "assistant", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": call["call_id"], "content": result["output"]},
    ]
    assert answer.output_text == chat_reply(http, history)["content"]


@pytest.mark.parametrize("kind", [{"type": "item_reference"}, {}])
def test_an_item_reference_stands_for_a_stored_item(http, kind):
    api, question = http.openai.responses, {"role": "user", "content": QUESTION}
    first, more = api.create(**GREEDY, input=[question]), {"role": "user", "content": "And of Japan?"}
    by_reference = [question, kind | {"id": first.output[0].id}, more]
    reply, expected = (api.create(**GREEDY, input=items) for items in (by_reference, [question, *first.output, more]))
    assert (reply.output_text, reply.usage) == (expected.output_text, expected.usage)
    api.delete(first.id)
    with pytest.raises(openai.NotFoundError, match="item_reference names"):
        api.create(**GREEDY, input=by_reference)


def test_codexs_request_is_answered_and_a_call_names_its_namespace(http):
    group = {"type": "namespace", "name": "sky", "description": "Looks up.", "tools": [WEATHER | {"strict": False}]}
    asked = {
        "input": [{"type": "message", "id": "msg_1", "role": "user", "content": "Weather in Paris?"}],
        "tools": [group, {"type": "web_search", "external_web_access": False}],
        "reasoning": {"summary": "detailed"},
        "include": ["reasoning.encrypted_content"],
        "client_metadata": {"turn_id": "1"},
        "max_tool_calls": 1,
        "store": False,
    }
    forced = {"tool_choice": "required", "parallel_tool_calls": False, "max_output_tokens": 64}
    response = streamed(http, **asked, **forced)[-1]["response"]
    [call] = response["output"]
    assert (call["namespace"], call["name"], json.loads(call["arguments"])) == ("sky", "weather", {"city": "Paris"})
    assert ([tool["type"] for tool in response["tools"]], response["max_tool_calls"]) == (["namespace"], 1)
    assert messages_from([call])[0]["tool_calls"][0]["function"]["name"] == "sky.weather"


def test_structured_output_parses(http):
    class Capital(BaseModel):
        city: Literal["Paris", "Rome"]

    parsed = http.openai.responses.parse(**GREEDY | {"max_output_tokens": 32}, input=QUESTION, text_format=Capital)
    assert isinstance(parsed.output_parsed, Capital)


@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_sdk_runs_a_tool(http, streams):
    import agents

    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def weather(city: Literal["Paris"]) -> str:
        asked.append(city)
        return "It is snowing in Paris."

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{http.url}/v1", api_key="none") as api:
            settings = agents.ModelSettings(
                tool_choice="weather", temperature=0, max_tokens=200, extra_body={"stop": ["."]}
            )
            agent = agents.Agent(
                "Forecaster", tools=[weather], model=agents.OpenAIResponsesModel(SMOLLM, api), model_settings=settings
            )
            if not streams:
                return (await agents.Runner.run(agent, "Weather in Paris?")).final_output
            result = agents.Runner.run_streamed(agent, "Weather in Paris?")
            assert len([event async for event in result.stream_events()]) > 10
            return result.final_output

    assert asyncio.run(run())
    assert asked == ["Paris"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": []}, "input is empty"),
        ({"input": [{"type": "computer_call", "id": "x"}]}, "computer_call"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "mcp", "name": "b"}]}]}, "mcp"),
        ({"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}]}, "mcp"),
        ({"input": [{"type": "custom_tool_call", "call_id": "a", "name": "b"}]}, "`input`"),
        ({"tools": [custom_tool('start: "yes" | "no"')]}, "grammar"),
        ({"tools": [custom_tool(f"start: MARK ANY | MARK\nMARK: start\n{ANY_TEXT}")]}, "grammar"),
        ({"tools": [custom_tool(f'start: "a" (MARK | ANY | MARK)\n{ANY_TEXT}')]}, "grammar"),
        ({"reasoning": {"context": "current_turn"}}, "current_turn"),
        ({"input": [{"role": "robot", "content": "Hi"}]}, "`role`"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "x"}]}]}, "input_file"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"background": True}, "background"),
        ({"conversation": "x"}, "conversation"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"logprob_token_ids": [1]}, "logprob_token_ids"),
        ({"stream": True, "top_p": 7}, "top_p"),
    ],
)
def test_what_is_not_served_is_refused_by_name(http, fields, named):
    assert named in http.refusal("/v1/responses", {"input": "Hi"} | fields)


def test_a_stream_that_fails_says_that_it_is_not_stored(tiny_http):
    asked = {"input": "Hi", "text": {"format": {"type": "json_object"}}, "stop": ['"'], "logit_bias": {ord('"'): 100}}
    last = streamed(tiny_http, **asked)[-1]
    assert (last["type"], last["response"]["store"]) == ("response.failed", False)
    assert last["response"]["output"][0]["status"] == "incomplete"


def test_the_store_keeps_within_its_bound():
    with FakeServer(max_stored_mb=0.004) as server:
        api = Http(server.url).openai.responses
        ids = [api.create(**GREEDY, input="Hi").id for _ in range(5)]
        assert api.retrieve(ids[-1]).id == ids[-1]
        too_large = api.create(**GREEDY, input="Hi", metadata={"note": "x" * 5000})
        assert too_large.store is False
        for gone in (ids[0], too_large.id, api.create(**GREEDY, input="Hi", store=False).id):
            with pytest.raises(openai.NotFoundError):
                api.retrieve(gone)
