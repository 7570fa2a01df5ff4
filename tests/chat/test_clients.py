"""Real clients, changed only in their URL, ask two questions that each take a tool call.

`benchmarks clients` does the same with those that are too large to install for the tests.
"""

import asyncio
import base64
import json

import agents
import anthropic
import numpy as np
import openai
import pytest
from agents.realtime import RealtimeAgent, RealtimeRunner

from tests.clients import ANSWERS, QUESTIONS, THOUGHT, forecast, puppet_show
from tests.http.support import array_in, gateway_for
from tests.http.test_responses import ANY_TEXT, custom_tool, streamed
from tests.media.files import image_file, picture
from tests.media_types import save_tiny_media_type
from tests.realtime.support import pcm, sound
from tests.servers import serve_in_thread

whole_and_streamed = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
PARAMETERS = {"type": "object", "properties": {"day": {"type": "integer"}}, "required": ["day"]}
FUNCTION = {"name": "forecast", "description": forecast.__doc__, "parameters": PARAMETERS}

agents.set_tracing_disabled(True)


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with puppet_show("gptoss", tmp_path_factory.mktemp("puppet")) as http:
        yield http


@whole_and_streamed
def test_openais_chat(http, streams):
    api, messages = http.openai.chat.completions, []

    def ask(message):
        messages.append(message)
        asked = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
        if streams:
            with api.stream(**asked) as stream:
                [choice] = stream.get_final_completion().choices
        else:
            [choice] = api.create(**asked).choices
        assert choice.message.reasoning == THOUGHT
        messages.append(choice.message)
        return choice.message

    for question, answer in zip(QUESTIONS, ANSWERS, strict=True):
        [call] = ask({"role": "user", "content": question}).tool_calls
        result = forecast(**json.loads(call.function.arguments))
        assert ask({"role": "tool", "tool_call_id": call.id, "content": result}).content == answer


@whole_and_streamed
def test_openais_responses(http, streams):
    api, items = http.openai.responses, []

    def ask(item):
        items.append(item)
        asked = {"model": "any", "input": items, "tools": [{"type": "function", **FUNCTION}]}
        if streams:
            with api.stream(**asked) as stream:
                response = stream.get_final_response()
        else:
            response = api.create(**asked)
        assert response.output[0].content[0].text == THOUGHT
        items.extend(response.output)
        return response

    for question, answer in zip(QUESTIONS, ANSWERS, strict=True):
        _, call = ask({"role": "user", "content": question}).output
        result = forecast(**json.loads(call.arguments))
        assert ask({"type": "function_call_output", "call_id": call.call_id, "output": result}).output_text == answer


def test_what_codex_sends_for_its_default_model(http):
    """Its tools are an item, and its shell is behind a custom tool."""
    tool = custom_tool(f'\nstart: noted | plain\nnoted: "//" ANY\nplain: ANY\n{ANY_TEXT}\n')
    group = {"type": "namespace", "name": "functions", "description": "", "tools": [tool]}
    items = [{"type": "additional_tools", "role": "developer", "tools": [group]}, {"role": "user", "content": "Rain?"}]
    asked = {"max_output_tokens": 999, "reasoning": {"effort": "low", "context": "all_turns"}}
    *events, last = streamed(http, input=items, **asked)
    thought, call = last["response"]["output"]
    assert (call["type"], call["namespace"], call["name"]) == ("custom_tool_call", "functions", "exec")
    assert call["input"] == 'text(await tools.exec_command({cmd: "echo hail-$((100 + 1))"}))'
    deltas = [each for each in events if each.get("item_id") == call["id"] and "delta" in each]
    assert "".join(each["delta"] for each in deltas) == call["input"]
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": forecast(1)}
    by_hand = http.openai.responses.create(model="any", input=[*items, thought, call, result])
    stored = http.openai.responses.create(
        model="any", input=[result], tools=[tool], previous_response_id=last["response"]["id"]
    )
    assert (by_hand.output_text, by_hand.usage) == (ANSWERS[0], stored.usage)


@pytest.mark.parametrize(
    ("kind", "streams"), [(agents.OpenAIResponsesModel, False), (agents.OpenAIChatCompletionsModel, True)]
)
def test_the_agents_sdk_in_text(http, kind, streams):
    async def converse():
        async with openai.AsyncOpenAI(base_url=f"{http.url}/v1", api_key="none", max_retries=0) as api:
            tools, history = [agents.function_tool(forecast)], []
            agent = agents.Agent("Forecaster", instructions="Be brief.", model=kind("any", api), tools=tools)
            for question, answer in zip(QUESTIONS, ANSWERS, strict=True):
                history.append({"role": "user", "content": question})
                if streams:
                    async for _ in (result := agents.Runner.run_streamed(agent, history)).stream_events():
                        pass
                else:
                    result = await agents.Runner.run(agent, history)
                assert result.final_output == answer
                history = result.to_input_list()

    asyncio.run(converse())


def test_the_agents_sdk_in_speech_which_holds_neither_thought_nor_call(http):
    async def hear_answer(events):
        """The results of the tools that ran, what was said, and how many pieces and seconds that took."""
        results, pieces, seconds = [], [], 0
        async for event in events:
            assert event.type != "error", event
            if event.type == "tool_end":
                results.append(event.output)
            elif event.type == "audio":
                seconds += len(event.audio.data) / 48_000
            elif event.type == "raw_model_event" and event.data.type == "transcript_delta":
                pieces.append(event.data.delta)
            elif event.type == "agent_end" and pieces:
                break
        return results, pieces, seconds

    async def converse():
        agent = RealtimeAgent("Forecaster", instructions="Be brief.", tools=[agents.function_tool(forecast)])
        session = await RealtimeRunner(agent).run(model_config={"url": f"ws{http.url[4:]}/v1/realtime", "api_key": "-"})
        async with session, asyncio.timeout(60):
            events = aiter(session)
            for day, (question, answer) in enumerate(zip(QUESTIONS, ANSWERS, strict=True), 1):
                await session.send_audio(pcm(sound(question, 1)))
                results, pieces, seconds = await hear_answer(events)
                assert (results, "".join(pieces)) == ([forecast(day)], answer)
                assert seconds == pytest.approx(len(pieces) / 2, abs=0.05)  # `Hum` gives each piece half a second

    asyncio.run(converse())


@whole_and_streamed
def test_anthropics_tool_runner(http, streams):
    """It asks for a thread first, and goes on without one only if the refusal has the right code."""
    messages = []
    with anthropic.Anthropic(base_url=http.url, api_key="none", max_retries=0) as api:
        for question, answer in zip(QUESTIONS, ANSWERS, strict=True):
            messages.append({"role": "user", "content": question})
            asked = {"model": "any", "max_tokens": 999, "tools": [anthropic.beta_tool(forecast)], "max_iterations": 2}
            runner = api.beta.messages.tool_runner(**asked, messages=list(messages), stream=streams)
            for each in runner:
                made = each.get_final_message() if streams else each
                messages.append({"role": "assistant", "content": made.content})
                messages += filter(None, [runner.generate_tool_call_response()])
            thought, text = made.content
            assert (thought.thinking, text.text, made.stop_reason) == (THOUGHT, answer, "end_turn")


def test_anthropics_image_block_is_the_chat_routes_image(tmp_path):
    one, other = (base64.b64encode(image_file(picture(seed, 84, 56))).decode() for seed in (0, 1))
    text = {"type": "text", "text": "What is this?"}
    own = {"capture": {"layers": ["final"], "positions": "last_prompt"}, "temperature": 0}

    def messages_with(data):
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        return [{"role": "user", "content": [image, text]}]

    with (
        serve_in_thread(model=str(save_tiny_media_type("llava", tmp_path)), device="cpu") as client,
        gateway_for(client) as http,
        anthropic.Anthropic(base_url=http.url, api_key="none", max_retries=0) as api,
    ):
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{one}"}}
        chat = http.post(
            "/v1/chat/completions", messages=[{"role": "user", "content": [image, text]}], max_tokens=4, **own
        )
        same, unlike = (
            api.messages.create(model="any", messages=messages_with(data), max_tokens=4, extra_body=own)
            for data in (one, other)
        )
        counted = api.messages.count_tokens(model="any", messages=messages_with(one)).input_tokens
    [choice] = chat["choices"]
    assert counted == same.usage.input_tokens == chat["usage"]["prompt_tokens"]
    expected = array_in(choice["hidden_states"]["layers"]["final"])
    np.testing.assert_allclose(array_in(same.hidden_states["layers"]["final"]), expected, atol=1e-4)
    assert not np.allclose(array_in(unlike.hidden_states["layers"]["final"]), expected, atol=1e-2)
