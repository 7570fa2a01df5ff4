"""Each model that reads a text aloud, alone on a server, against transformers on one request at a time."""

import re
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from omni import Capture, Lora, OmniError, Program, RequestError, Steer
from omni.client.chunks import join_chunks
from omni.errors import PromptTooLongError
from tests.media.files import audio_file
from tests.native.simulated_gpu import Rig
from tests.qwen3_omni.reference import assert_same_sound
from tests.servers import serve_in_thread, wait_until_idle
from tests.speech.checkpoints import SAVERS, change_settings
from tests.speech.reference import REFERENCES, Recording, assert_same_speech
from tests.tiny_models import assert_rows_match

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`max_length` is ignored")]

MAX_TOKENS = 44
GREEDY = {"max_tokens": MAX_TOKENS, "temperature": 0}
TEXTS = [
    *("Hello there.", "A rather longer line of text to say.", "Yes.", "Wo ist der Bahnhof? Danke schön."),
    *("One, two, three, four, five.", "It rained all week.", "Mind the gap!", "Quite so, my dear fellow."),
]
BLOCKS = {"csm": "backbone_model.layers", "dia": "model.decoder.layers"}  # the others' are `model.layers`
CRAMPED = {"device": "cpu", "max_num_batched_tokens": 64, "kv_cache_tokens": 384}


@pytest.fixture(scope="module", params=SAVERS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def reference(folder_of, family):
    return REFERENCES[family](folder_of(family))


@pytest.fixture(scope="module")
def client(reference):
    with serve_in_thread(model=str(reference.folder), allow_watch=True, allow_load=True, **CRAMPED) as client:
        assert not client.info().fallbacks and client.info().replayed_sizes
        yield client
        wait_until_idle(client)


@pytest.fixture(scope="module")
def recording(reference):
    return Recording.of_noise(0, reference.sample_rate, 0.6 if reference.sample_rate > 24_000 else 1.7)


@pytest.fixture(scope="module")
def cases(reference, recording):
    """Every other one clones a voice."""
    asked = [(text, recording if number % 2 else None) for number, text in enumerate(TEXTS)]
    return [
        ({"prompt": text, **(voice.options if voice else {})}, reference.speak([text], MAX_TOKENS, voice)[0])
        for text, voice in asked
    ]


@pytest.fixture(scope="module")
def longest(cases):
    return max(cases[::2], key=lambda case: len(case[1].codes))


@contextmanager
def hooked(reference, family, hook):
    """`hook` gets and may replace the rows that enter the second block."""
    block = reference.model.get_submodule(BLOCKS.get(family, "model.layers"))[1]
    with block.register_forward_pre_hook(lambda _, args: (hook(args[0]), *args[1:])):
        yield


def test_eight_at_once_equal_transformers_through_preemption(client, cases):
    before = client.stats().preemptions
    for _ in range(5):  # the first may end while the voices of the others are still being read, and so crowd no one
        client.reset_prefix_cache()
        results = list(client.map([request for request, _ in cases], **GREEDY))
        for result, (_, expected) in zip(results, cases, strict=True):
            assert_same_speech(result, expected)
        if client.stats().preemptions > before:
            break
    assert client.stats().preemptions > before
    assert {result.finish_reason for result in results} == {"stop", "length"}


def test_sound_comes_in_pieces_that_start_short(client, reference, longest):
    chunks = [chunk for chunk in client.stream(**longest[0], **GREEDY) if chunk.data]
    assert_same_speech(join_chunks(chunks), longest[1])
    assert {chunk.sample_rate for chunk in chunks} == {reference.sample_rate}
    assert len(chunks) > 1 and 0 < len(chunks[0].data["audio"]) < 0.2 * reference.sample_rate


def test_a_speaker_is_chosen_by_name(client, reference, family):
    speakers = client.info().speech.speakers
    assert len(speakers) == (0 if family == "higgs" else 2)
    for name in speakers:
        expected = reference.speak([TEXTS[0]], MAX_TOKENS, speaker=name)[0]
        assert_same_speech(client.generate(TEXTS[0], speaker=name.upper(), **GREEDY), expected)
    with pytest.raises(RequestError, match="speaker 'nobody' is unknown"):
        client.generate(TEXTS[0], speaker="nobody")


def test_a_recording_is_encoded_once_and_its_prefix_is_shared_with_no_other(client, reference, family, monkeypatch):
    first, second = (Recording.of_noise(seed, reference.sample_rate, 0.6 if family == "dia" else 2) for seed in (1, 2))
    expected = [reference.speak([TEXTS[1]], MAX_TOKENS, each)[0] for each in (first, second)]
    calls, encode = [], type(reference.codec).encode
    monkeypatch.setattr(type(reference.codec), "encode", lambda *args, **own: calls.append(1) or encode(*args, **own))
    list(client.map(TEXTS[2:5], **first.options, max_tokens=1))
    assert len(calls) == 1
    cached = []
    for each, spoken in zip((first, second), expected, strict=True):
        before = client.stats().cached_tokens
        assert_same_speech(client.generate(TEXTS[1], **each.options, **GREEDY), spoken)
        cached.append(client.stats().cached_tokens - before)
    assert len(calls) == 2
    assert family == "dia" or cached[0] >= cached[1] + 16  # each of Dia's rows depends on the whole text


def test_by_default_it_samples_and_a_seed_alone_decides_what(client, cases):
    requests = [cases[1][0] | {"seed": seed, "max_tokens": 24} for seed in range(6)]
    alone = [client.generate(**request).data["codes"] for request in requests]
    assert len({each.tobytes() for each in alone}) == len(alone)
    for result, codes in zip(client.map(requests), alone, strict=True):
        np.testing.assert_allclose(result.data["codes"], codes, rtol=0, atol=1e-3)


def test_captured_rows_equal_transformers(client, reference, family, recording):
    rows = []
    with hooked(reference, family, lambda each: rows.append(each[0]) or each):
        reference.speak([TEXTS[1]], MAX_TOKENS, recording)
    result = client.generate(TEXTS[1], capture=Capture(1), **recording.options, **GREEDY)
    assert result.positions.tolist() == list(range(len(torch.cat(rows))))
    assert_rows_match(result.hidden[1], torch.cat(rows).numpy())


def test_a_steer_and_a_program_change_the_voice_as_a_hook_does(client, reference, family, recording, cases):
    vector = np.random.default_rng(0).normal(size=64).astype(np.float32)

    def add(sites):
        sites[1] = sites[1] + vector

    def hook(rows):  # Dia's guidance has a second sequence, which is no request's
        return torch.cat([rows[:1] + torch.from_numpy(vector), rows[1:]])

    with hooked(reference, family, hook):
        expected = reference.speak([TEXTS[1]], MAX_TOKENS, recording)[0]
    assert not np.array_equal(expected.codes, cases[1][1].codes)
    edits = [{"steer": Steer(1, vector)}, {"program": Program(add)}, {}]
    *edited, plain = client.map([cases[1][0] | each for each in edits], **GREEDY)
    for result in edited:
        assert_same_speech(result, expected)
    assert_same_speech(plain, cases[1][1])


def test_sites_within_a_block_have_a_row_for_text_and_for_sound_alike(client, cases):
    sites = [each for each in client.info().sites if re.fullmatch(r"(resid_pre|(cross_)?attn_out|mlp_out)\.0", each)]
    result = client.generate(**cases[1][0], capture=Capture([*sites, 1]), **GREEDY)
    assert_rows_match(sum(result.hidden[site] for site in sites), result.hidden[1])
    assert_same_speech(result, cases[1][1])


def test_a_watcher_gets_the_sound(client, longest):
    with client.watch(None, lossless=False) as watch:
        client.generate(**longest[0], **GREEDY)
        chunks = [next(watch)]
        while not chunks[-1].finish_reason:
            chunks.append(next(watch))
    assert_same_speech(join_chunks(chunks), longest[1])


def test_a_watcher_gets_the_rows_of_a_request_that_captures_none(client, cases):
    expected = client.generate(**cases[1][0], capture=Capture(1), **GREEDY)
    with client.watch(Capture(1), lossless=True) as watch:
        client.generate(**cases[1][0], **GREEDY)
        chunks = [next(watch)]
        while not chunks[-1].finish_reason:
            chunks.append(next(watch))
    assert_rows_match(join_chunks(chunks).hidden[1], expected.hidden[1])


def test_a_request_that_overflows_fails_alone(client, longest):
    def overflow(sites):
        sites[1] = np.log(-np.abs(sites[1]) - 1)

    asked = longest[0] | GREEDY
    streams = [client.stream(**asked | own) for own in ({}, {"program": Program(overflow), "temperature": 1}, {})]
    with pytest.raises(OmniError, match="NaN"):
        list(streams[1])
    for stream in streams[::2]:
        assert_same_speech(join_chunks(list(stream)), longest[1])


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_equals_its_merge_and_an_update_is_refused(client, reference, family, longest, tmp_path):
    torch.manual_seed(0)
    tuned, names = REFERENCES[family](reference.folder), rf"{BLOCKS.get(family, 'model.layers')}.*(q|down)_proj"
    adapted = get_peft_model(tuned.model, LoraConfig(r=2, target_modules=names, init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    with pytest.raises(RequestError, match="not supported for a model that speaks"):
        client.update_weights({"any": np.zeros(1, np.float32)})
    if family == "dia":
        with pytest.raises(RequestError, match="the adapter changes"):
            client.load("tuned", Lora.from_peft(tmp_path))
        return
    client.load("tuned", Lora.from_peft(tmp_path))
    tuned.model = adapted.merge_and_unload()
    results = list(client.map([longest[0] | {"lora": "tuned"}, longest[0]], **GREEDY))
    assert_same_speech(results[0], tuned.speak([longest[0]["prompt"]], MAX_TOKENS)[0])
    assert_same_speech(results[1], longest[1])


@pytest.mark.parametrize("max_tokens", [0, 1, 2])
def test_speech_too_short_for_a_sound_still_ends(client, max_tokens):
    result = client.generate(TEXTS[0], max_tokens=max_tokens)
    assert (result.finish_reason, len(result.token_ids)) == ("length", max_tokens)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": " "}, "must be text and not empty"),
        ({"prompt": [1, 2]}, "must be text"),
        ({"ref_text": "Words."}, "give the recording too"),
        ({"ref_audio": b"RIFF no sound", "ref_text": "Words."}, "bad ref_audio"),
        ({"ref_audio": audio_file(np.zeros(800, np.float32), 8000), "ref_text": "Hm."}, "shorter than 0.5 s"),
        ({"ref_audio": audio_file(np.zeros(31 * 8000, np.float32), 8000), "ref_text": "Hm."}, "30 s"),
        ({"stop": ["."]}, "stop"),
        ({"logprobs": 1}, "logprobs"),
        ({"repetition_penalty": 1.2}, "repetition_penalty"),
        ({"modalities": ["text"]}, "gives only audio"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(client, options, message):
    with pytest.raises(RequestError, match=message):
        client.generate(**{"prompt": TEXTS[0]} | options)


@pytest.mark.parametrize("count", [200, 100_000])
def test_a_text_past_the_context_is_refused(client, count):
    with pytest.raises(PromptTooLongError):
        client.generate("Many words. " * count)


def test_a_mark_that_stands_for_sound_cannot_be_typed(client, reference, family):
    if family != "dia":  # whose text never reaches its decoder's input
        with pytest.raises(RequestError, match="stands for sound"):
            client.generate(f"Say {reference.processor.audio_token} now.")


def test_it_speaks_on_a_simulated_gpu(reference, cases, monkeypatch):
    rig = Rig(monkeypatch)
    rig.may_wait = True  # for each step's frames
    with serve_in_thread(model=str(reference.folder), **CRAMPED) as client:
        for result, (_, expected) in zip(client.map([each for each, _ in cases], **GREEDY), cases, strict=True):
            assert_same_speech(result, expected)


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantize": "int8"}])
def test_rounded_weights_give_like_rows_and_the_sound_of_their_own_codes(client, reference, longest, settings):
    asked = longest[0] | GREEDY | {"capture": Capture("final", positions="prompt")}
    with serve_in_thread(model=str(reference.folder), **CRAMPED | settings) as rounded:
        result = rounded.generate(**asked)
    exact = client.generate(**asked).hidden["final"]
    assert 0 < np.linalg.norm(result.hidden["final"].astype(np.float32) - exact) < 0.05 * np.linalg.norm(exact)
    codes = torch.tensor(result.data["codes"])[None]
    with torch.no_grad():
        decode = reference.codec.decode
        whole = decode(codes) if codes.is_floating_point() else decode(audio_codes=codes.long().mT)
    sound = whole.audio_values.flatten().numpy()[2400:]  # past any fade
    assert np.linalg.norm(result.data["audio"][2400:] - sound) < 0.05 * np.linalg.norm(sound)


@pytest.mark.parametrize("settings", [{"guidance_scale": None}, {"top_k": 0}])
def test_dia_follows_its_checkpoints_guidance(folder_of, tmp_path, settings):
    change_settings(folder := shutil.copytree(folder_of("dia"), tmp_path / "dia"), **settings)
    options = {"top_k": None} if "top_k" in settings else {}
    expected = REFERENCES["dia"](folder).speak([TEXTS[0]], MAX_TOKENS, **options)[0]
    with serve_in_thread(model=str(folder), **CRAMPED) as client:
        result = client.generate(TEXTS[0], **GREEDY)
    assert result.data["codes"].tolist() == expected.codes.tolist()
    assert_same_sound(result.data["audio"], expected.audio)
