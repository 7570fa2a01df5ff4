"""The whole pipeline, against transformers' `generate` on each request alone."""

import asyncio
import time

import numpy as np
import pytest

from omni import Capture, Client, RequestError, ServerError
from omni.errors import LaunchError
from omni.pipeline import Chunk, Pipeline, Request
from omni.pipeline.config import read_stages
from omni.pipeline.stage import RequestOptions
from omni.qwen3_omni.stages import Talker
from tests.gradients.support import asking
from tests.http.support import gateway_for
from tests.media.files import audio_file, picture, video_file
from tests.qwen3_omni.checkpoint import ACCEPT_LAYER, NUM_CODE_GROUPS
from tests.qwen3_omni.reference import assert_same_sound, audio, image, turn
from tests.qwen3_omni.shipped import shipped_stages
from tests.realtime.support import MANUAL, pcm, talk_to, text_of
from tests.tiny_models import assert_rows_match

pytestmark = pytest.mark.slow

MAX_TOKENS, MAX_FRAMES = 22, 26
SYSTEM = turn("system", "You are a helpful voice.")
# Media lies in the first blocks, which a warm cache skips.
CONVERSATIONS = {
    "text": [turn("user", "Tell me about the weather.")],
    "audio": [turn("user", audio(0), "What is that noise, do you think?")],
    "image": [turn("user", image(0), "What is in this picture, then?")],
    "audio and image": [turn("user", audio(1, 1.3), image(1), "Do these two go together?")],
    "two images": [turn("user", image(2, 160, 64), "or", image(3), "Which is the larger one?")],
    "system": [SYSTEM, turn("user", "Good morning.")],
    "system and audio": [SYSTEM, turn("user", audio(2))],
    "history": [turn("user", image(4), "Look."), turn("assistant", "I see."), turn("user", "And now?")],
}


def sendable(messages):
    def part(each):
        return {"type": "audio", "audio": audio_file(each["audio"], 16000)} if each["type"] == "audio" else each

    return [{**message, "content": [part(each) for each in message["content"]]} for message in messages]


@pytest.fixture(scope="module")
def thinker_address(tmp_path_factory):
    return f"ipc://{tmp_path_factory.mktemp('omni')}/thinker"


@pytest.fixture(scope="module")
def pipeline(tiny_omni, thinker_address):
    stages = shipped_stages(
        tiny_omni,
        thinker={"zmq": thinker_address, "max_num_batched_tokens": 24, "kv_cache_tokens": 256},
        talker={
            "max_num_batched_tokens": 20,
            "kv_cache_tokens": 176,
            "voice": {"temperature": 0, "max_frames": MAX_FRAMES},
        },
        vocoder={"max_piece_frames": 8},
    )
    with Pipeline(stages, stream_window_mb=1 / 128) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def thinker(pipeline, thinker_address):
    """The thinker's own server, for its share of the statistics."""
    with Client(thinker_address) as client:
        yield client


@pytest.fixture(scope="module")
def expected(omni_reference):
    return {name: omni_reference.speak(messages, MAX_TOKENS, MAX_FRAMES) for name, messages in CONVERSATIONS.items()}


def assert_same_speech(result, expected):
    assert result.token_ids == expected.token_ids
    assert result.data["codes"].tolist() == expected.codes.tolist()
    assert_same_sound(result.data["audio"], expected.waveform)
    assert (result.sample_rate, result.data["audio"].dtype) == (24_000, np.float32)


def assert_freed(pipeline):
    deadline = time.monotonic() + 20
    while any(left := [getattr(pipeline.stats(), name) for name in ("running", "waiting", "kv_tokens_used")]):
        assert time.monotonic() < deadline, left
        time.sleep(0.02)


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_speech_equals_transformers_alone_from_a_cold_and_a_warm_cache(pipeline, thinker, expected, name):
    for is_warm in (False, True):
        before = thinker.stats().cached_tokens
        result = pipeline.generate(sendable(CONVERSATIONS[name]), max_tokens=MAX_TOKENS, cache_salt=name)
        assert_same_speech(result, expected[name])
        assert (thinker.stats().cached_tokens - before >= 32) == is_warm
        assert not result.hidden


def test_eight_concurrent_requests_equal_transformers_through_preemption(pipeline, thinker, expected):
    prompts = [sendable(messages) for messages in CONVERSATIONS.values()]
    pipeline.generate(prompts[0], max_tokens=MAX_TOKENS)  # one that is sure to find its prefix
    total, own = pipeline.stats(), thinker.stats()
    for result, speech in zip(pipeline.map(prompts, max_tokens=MAX_TOKENS), expected.values(), strict=True):
        assert_same_speech(result, speech)
    thinker_preemptions = thinker.stats().preemptions - own.preemptions
    assert thinker_preemptions > 0
    assert pipeline.stats().preemptions - total.preemptions > thinker_preemptions
    assert thinker.stats().cached_tokens > own.cached_tokens
    assert_freed(pipeline)


def test_pieces_start_short_and_double(pipeline):
    chunks = pipeline.stream(CONVERSATIONS["text"], max_tokens=MAX_TOKENS)
    sizes = [len(chunk.data["codes"]) for chunk in chunks if "audio" in chunk.data]
    assert sizes == [2, 4, 8, 8, 4]


def test_first_audio_comes_while_the_thinker_runs_and_abort_frees_every_stage(pipeline, thinker):
    voice = {"talker": {"max_frames": 1000}}
    with pipeline.stream(CONVERSATIONS["text"], max_tokens=220, ignore_eos=True, stage_options=voice) as stream:
        for chunk in stream:
            if "audio" in chunk.data:
                break
            time.sleep(0.01)  # at this size the thinker is over in a moment, unless its reader sets the pace
        assert thinker.stats().running == 1
        assert pipeline.stats().kv_tokens_used > 0
        stream.abort()
        assert [chunk.finish_reason for chunk in stream][-1] == "abort"
    assert_freed(pipeline)
    assert pipeline.stats().buffered_bytes == 0


def test_text_goes_on_after_the_speech_is_cut(pipeline, expected):
    voice = {"talker": {"max_frames": 3}}
    reply = expected["text"].token_ids
    last = max(reply.index(token) for token in reply)
    result = pipeline.generate(CONVERSATIONS["text"], stop_token_ids=[reply[last]], stage_options=voice)
    assert last > 3
    assert result.token_ids == reply[: last + 1]
    assert result.data["codes"].tolist() == expected["text"].codes[:3].tolist()
    assert result.finish_reason == "length"


def test_speaker_is_chosen_by_the_request(pipeline, omni_reference, expected):
    aiden = omni_reference.speak(CONVERSATIONS["text"], MAX_TOKENS, MAX_FRAMES, speaker="Aiden")
    assert aiden.codes.tolist() != expected["text"].codes.tolist()
    assert_same_speech(pipeline.generate(CONVERSATIONS["text"], max_tokens=MAX_TOKENS, speaker="Aiden"), aiden)


def test_requests_seed_decides_sampled_speech(pipeline):
    options = {"max_tokens": 6, "stage_options": {"talker": {"temperature": 0.9, "max_frames": 6}}}
    codes = [pipeline.generate(CONVERSATIONS["text"], seed=seed, **options).data["codes"] for seed in (1, 1, 2)]
    assert codes[0].tolist() == codes[1].tolist() != codes[2].tolist()


def test_text_only_request_skips_the_talker_and_the_capture(pipeline, expected):
    result = pipeline.generate(sendable(CONVERSATIONS["image"]), max_tokens=MAX_TOKENS, modalities=["text"])
    assert result.token_ids == expected["image"].token_ids
    assert (result.stage, result.hidden, result.data) == ("thinker", {}, {})


def test_request_gets_the_layers_that_it_asks_for_beside_its_speech(pipeline, omni_reference):
    _, states = omni_reference.think(CONVERSATIONS["image"], 4)
    result = pipeline.generate(CONVERSATIONS["image"], max_tokens=4, capture=Capture(layers=[2, ACCEPT_LAYER]))
    assert set(result.hidden) == {2, ACCEPT_LAYER}
    for layer, rows in result.hidden.items():
        assert_rows_match(rows, states[layer])
    assert len(result.data["audio"]) > 0


def test_request_gets_the_gradients_that_it_asks_for_beside_the_same_speech(pipeline, thinker, expected):
    asked = asking([2], "last_prompt") | {"max_tokens": MAX_TOKENS}
    result, alone = (each.generate(CONVERSATIONS["text"], **asked) for each in (pipeline, thinker))
    assert set(result.gradients) == set(result.hidden) == {2} and alone.gradients[2].any()
    np.testing.assert_array_equal(result.gradients[2], alone.gradients[2])
    assert_same_speech(result, expected["text"])


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_reply_too_short_to_speak_has_text_and_no_frames(pipeline, expected, max_tokens):
    result = pipeline.generate(CONVERSATIONS["text"], max_tokens=max_tokens)
    assert result.token_ids == expected["text"].token_ids[:max_tokens]
    assert (result.data["audio"].shape, result.data["codes"].shape) == ((0,), (0, NUM_CODE_GROUPS))


def test_chat_with_no_user_turn_is_spoken(pipeline, omni_reference):
    result = pipeline.generate([SYSTEM], max_tokens=8)
    assert result.token_ids == omni_reference.think([SYSTEM], 8)[0]
    assert result.data["audio"].std() > 0.01


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("Plain text", {}, "doesn't end in one"),
        ([turn("user", {"type": "video", "video": video_file([picture(0)], 1)})], {}, "can't speak about a video"),
        (CONVERSATIONS["text"], {"speaker": "nobody"}, "this model has aiden, ethan"),
        (CONVERSATIONS["text"], {"stage_options": {"talker": {"speed": 2}}}, "unknown field `speed`"),
        (CONVERSATIONS["text"], {"stage_options": {"talker": {"top_p": 2}}}, "top_p"),
        (CONVERSATIONS["text"], {"stage_options": {"vocoder": {"speed": 2}}}, "takes none"),
        (CONVERSATIONS["text"], {"stages": ["talker", "vocoder"]}, "run the thinker too"),
        (CONVERSATIONS["text"], {"stages": ["thinker", "vocoder"]}, "run the talker too"),
    ],
)
def test_what_cannot_be_spoken_is_refused(pipeline, prompt, options, message):
    with pytest.raises(RequestError, match=message):
        pipeline.generate(prompt, max_tokens=4, **options)
    assert_freed(pipeline)


def test_capture_of_the_wrong_layer_is_named_with_the_right_one(tiny_omni, omni_reference):
    token_ids = omni_reference.inputs(CONVERSATIONS["text"])["input_ids"][0].tolist()
    rows = np.zeros((1, 64), np.float32)

    async def chunks():
        yield Chunk(prompt_token_ids=token_ids, positions=np.arange(1), hidden={0: rows, 2: rows})

    async def speak():
        talker = Talker(model=str(tiny_omni), device="cpu", kv_cache_tokens=256)
        await talker.start()
        try:
            await anext(talker.process(Request("r", None, RequestOptions()), chunks()))
        finally:
            await talker.stop()

    with pytest.raises(ServerError, match=r"layers: \[0, 3\]"):
        asyncio.run(speak())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"talker": {"kv_cache_tokens": 0}}, "kv_cache_tokens"),
        ({"talker": {"voice": {"pitch": 1}}}, "unknown field `pitch`"),
        ({"vocoder": {"first_piece_frames": 30}}, "at most max_piece_frames"),
        ({"vocoder": {"dtype": "int8"}}, "int8"),
    ],
)
def test_bad_config_is_refused_before_anything_loads(options, message):
    with pytest.raises(LaunchError, match=message):
        read_stages(shipped_stages("no/model", **options))


def test_a_realtime_session_gives_the_model_its_turn_as_sound(pipeline):
    recording = pcm(audio(0)["audio"])
    with gateway_for(pipeline) as http, talk_to(http.url, audio=MANUAL, max_output_tokens=6) as talk:
        talk.append(recording)
        talk.send("input_audio_buffer.commit")
        response = talk.respond()
    part = {"type": "input_audio", "input_audio": {"data": recording, "format": "pcm16"}}
    expected = pipeline.generate([{"role": "user", "content": [part]}], max_tokens=6)
    assert response["usage"]["input_tokens"] == len(expected.prompt_token_ids)
    assert (text_of(response), len(talk.audio())) == (expected.text, 2 * len(expected.data["audio"]))
