"""The Realtime protocol, on stages that take no time. The voice detector is the real one."""

import base64
import time

import numpy as np
import pytest
import websockets.sync.client
from safetensors.numpy import save_file
from websockets.exceptions import ConnectionClosed, InvalidStatus

from omni import Capture
from omni.http.openai.realtime.conversation import Playback
from omni.media.audio_streams import AudioEncoder, RawDecoder
from omni.pipeline import Pipeline
from omni.testing import FakeServer
from tests.http.support import array_in, gateway_for
from tests.media.files import tone
from tests.media.speech import RATE, said
from tests.pipeline.support import stage
from tests.realtime.support import MANUAL, TRANSCRIBED, pcm, sound, talk_to, text_of
from tests.servers import wait_until, wait_until_idle

HELLO = "Hello there, how are you?"
LONG = "In the afternoon they walked along the river until they came to an old stone bridge."
SLOW = {"output": {"speed": 0.5}}
KEY = "open (sesame)"


@pytest.fixture(scope="module")
def pipeline():
    thinker = stage(
        "thinker", "Generate", model="fake", backend="fake", max_model_len=1024, max_tokens=8, ignore_eos=True
    )
    with Pipeline([stage("ears", "Ears"), thinker, stage("voice", "Hum")]) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def http(pipeline):
    with gateway_for(pipeline, api_key="", max_turn_s=20) as http:
        yield http


@pytest.fixture
def talk(http, pipeline):
    with talk_to(http.url) as talk:
        yield talk
    wait_until_idle(pipeline)


def user(text):
    return {"role": "user", "content": text}


def test_a_detected_turn_is_reported_in_openais_order(talk, pipeline):
    talk.speak(2, HELLO, 1)
    response = talk.until("response.done")["response"]
    kinds = [event["type"] for event in talk.events if "transcription" not in event["type"]]
    assert [kind for kind in kinds if not kind.endswith("delta")] == [
        "session.created",
        *(f"input_audio_buffer.{name}" for name in ("speech_started", "speech_stopped", "committed")),
        *("conversation.item.added", "conversation.item.done", "response.created", "response.output_item.added"),
        *("conversation.item.added", "response.content_part.added", "response.output_audio.done"),
        *("response.output_audio_transcript.done", "response.content_part.done", "response.output_item.done"),
        *("conversation.item.done", "response.done"),
    ]
    started, stopped = talk.events[1:3]
    assert started["audio_start_ms"] == pytest.approx(2000 - 300, abs=120)
    assert stopped["audio_end_ms"] == pytest.approx(2000 + 1000 * len(said(HELLO)) / RATE + 500, abs=200)
    [heard] = talk.of(TRANSCRIBED)
    assert heard["item_id"] == started["item_id"] == stopped["item_id"]
    expected = pipeline.generate([user(heard["transcript"])])
    assert text_of(response) == talk.joined("response.output_audio_transcript") == expected.text
    assert len(talk.audio()) / 48_000 == pytest.approx(len(expected.data["audio"]) / 16_000, abs=1e-3)
    assert response["usage"]["input_tokens"] == len(expected.prompt_token_ids)
    assert (response["status"], response["status_details"]["reason"]) == ("incomplete", "max_output_tokens")


def test_silence_and_noise_start_no_turn(talk):
    noise = np.random.default_rng(0).standard_normal(5 * RATE, np.float32)
    clicks = np.where(np.arange(3 * RATE) % 7000 < 30, 0.9, 0).astype(np.float32)
    talk.speak(25, 0.01 * noise, 0.3 * noise, tone(440, 2, RATE), tone(50, 2, RATE), clicks, 1)
    talk.update(instructions="")
    assert [event["type"] for event in talk.events] == ["session.created", "session.updated"]


def test_a_long_turn_is_transcribed_at_its_pauses_and_cut_at_the_limit(talk):
    talk.update(
        audio={
            "input": {"turn_detection": {"type": "server_vad", "create_response": False, "silence_duration_ms": 2000}}
        }
    )
    talk.speak(*[LONG, 0.8] * 4, 2)
    talk.until(TRANSCRIBED)
    first, _ = talk.of(TRANSCRIBED)[0], talk.until(TRANSCRIBED)
    assert first["usage"]["seconds"] == pytest.approx(20, abs=0.05)
    tenths = list(map(int, first["transcript"].split()[::2]))
    assert len(tenths) >= 3
    assert sum(tenths) == pytest.approx(200, abs=8)  # each sample once, but for silence at the end
    assert not talk.of("response.created")


def test_manual_commits_and_the_buffers_limit(talk):
    talk.update(audio=MANUAL)
    assert "a commit needs 100" in talk.refusal("input_audio_buffer.commit")
    talk.speak(5)
    talk.send("input_audio_buffer.clear")
    talk.until("input_audio_buffer.cleared")
    talk.speak(3)
    assert "--max-turn-s" in talk.refusal(
        "input_audio_buffer.append", audio=base64.b64encode(bytes(18 * 48_000)).decode()
    )
    talk.send("input_audio_buffer.commit")
    assert talk.until(TRANSCRIBED)["transcript"] == "30 tenths"
    assert not talk.of("response.created")


@pytest.mark.parametrize("name", ["pcmu", "pcma"])
def test_telephone_formats_both_ways(talk, name):
    form = {"format": {"type": f"audio/{name}"}}
    talk.update(audio={"input": form, "output": form})
    talk.append(AudioEncoder(name).push(sound(0.5, HELLO, 1, rate=8000), 8000, last=True))
    talk.until("response.done")
    samples = RawDecoder(name, 8000).push(talk.audio())[:4000]
    assert np.abs(np.fft.rfft(samples)).argmax() == 220  # 440 Hz, over half a second


def test_speaking_over_a_reply_stops_every_stage_and_keeps_what_was_heard(talk, pipeline):
    talk.update(
        audio=SLOW | {"input": {"turn_detection": {"type": "server_vad", "create_response": False}}},
        max_output_tokens=400,
    )
    talk.write("Go on")
    talk.send("response.create")
    talk.until("response.output_audio.delta")
    began = time.monotonic()
    time.sleep(1.1)
    talk.speak(HELLO)
    response = talk.until("response.done")["response"]
    assert response["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
    truncated, num_events = talk.until("conversation.item.truncated"), len(talk.events)
    assert 1100 <= truncated["audio_end_ms"] <= 1000 * (time.monotonic() - began) + 500
    wait_until_idle(pipeline)
    deltas = [event["delta"] for event in talk.of("response.output_audio_transcript.delta")]
    heard = talk.retrieve(truncated["item_id"])["content"][0]["transcript"]
    assert heard == "".join(deltas[: truncated["audio_end_ms"] // 500]).rstrip() != "".join(deltas).rstrip()
    assert len(talk.events) == num_events + 1  # no audio came after the end

    # The client knows better, and the model reads what is left.
    talk.send("conversation.item.truncate", item_id=truncated["item_id"], content_index=0, audio_end_ms=500)
    talk.until("conversation.item.truncated")
    talk.write("Stop")
    history = [user("Go on"), {"role": "assistant", "content": deltas[0].rstrip()}, user("Stop")]
    expected = pipeline.generate(history, modalities=["text"]).text
    assert text_of(talk.respond(output_modalities=["text"], max_output_tokens=8)) == expected


def test_a_manual_commit_during_a_pause_aborts_the_early_reply(talk, pipeline):
    rules = {"type": "server_vad", "silence_duration_ms": 5000}
    talk.update(audio=SLOW | {"input": {"turn_detection": rules}}, max_output_tokens=900)
    talk.speak(HELLO, 1)
    talk.until("input_audio_buffer.speech_started")
    time.sleep(1)  # for the reply to start, which no event reports
    talk.send("input_audio_buffer.commit")
    talk.until(TRANSCRIBED)
    wait_until_idle(pipeline)


def test_only_whole_words_count_as_heard():
    playback = Playback()
    playback.add("One two, ", 1)
    playback.add("three four.", 1.1)
    texts = [playback.text_until(seconds) for seconds in (0, 0.5, 1, 1.4, 1.6, 2.1)]
    assert texts == ["", "One", "One two,", "One two,", "One two, three", "One two, three four."]


def test_without_interruption_a_turn_waits_for_the_reply(talk):
    talk.update(audio=SLOW | {"input": {"turn_detection": {"type": "server_vad", "interrupt_response": False}}})
    talk.write("Go on")
    talk.send("response.create", response={"max_output_tokens": 15})
    talk.speak(HELLO, 1)
    first, second = (talk.until("response.done")["response"] for _ in range(2))
    assert [each["usage"]["output_tokens"] for each in (first, second)] == [15, 8]


def test_an_item_that_comes_before_a_replys_first_word_follows_that_reply(talk, pipeline):
    talk.write("One")
    talk.send("response.create", response={"audio": SLOW, "max_output_tokens": 2})
    talk.write("Two")
    first = talk.until("response.done")["response"]
    history = [user("One"), {"role": "assistant", "content": text_of(first)}, user("Two")]
    assert text_of(talk.respond(output_modalities=["text"])) == pipeline.generate(history, modalities=["text"]).text


def test_cancel_and_responses_outside_the_conversation(talk, pipeline):
    first = talk.write("One")
    talk.send("response.create", response={"audio": SLOW, "max_output_tokens": 400})
    talk.until("response.output_audio.delta")
    assert "still in progress" in talk.refusal("response.create")
    aside = {"conversation": "none", "output_modalities": ["text"], "metadata": {"for": "me"}}
    response = talk.respond(**aside, input=[{"type": "item_reference", "id": first}], instructions="Be brief")
    expected = pipeline.generate([{"role": "system", "content": "Be brief"}, user("One")], modalities=["text"])
    assert (text_of(response), response["metadata"], response["conversation_id"]) == (
        expected.text,
        {"for": "me"},
        None,
    )
    assert "no item" in talk.refusal("conversation.item.retrieve", item_id=response["output"][0]["id"])
    talk.send("response.cancel")
    assert talk.until("response.done")["response"]["status_details"]["reason"] == "client_cancelled"
    wait_until_idle(pipeline)


def test_items_are_inserted_deleted_and_heard(talk, pipeline):
    gone, _ = talk.write("Gone"), talk.write("Last")
    talk.write("First", previous_item_id="root")
    recording = {"type": "input_audio", "audio": base64.b64encode(pcm(sound(1.5))).decode()}
    talk.send(
        "conversation.item.create",
        item={"type": "message", "role": "user", "content": [recording]},
        previous_item_id=gone,
    )
    talk.send("conversation.item.delete", item_id=gone)
    assert text_of(talk.respond()) == pipeline.generate([user("First 15 tenths Last")]).text


def test_a_long_conversation_forgets_its_oldest_turns_unless_told_not_to(talk):
    talk.update(output_modalities=["text"], truncation="disabled")
    ids = []
    while not ids or response["status"] != "failed":  # noqa: F821
        ids.append(talk.write("many words " * 20))
        response = talk.respond()
    assert response["status_details"]["error"]["code"] == "context_length_exceeded"
    talk.update(truncation="auto")
    assert talk.respond(conversation="none")["status"] == "incomplete"
    assert not talk.of("conversation.item.deleted")
    assert talk.respond()["status"] == "incomplete"
    deleted = [event["item_id"] for event in talk.of("conversation.item.deleted")]
    assert ids[0] in deleted
    assert ids[-1] not in deleted


def test_states_come_once_and_in_order_with_the_deltas(talk, pipeline):
    talk.update(capture={"layers": [1]})
    talk.write("Hi")
    talk.respond()
    states = [event["hidden_states"] for event in talk.events if "hidden_states" in event]
    expected = pipeline.generate([user("Hi")], capture=Capture([1]))
    assert [position for each in states for position in each["positions"]] == expected.positions.tolist()
    np.testing.assert_array_equal(
        np.concatenate([array_in(each["layers"]["1"]) for each in states]), expected.hidden[1]
    )


def test_a_failed_transcription_is_reported_and_the_session_goes_on(talk):
    talk.update(audio={"input": {"transcription": {"prompt": "fail"}}})
    talk.speak(HELLO, 1)
    assert "deaf" in talk.until("conversation.item.input_audio_transcription.failed")["error"]["message"]
    assert talk.until("response.done")["response"]["output"] == []
    talk.write("Hi")
    assert text_of(talk.respond())


def test_a_bad_event_is_named_and_changes_nothing(talk):
    item_id, before = talk.write("Hi"), talk.update(instructions="Be brief")
    for fields, named in [
        ({"audio": {"input": {"turn_detection": {"type": "semantic_vad", "eagerness": "wild"}}}}, "eagerness"),
        ({"audio": {"input": {"noise_reduction": {"type": "far_field"}}}}, "noise_reduction"),
        ({"audio": {"output": {"format": {"type": "audio/pcm", "rate": 16000}}}}, "rate"),
        ({"tools": [{"type": "mcp", "server_label": "a"}]}, "tools"),
        ({"capture": {"layers": [999]}}, "999"),
        ({"instruction": "x"}, "did you mean 'instructions'"),
        ({"output_modalities": []}, "output_modalities"),
        ({"logprob_token_ids": [1]}, "logprob_token_ids"),
    ]:
        assert named in talk.refusal("session.update", session={"instructions": "Changed", **fields})
    call_output = {"type": "function_call_output", "call_id": "lost", "output": ""}
    for kind, fields, named in [
        ("no.such.event", {}, "no.such.event"),
        ("input_audio_buffer.append", {"audio": "not base64!"}, "base64"),
        ("output_audio_buffer.clear", {}, "WebRTC"),
        ("response.cancel", {}, "no such response"),
        ("response.create", {"response": {"voice": "alloy"}}, "'voice'"),
        ("response.create", {"response": {"audio": MANUAL}}, "audio.input"),
        ("conversation.item.create", {"item": call_output}, "no call 'lost'"),
        ("conversation.item.truncate", {"item_id": item_id, "content_index": 0, "audio_end_ms": 0}, "no spoken reply"),
        ("conversation.item.delete", {"item_id": "lost"}, "no item 'lost'"),
    ]:
        assert named in talk.refusal(kind, **fields)
    talk.connection.send_raw("[1")
    assert "JSON object" in talk.until("error")["error"]["message"]
    assert talk.update() == before


def test_a_new_model_drops_the_adapter_that_the_old_one_named(talk):
    talk.update(model="pirate", lora="pirate")
    assert talk.update(model="fake")["lora"] is None
    talk.update(lora="pirate")
    assert talk.update(model="fake")["lora"] == "pirate"


def test_dropped_sockets_leak_nothing(http, pipeline):
    audio = base64.b64encode(pcm(sound(HELLO, 0.2))).decode()

    def drop(number):
        with websockets.sync.client.connect(f"ws{http.url[4:]}/v1/realtime") as socket:
            socket.send(f'{{"type": "input_audio_buffer.append", "audio": "{audio}"}}')
            if number % 2:  # in the middle of a reply, and otherwise of a turn
                socket.send('{"type": "input_audio_buffer.commit"}')
                socket.send('{"type": "response.create", "response": {"audio": {"output": {"speed": 0.5}}}}')
            while ("response.created" if number % 2 else "speech_started") not in socket.recv():
                pass
            socket.socket.shutdown(2)

    def settle():
        wait_until(lambda: http.metrics()["omni_realtime_sessions"] == 0)
        wait_until_idle(pipeline)
        return http.process.num_fds(), http.process.memory_info().rss

    for number in range(20):
        drop(number)
    num_files, memory = settle()
    for number in range(200):
        drop(number)
    assert settle()[0] <= num_files + 1
    assert settle()[1] < memory + 15e6  # one session's audio is 0.15 MB


def status_of(url, **options):
    try:
        with websockets.sync.client.connect(f"ws{url[4:]}/v1/realtime", **options):
            return 101
    except InvalidStatus as error:
        assert b'"error"' in error.response.body
        return error.response.status_code


def test_a_page_on_another_site_is_refused(http):
    assert status_of(http.url, origin="https://elsewhere.example") == 403
    assert status_of(http.url, origin=http.url) == 101


def test_the_key_the_limits_and_monitors_on_a_model_without_a_pipeline(tmp_path):
    with FakeServer() as plain, talk_to(plain.url) as talk:
        talk.write("Hi")
        assert text_of(talk.respond(max_output_tokens=3))
        assert "can't hear" in talk.refusal("input_audio_buffer.append", audio="AAAA")
        assert "no stage speaks" in talk.refusal("session.update", session={"output_modalities": ["audio"]})
        talk.respond(capture={"layers": [1]}, max_output_tokens=1)
        width = talk.of("response.output_text.delta")[-1]["hidden_states"]["layers"]["1"]["shape"][1]
    save_file({"weight": np.zeros(width, np.float32), "bias": np.array(9, np.float32)}, tmp_path / "probe.safetensors")
    monitor = {"name": "all", "layer": 1, "probe": str(tmp_path / "probe.safetensors"), "positions": "generated"}
    with FakeServer(api_key=KEY, monitors=[monitor], max_sessions=1, max_session_s=3) as server:
        assert (
            status_of(server.url)
            == status_of(server.url, subprotocols=["realtime", "openai-insecure-api-key.x"])
            == 401
        )
        with talk_to(server.url, KEY) as talk:
            assert (
                status_of(server.url, subprotocols=["realtime", "openai-insecure-api-key.open%20%28sesame%29"]) == 429
            )
            talk.write("Hi")
            response = talk.respond()
            assert (response["status_details"]["reason"], response["output"]) == ("content_filter", [])
            assert talk.until("error")["error"]["code"] == "session_expired"
            with pytest.raises(ConnectionClosed):
                talk.until()


def test_a_manual_commit_loses_no_faint_speech_after_a_pause(talk):
    talk.update(audio=MANUAL)
    talk.speak(HELLO, 1, 1e-4 * said(HELLO))
    talk.send("input_audio_buffer.commit")
    heard = talk.until(TRANSCRIBED)
    assert sum(map(int, heard["transcript"].split()[::2])) == pytest.approx(10 * heard["usage"]["seconds"], abs=2)


def test_detection_that_is_turned_on_during_speech_reports_its_start(talk):
    talk.update(audio=MANUAL)
    talk.speak(HELLO)
    talk.update(audio={"input": {"turn_detection": {"type": "server_vad", "create_response": False}}})
    talk.speak(1)
    stopped = talk.until("input_audio_buffer.speech_stopped")
    assert [event["item_id"] for event in talk.of("input_audio_buffer.speech_started")] == [stopped["item_id"]]
