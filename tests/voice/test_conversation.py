"""Spoken conversations with the real models of configs/voice.yaml."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher

import numpy as np
import openai
import pytest
from playwright.sync_api import expect

from omni import RequestError
from omni.pipeline import Chunk
from tests.media.files import audio_file
from tests.media.speech import RATE, said
from tests.realtime.support import TRANSCRIBED, sound, talk_to, text_of
from tests.servers import wait_until_idle

pytestmark = pytest.mark.slow

BRIEF = {"instructions": "Answer in one short sentence.", "max_output_tokens": 24}
QUESTION = "What is the capital of France?"
LONG = "In the afternoon they walked along the river until they came to an old stone bridge."
COUNT_PLAYED = """() => {
    const sources = AudioBufferSourceNode.prototype, start = sources.start;
    window.playedSeconds = 0;
    sources.start = function (when) { playedSeconds += this.buffer.duration; start.call(this, when); };
}"""


def is_saying(server, audio, text, others=()):
    """The voice has noise and Whisper is tiny, so a word may be misheard. No other text may fit better."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as api:
        heard = api.audio.transcriptions.create(model="any", file=("reply.pcm", audio)).text
    fits = {each: SequenceMatcher(None, each.lower(), heard.lower()).ratio() for each in (text, *others)}
    return fits[text] == max(fits.values()) > 0.7


def test_the_third_turn_needs_the_first_and_finds_it_cached(server, client):
    with talk_to(server.url, **BRIEF) as talk:
        for line in (QUESTION, "What is the capital of Japan?", "Which country did I ask about first?"):
            talk.events.clear()
            computed = client.stats().computed_tokens
            talk.speak(0.3, line, 0.8)
            response = talk.until("response.done")["response"]
            assert talk.of(TRANSCRIBED)[0]["transcript"].lower() == line.lower()
        assert "France" in text_of(response)
        assert is_saying(server, talk.audio(), text_of(response))
        computed = client.stats().computed_tokens - computed
        assert computed < response["usage"]["total_tokens"] - 32  # two blocks at least were not computed again


def test_four_sessions_at_once_do_not_mix(server):
    def ask(country):
        with talk_to(server.url, **BRIEF) as talk:
            talk.speak(0.3, f"What is the capital of {country}?", 0.8)
            return text_of(talk.until("response.done")["response"]), talk.audio()

    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}
    for country in capitals:
        said(f"What is the capital of {country}?")
    with ThreadPoolExecutor(4) as pool:
        replies = dict(pool.map(ask, capitals))
    for (text, audio), capital in zip(replies.items(), capitals.values(), strict=True):
        assert [each for each in capitals.values() if each in text] == [capital]
        assert is_saying(server, audio, text, replies)


def test_a_tool_is_called_and_its_call_is_not_spoken(server):
    parameters = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    tool = {"type": "function", "name": "weather", "description": "Gives the weather.", "parameters": parameters}
    with talk_to(server.url, tools=[tool], tool_choice={"type": "function", "name": "weather"}) as talk:
        talk.write("What is the weather in Paris?")
        [call] = talk.respond()["output"]
        assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Paris"})
        assert talk.joined("response.function_call_arguments") == call["arguments"]
        assert not talk.audio()
        output = {"type": "function_call_output", "call_id": call["call_id"], "output": "It is snowing in Paris."}
        talk.connection.conversation.item.create(item=output)
        assert "snowing" in text_of(talk.respond(tool_choice="none", max_output_tokens=24))

        talk.events.clear()  # with tools on offer, plain text is still spoken
        hello = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": QUESTION}]}
        assert text_of(talk.respond(tool_choice="auto", input=[hello], max_output_tokens=8))
        assert len(talk.audio()) > 24_000


def test_live_audio_is_transcribed_while_it_is_still_being_sent(client):
    with client.open(stages=["ears"]) as stream:
        for piece in np.array_split(sound(LONG, 0.6, QUESTION, rate=44_100), 80):
            assert stream.send(Chunk(sample_rate=44_100).with_data(audio=piece))
        assert "stone bridge" in next(stream).text
        stream.end()
        assert "".join(chunk.text for chunk in stream) == " " + QUESTION


def test_live_audio_gets_a_spoken_answer(client):
    with client.open([{"role": "system", "content": BRIEF["instructions"]}], max_tokens=12) as stream:
        stream.send(Chunk(sample_rate=RATE, finish_reason="stop").with_data(audio=said(QUESTION)))
        chunks = list(stream)
    assert [each for chunk in chunks for each in chunk.transcripts] == [QUESTION]
    assert "Paris" in "".join(chunk.text for chunk in chunks)
    assert len(chunks[0].data["audio"]) > RATE


@pytest.mark.parametrize(
    ("chunk", "named"),
    [
        (Chunk(text="Hi"), 'needs data["audio"]'),
        (Chunk(sample_rate=RATE).with_data(audio=np.zeros(9, np.int16)), "mono floats"),
        (Chunk().with_data(audio=np.zeros(9)), "sample_rate is None"),
    ],
)
def test_bad_live_audio_is_named(client, chunk, named):
    with client.open() as stream, pytest.raises(RequestError, match=re.escape(named)):
        stream.send(chunk)
        list(stream)


@pytest.mark.parametrize("stream", [False, True])
def test_the_chat_route_returns_the_users_transcript(server, stream):
    data = base64.b64encode(audio_file(said(QUESTION), RATE)).decode()
    messages = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}]}]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as api:
        reply = api.chat.completions.create(model="any", messages=messages, max_tokens=2, stream=stream)
        parts = list(reply) if stream else [reply]
    assert [each for part in parts for each in getattr(part, "input_transcripts", [])] == [QUESTION]


def test_the_page_converses_and_is_interrupted(server, client, chromium, tmp_path):
    microphone = tmp_path / "microphone.wav"
    # The file loops, so that the question comes again while its answer is playing.
    microphone.write_bytes(audio_file(sound(0.5, QUESTION, 6, rate=48_000), 48_000))
    flags = ("--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream")
    with chromium(*flags, f"--use-file-for-fake-audio-capture={microphone}") as browser:
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{server.url}/talk")
        page.evaluate(COUNT_PLAYED)
        page.get_by_label("Instructions").fill("Answer at length, with some history.")
        page.get_by_role("button", name="Start").click()
        expect(page.locator(".user").first).to_contain_text("capital of France", timeout=60_000)
        expect(page.locator(".cut").first).to_be_visible(timeout=90_000)
        assert page.evaluate("playedSeconds") > 0
        expect(page.get_by_role("status")).not_to_have_class("error")
        page.screenshot(path=tmp_path / "page.png")
        page.get_by_role("button", name="Stop").click()
        wait_until_idle(client)
    assert not errors
