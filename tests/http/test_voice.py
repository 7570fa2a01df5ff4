"""A chat with both `tools` and `audio`. The voice hums half a second for each piece of text that it is given."""

import base64
import json

import pytest

from omni.pipeline import Pipeline
from tests.http.support import gateway_for
from tests.pipeline.support import stage
from tests.servers import wait_until_idle

CHATS = "/v1/chat/completions"
PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "parameters": PARAMETERS}
TOOLS = {"tools": [{"type": "function", "function": WEATHER}]}
ASKED = {"messages": [{"role": "user", "content": "Hello!"}], "temperature": 0, "max_tokens": 40}
SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}


@pytest.fixture(scope="module")
def http(smollm):
    stages = [stage("thinker", "Generate", address=smollm.address), stage("voice", "Hum")]
    with Pipeline(stages) as pipeline, gateway_for(pipeline) as http:
        yield http
        wait_until_idle(pipeline)


def test_a_call_is_not_spoken(http):
    forced = TOOLS | {"tool_choice": "required", "parallel_tool_calls": False}
    for choice in http.post(CHATS, **ASKED, **SPOKEN, **forced, n=2)["choices"]:
        [call], audio = choice["message"]["tool_calls"], choice["message"]["audio"]
        assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}
        assert (audio["data"], audio["transcript"], choice["finish_reason"]) == ("", "", "tool_calls")


def test_a_streamed_call_of_the_older_kind_is_not_spoken(http):
    *events, _ = http.post(
        CHATS, **ASKED, **SPOKEN, functions=[WEATHER], function_call={"name": "weather"}, stream=True
    )
    deltas = [event["choices"][0]["delta"] for event in events]
    arguments = "".join(delta["function_call"]["arguments"] for delta in deltas if "function_call" in delta)
    assert json.loads(arguments) == {"city": "Paris"}
    assert not any(delta["audio"]["data"] or delta["audio"]["transcript"] for delta in deltas)
    assert [event["choices"][0]["finish_reason"] for event in events] == [None] * (len(events) - 1) + ["stop"]


def test_text_is_spoken_with_tools_on_offer(http):
    asked = ASKED | TOOLS | {"max_tokens": 5, "capture": {"layers": [1]}}
    written, spoken = http.post(CHATS, **asked), http.post(CHATS, **asked, **SPOKEN)
    [expected], [choice] = written["choices"], spoken["choices"]
    assert choice["message"]["audio"]["transcript"] == expected["message"]["content"] != ""
    assert len(base64.b64decode(choice["message"]["audio"]["data"])) > 24_000
    assert choice["hidden_states"]["positions"] == expected["hidden_states"]["positions"]
    assert (choice["finish_reason"], spoken["usage"]) == (expected["finish_reason"], written["usage"])


def test_a_server_with_no_voice_says_so(tiny_http):
    assert "needs a pipeline" in tiny_http.refusal(CHATS, ASKED | TOOLS | SPOKEN)
