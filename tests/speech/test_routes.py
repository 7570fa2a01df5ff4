"""A model that speaks behind `/v1/audio/speech` with OpenAI's client, alone and as a stage."""

import base64
import io
import json
import shutil
import subprocess
import sys
import wave

import httpx
import msgspec
import numpy as np
import openai
import pytest

from omni import Capture, Program, RequestError, Steer
from omni.client.chunks import join_chunks
from omni.errors import LaunchError
from omni.http.core.voices import Voices
from omni.pipeline import Chunk, Pipeline
from tests.http.support import gateway_for
from tests.qwen3_omni.reference import assert_same_sound
from tests.servers import launch, serve_in_thread
from tests.speech.checkpoints import change_settings
from tests.speech.reference import REFERENCES, Recording, assert_same_speech

pytestmark = pytest.mark.slow

TEXT, OTHER_TEXT = "It rained all week.", "Then the sun came out."
RECORDING = Recording.of_noise(0, 24_000)
DATA_URL = "data:audio/wav;base64," + base64.b64encode(RECORDING.options["ref_audio"]).decode()


@pytest.fixture(scope="module")
def folder(folder_of, tmp_path_factory):
    """It is greedy by default, and always ends its speech."""
    folder = shutil.copytree(folder_of("pocket_tts"), tmp_path_factory.mktemp("routes") / "model")
    change_settings(folder, do_sample=False, eos_threshold=-100)
    return folder


@pytest.fixture(scope="module")
def said(folder):
    reference = REFERENCES["pocket_tts"](folder)
    return lambda text, recording=None, **options: reference.speak([text], 99, recording, **options)[0]


@pytest.fixture(scope="module")
def alone(folder):
    with serve_in_thread(model=str(folder), device="cpu", kv_cache_tokens=1024) as client:
        yield client


def stage(folder, **options):
    options = {"model": str(folder), "device": "cpu", "kv_cache_tokens": 1024} | options
    return {"name": "voice", "type": "omni.pipeline.Synthesize", "options": options}


@pytest.fixture(scope="module")
def pipeline(folder):
    with Pipeline([stage(folder)]) as pipeline:
        yield pipeline


@pytest.fixture(params=["alone", "pipeline"])
def url(request, tmp_path):
    with gateway_for(request.getfixturevalue(request.param), voices_dir=str(tmp_path)) as http:
        yield f"{http.url}/v1"


def speech(url, text=TEXT, voice="alloy", **extra):
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as api:
        file = api.audio.speech.create(model="any", input=text, voice=voice, response_format="wav", extra_body=extra)
    return samples_in(file.content)


def samples_in(file):
    with wave.open(io.BytesIO(file)) as sound:
        assert sound.getframerate() == 24_000
        return np.frombuffer(sound.readframes(10**7), np.int16) / 32768


def assert_same_pcm(actual, expected):
    np.testing.assert_allclose(actual, expected.audio, rtol=0, atol=2 / 32768)


def upload(url, name="Narrator", audio=RECORDING.options["ref_audio"]):
    fields = {"name": name, "consent": "form 12", "ref_text": RECORDING.text}
    return httpx.post(f"{url}/audio/voices", data=fields, files={"audio_sample": ("voice.wav", audio, "audio/wav")})


def test_launching_a_model_serves_its_speech(folder, said):
    with launch("--model", folder, "--device", "cpu", "--kv-cache-tokens", 1024) as process:
        assert_same_pcm(speech(f"{process.url}/v1"), said(TEXT))


def test_omni_run_writes_a_cloned_voice_to_a_file(alone, said, tmp_path):
    (tmp_path / "voice.wav").write_bytes(RECORDING.options["ref_audio"])
    flags = "--connect", alone.address, "--ref-audio", "voice.wav", "--out", "said.wav"
    subprocess.run([sys.executable, "-m", "omni", "run", TEXT, *flags], cwd=tmp_path, check=True)
    assert_same_pcm(samples_in((tmp_path / "said.wav").read_bytes()), said(TEXT, RECORDING))


def test_a_voice_is_named_or_cloned(url, said):
    assert_same_pcm(speech(url), said(TEXT))
    assert_same_pcm(speech(url, voice="marius"), said(TEXT, speaker="marius"))
    assert_same_pcm(speech(url, ref_audio=DATA_URL, ref_text="Words."), said(TEXT, RECORDING))
    assert_same_pcm(speech(url, references=[{"audio_path": DATA_URL, "text": "Words."}]), said(TEXT, RECORDING))


def test_sampling_and_steering_reach_the_model(url):
    first, again, other = (speech(url, temperature=0.7, seed=seed) for seed in (1, 1, 2))
    assert np.allclose(first, again, atol=1e-4) and not np.allclose(first, other, atol=1e-2)
    assert not np.allclose(speech(url, steer=[{"layer": 1, "vector": [3.0, -3.0] * 32}]), speech(url), atol=1e-2)
    assert len(speech(url, max_new_tokens=3)) == 3 * 1920
    assert len(speech(url, ("word " * 40 + "end. ") * 3, max_new_tokens=3)) == 3 * 3 * 1920


def test_an_uploaded_voice_is_listed_spoken_with_kept_and_deleted(url, said, tmp_path):
    assert upload(url).json()["name"] == "Narrator"
    assert "warning" in upload(url).json()
    listing = httpx.get(f"{url}/audio/voices").json()
    assert {"default", "Narrator"} <= set(listing["voices"])
    assert [each["consent"] for each in listing["uploaded_voices"]] == ["form 12"]
    assert_same_pcm(speech(url, voice="narrator"), said(TEXT, RECORDING))
    assert Voices(tmp_path).options("Narrator") == RECORDING.options
    assert httpx.delete(f"{url}/audio/voices/Narrator").json()["success"]
    assert httpx.delete(f"{url}/audio/voices/Narrator").status_code == 404
    assert not list(tmp_path.iterdir())
    with pytest.raises(openai.BadRequestError, match="'narrator' is unknown"):
        speech(url, voice="narrator")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "../up"}, "1 to 64 letters"),
        ({"name": "Default"}, "not be 'default'"),
        ({"audio": b""}, "bad audio"),
    ],
)
def test_a_bad_upload_is_refused_and_leaves_nothing(url, tmp_path, options, message):
    reply = upload(url, **options)
    assert reply.status_code == 400 and message in reply.json()["error"]["message"]
    assert not list(tmp_path.iterdir())


def test_a_voice_file_of_version_1_opens_and_a_later_one_is_refused(tmp_path):
    stored = {"version": 1, "name": "A", "consent": "c", "created_at": 1, "mime_type": "audio/wav", "audio": "AAE="}
    (tmp_path / "a.json").write_text(json.dumps(stored))
    assert Voices(tmp_path).options("a") == {"ref_audio": b"\0\1", "ref_text": None}
    (tmp_path / "a.json").write_text(json.dumps(stored | {"version": 2}))
    with pytest.raises(LaunchError, match="version"):
        Voices(tmp_path)


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"ref_audio": "/etc/hostname"}, "ref_audio"), ({"speed": 2}, "speed"), ({"top_k": 3}, "top_k")],
)
def test_a_bad_request_is_refused_by_name(url, extra, message):
    with pytest.raises(openai.BadRequestError, match=message):
        speech(url, **extra)


def test_a_long_text_is_spoken_whole(url):
    assert len(speech(url, f"{TEXT} " * 200)) > 10 * len(speech(url, f"{TEXT} {TEXT}")) / 2


def test_a_lone_model_refuses_chat(alone):
    with gateway_for(alone) as http:
        reply = httpx.post(f"{http.url}/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]})
    assert reply.status_code == 400 and "/v1/audio/speech" in reply.text


def test_the_stage_speaks_live_text_clause_by_clause_and_its_states_can_be_captured(pipeline, alone, said):
    with pipeline.open(stage_options={"voice": {"capture": {"layers": [1]}}}, **RECORDING.options) as live:
        for word in f"{TEXT} {OTHER_TEXT}".split():
            live.send(Chunk(text=f"{word} "))
        live.end()
        result = join_chunks(list(live))
    clauses = [said(text, RECORDING) for text in (TEXT, OTHER_TEXT)]
    assert_same_speech(result, type(clauses[0])(*map(np.concatenate, zip(*clauses, strict=True))))
    rows = [alone.generate(text, capture=Capture(1), **RECORDING.options).hidden[1] for text in (TEXT, OTHER_TEXT)]
    np.testing.assert_allclose(result.hidden[1], np.concatenate(rows), atol=1e-4)
    assert (np.diff(result.positions) > 0).all()


def test_a_steer_and_a_program_reach_a_stage_with_their_arrays(pipeline, alone):
    vector = np.random.default_rng(0).normal(size=64).astype(np.float32)

    def add(sites):
        sites[1] = sites[1] + vector

    expected = alone.generate(TEXT, steer=Steer(1, vector)).data["audio"]
    for own in {"steer": Steer(1, vector)}, {"steer": [Steer(1, vector)]}, {"program": Program(add)}:
        assert_same_sound(pipeline.generate(TEXT, stage_options={"voice": own}).data["audio"], expected)
    with pytest.raises(RequestError, match="bad stage_options"):
        pipeline.generate(TEXT, stage_options={"voice": {"steer": msgspec.msgpack.Ext(1, b"no")}})


def test_the_stage_speaks_a_language_models_reply_in_the_voice_of_its_config(folder, tiny_llama, said, tmp_path):
    (tmp_path / "voice.wav").write_bytes(RECORDING.options["ref_audio"])
    writer = {"name": "llm", "type": "omni.pipeline.Generate", "options": {"model": str(tiny_llama), "device": "cpu"}}
    writer["options"]["kv_cache_tokens"] = 256
    with Pipeline([writer, stage(folder, ref_audio=str(tmp_path / "voice.wav"))]) as pipeline:
        result = pipeline.generate("Hi", max_tokens=12, allowed_token_ids=list(b"abcdef"))
        assert len(result.text) == 12
        assert_same_speech(result, said(result.text, RECORDING))
        assert "audio" not in pipeline.generate("Hi", max_tokens=2, modalities=["text"]).data


def test_later_clauses_keep_a_voice_that_the_model_invented(folder_of):
    with Pipeline([stage(folder_of("csm"), temperature=0, max_tokens=30)]) as pipeline:
        result = pipeline.generate(f"{TEXT} {OTHER_TEXT}")
    reference = REFERENCES["csm"](folder_of("csm"))
    (first,) = reference.speak([TEXT], 30)
    heard = Recording(first.audio, TEXT, 24_000)
    (second,) = reference.speak([OTHER_TEXT], 30, heard)
    assert result.data["codes"].tolist() == [*first.codes.tolist(), *second.codes.tolist()]


@pytest.mark.parametrize("setting", [{"draft": "ngram"}, {"overlap": True}, {"states_dir": "states"}])
def test_settings_that_are_for_text_fail_the_launch(folder, setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LaunchError, match=next(iter(setting))), serve_in_thread(model=str(folder), **setting):
        pass


def test_a_model_of_text_refuses_a_voice(tiny_llama):
    with serve_in_thread(model=str(tiny_llama), device="cpu", kv_cache_tokens=256) as client:
        with pytest.raises(RequestError, match="ref_audio applies to"):
            client.generate("Hi", **RECORDING.options)
        with gateway_for(client) as http:
            assert "needs a model that speaks" in upload(f"{http.url}/v1").text
