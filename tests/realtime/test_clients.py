"""What real clients send at their defaults."""

import asyncio

import pytest

from omni.pipeline import Pipeline
from tests.http.support import gateway_for
from tests.pipeline.support import stage
from tests.realtime.support import pcm, sound, talk_to

HELLO = "Hello there, how are you?"


@pytest.fixture(scope="module")
def http(tiny):
    stages = [stage("ears", "Ears"), stage("thinker", "Generate", address=tiny.address, max_tokens=4)]
    with Pipeline([*stages, stage("voice", "Hum")]) as pipeline, gateway_for(pipeline) as http:
        yield http


def test_the_agents_sdk_gets_its_instructions_and_tools_set_and_is_answered(http):
    from agents import function_tool, set_tracing_disabled
    from agents.realtime import RealtimeAgent, RealtimeRunner

    @function_tool
    def wait() -> str:
        return "Done"

    async def converse():
        runner = RealtimeRunner(RealtimeAgent("Greeter", instructions="Be brief.", tools=[wait]))
        session, events = await runner.run(model_config={"url": f"ws{http.url[4:]}/v1/realtime", "api_key": "-"}), []
        async with session, asyncio.timeout(60):
            await session.send_audio(pcm(sound(HELLO, 1)))
            async for event in session:
                assert event.type != "error", event
                if event.type == "raw_model_event" and event.data.type == "raw_server_event":
                    events.append(event.data.data)
                if event.type == "agent_end":
                    break
        return {each["type"]: each for each in events}

    set_tracing_disabled(True)
    last = asyncio.run(converse())
    settings = last["session.updated"]["session"]
    assert (settings["instructions"], [tool["name"] for tool in settings["tools"]]) == ("Be brief.", ["wait"])
    assert last["response.done"]["response"]["status"] != "failed"


def test_semantic_vad_ends_turns_by_a_silence_that_its_eagerness_sets(http):
    def turns(**fields):
        heard = {"turn_detection": {"type": "semantic_vad", "create_response": False, **fields}}
        with talk_to(http.url) as talk:
            rules = talk.update(audio={"input": heard})["audio"]["input"]["turn_detection"]
            talk.speak(HELLO, 0.9, HELLO, 2)
            talk.update()
            assert rules["type"] == "server_vad" and not talk.of("response.created")
            return len(talk.of("input_audio_buffer.committed"))

    assert (turns(), turns(eagerness="medium", interrupt_response=True), turns(eagerness="low")) == (2, 2, 1)


def test_asking_for_transcripts_where_there_are_none_does_not_lose_the_other_settings(tiny):
    with gateway_for(tiny) as http, talk_to(http.url) as talk:
        heard = {"transcription": {"model": "gpt-4o-mini-transcribe"}}
        assert talk.update(instructions="Be brief.", audio={"input": heard})["instructions"] == "Be brief."


def test_an_images_detail_is_a_hint(http):
    with talk_to(http.url) as talk:
        for detail in ("auto", "low", "high"):
            image = {"type": "input_image", "image_url": "data:image/png;base64,", "detail": detail}
            talk.send("conversation.item.create", item={"type": "message", "role": "user", "content": [image]})
            assert talk.until("conversation.item.done")["item"]["content"] == [image]


def test_a_missing_item_has_openais_code_for_each_event(http):
    with talk_to(http.url) as talk:
        for action, fields in ("retrieve", {}), ("delete", {}), ("truncate", {"content_index": 0, "audio_end_ms": 0}):
            talk.send(f"conversation.item.{action}", item_id="lost", event_id="rci_lost", **fields)
            error = talk.until("error")["error"]
            assert (error["code"], error["event_id"]) == (f"item_{action}_invalid_item_id", "rci_lost")
