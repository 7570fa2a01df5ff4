"""openai/whisper-tiny as an ordinary model, alone on a server."""

import itertools

import numpy as np
import openai
import pytest
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from omni import Capture, Guide, RequestError, Steer
from omni.config import ServerConfig
from omni.media.audio import decode_audio
from omni.pipeline.transcription.words import _first_columns, words_of
from tests.encoder_decoder_types import expected_for, layers_of
from tests.http.support import gateway_for
from tests.media.files import audio_file, chat, part
from tests.media.speech import RATE, said
from tests.servers import map_until_preempted, serve_in_thread, wait_until_idle
from tests.tiny_models import assert_rows_match

pytestmark = pytest.mark.slow

NAME = "openai/whisper-tiny"
LINES = [
    "The train left the station early in the morning, and the children watched the fields go by.",
    "In the afternoon they walked along the river until they came to an old stone bridge.",
    "The next morning it began to rain, and it did not stop for a week, so they stayed inside.",
    "When the sun went down, they went home and made a fire in the kitchen.",
]


@pytest.fixture(scope="module")
def client():
    """Its cache admits three requests, and then has no page for them to grow into."""
    with serve_in_thread(model=NAME, device="cpu", kv_cache_tokens=3 * (1504 + 16)) as client:
        assert not client.info().fallbacks and client.info().replayed_sizes
        yield client
        wait_until_idle(client)


@pytest.fixture(scope="module")
def api(client):
    with gateway_for(client) as http, openai.OpenAI(base_url=f"{http.url}/v1", api_key="none", max_retries=0) as api:
        yield api


@pytest.fixture(scope="module")
def model():
    return WhisperForConditionalGeneration.from_pretrained(NAME, attn_implementation="eager")


@pytest.fixture(scope="module")
def processor():
    return WhisperProcessor.from_pretrained(NAME)


@pytest.fixture(scope="module")
def files():
    return [audio_file(said(line), RATE) for line in LINES]


def asking(file):
    return chat(part("audio", file))


def inputs_of(processor, file):
    samples = decode_audio(file, 16_000, ServerConfig())
    return processor(samples, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True)


def generated(model, inputs, **options):
    options = {"task": "transcribe", "force_unique_generate_call": True} | options
    return model.generate(**inputs, **options)[0].tolist()


def test_it_equals_transformers_in_tokens_and_in_the_rows_of_both_halves(client, model, processor, files):
    asked = list(itertools.product(layers_of(client.info()), files))
    requests = [
        {"prompt": asking(file), "capture": Capture(half), "cache_salt": str(number)}
        for number, (half, file) in enumerate(asked)
    ]
    before = client.stats().preemptions
    results = map_until_preempted(client, requests)
    assert client.stats().preemptions > before
    for (half, file), result in zip(asked, results, strict=True):
        inputs = inputs_of(processor, file)
        assert result.prompt_token_ids + result.token_ids == generated(model, inputs)
        expected = expected_for(model, result, features=inputs.input_features[0])
        for site in half:
            assert result.positions.tolist() == list(range(len(expected[site])))
            assert_rows_match(result.hidden[site], expected[site])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"media_options": {"timestamps": True}}, {"return_timestamps": True}),
        ({"media_options": {"language": "German", "task": "translate"}}, {"language": "de", "task": "translate"}),
        ({"decoder_prompt": "<|en|><|transcribe|>"}, {"language": "en", "return_timestamps": True}),
    ],
)
def test_each_way_to_begin_gives_the_tokens_of_transformers(client, model, processor, files, ours, theirs):
    result = client.generate(asking(files[0]), **ours)
    assert result.prompt_token_ids + result.token_ids == generated(model, inputs_of(processor, files[0]), **theirs)


def test_guesses_follow_its_rules_too(client, files):
    repeated = asking(audio_file(np.tile(np.pad(said(LINES[3]), (0, RATE)), 3), RATE))
    with serve_in_thread(model=NAME, device="cpu", draft="ngram") as guessing:
        result = guessing.generate(repeated, media_options={"timestamps": True})
        assert guessing.stats().accepted_tokens
    assert result.token_ids == client.generate(repeated, media_options={"timestamps": True}).token_ids


def test_sites_inside_both_halves_are_read_and_a_recording_is_encoded_once(client, model, processor, files):
    features = inputs_of(processor, files[1]).input_features[0]
    for sites in ["encoder.mlp_act.1", "encoder.q.2", "encoder.z.3"], ["q.0", "cross_attn_out.2", "mlp_out.3"]:
        before = client.stats().computed_tokens
        result = client.generate(asking(files[1]), capture=Capture(sites))
        expected = expected_for(model, result, features=features)
        for site in sites:
            assert_rows_match(result.hidden[site], expected[site])
    assert client.stats().computed_tokens - before == len(result.token_ids)


def test_a_patch_of_the_encoders_output_gives_the_other_recordings_words(client, files):
    heard = client.generate(asking(files[0]), capture=Capture("encoder.final"))
    assert client.generate(asking(files[1]), steer=Steer.patch(heard, "encoder.final")).text == heard.text


def test_alignment_holds_the_weights_of_the_checkpoints_heads(client, model, processor, files):
    results = list(client.map(map(asking, files[:2]), capture=Capture("alignment")))
    for file, result in zip(files, results, strict=False):
        token_ids = torch.tensor([result.prompt_token_ids + result.token_ids[:-1]])
        with torch.no_grad():
            output = model(**inputs_of(processor, file), decoder_input_ids=token_ids, output_attentions=True)
        heads = [output.cross_attentions[block][0, head] for block, head in model.generation_config.alignment_heads]
        assert_rows_match(result.hidden["alignment"], torch.cat(heads, dim=1).numpy())


def test_words_have_the_times_that_transformers_gives_their_tokens(api, model, processor):
    file = audio_file(np.concatenate([np.pad(said(line), (0, RATE)) for line in LINES[2:]]), RATE)
    asked = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    transcript = api.audio.transcriptions.create(model="any", file=file, **asked)
    openai.types.audio.TranscriptionVerbose.model_validate(transcript.to_dict())
    timed = {"return_timestamps": True, "return_token_timestamps": True, "force_unique_generate_call": True}
    output = model.generate(**inputs_of(processor, file), task="transcribe", **timed)
    token_ids, times = output["sequences"][0].tolist(), output["token_timestamps"][0].tolist()
    expected = []
    for index, token_id in enumerate(token_ids):
        if token_id < processor.tokenizer.eos_token_id:
            if (piece := processor.decode([token_id])).startswith(" "):
                expected.append(["", times[index - 1], None])
            expected[-1][0], expected[-1][2] = expected[-1][0] + piece.strip(), times[index]
    assert [each.word for each in transcript.words] == [word for word, _, _ in expected] == transcript.text.split()
    np.testing.assert_allclose([(w.start, w.end) for w in transcript.words], [each[1:] for each in expected], atol=1e-3)
    assert len(transcript.segments) > 1
    assert "".join(each.text for each in transcript.segments) == transcript.text


def test_words_past_the_first_window_keep_their_times(api):
    file = audio_file(np.concatenate([np.zeros(40 * RATE, np.float32), said(LINES[3])]), RATE)
    asked = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
    transcript = api.audio.transcriptions.create(model="any", file=file, **asked)
    assert transcript.text == LINES[3]
    assert 39 < transcript.words[1].start < transcript.words[-1].start < transcript.duration


def test_the_route_for_translations_asks_for_that_task(api, model, processor, files):
    """Told that the sound is German, it would otherwise try to write German."""
    inputs, german = inputs_of(processor, files[3]), {"model": "any", "file": files[3]}
    translated, transcribed = (
        processor.decode(generated(model, inputs, language="de", task=task), skip_special_tokens=True).strip()
        for task in ("translate", "transcribe")
    )
    assert api.audio.translations.create(**german, extra_body={"language": "de"}).text == translated != transcribed
    verbose = api.audio.translations.create(**german, response_format="verbose_json").to_dict()
    assert (verbose["task"], verbose["text"]) == ("translate", LINES[3])


def test_what_it_cannot_hear_is_refused(client, api, files):
    long, vector = audio_file(np.zeros(31 * 8000, np.float32), 8000), np.zeros(9000)
    for prompt, options, cause in [
        (asking(long), {}, "longer than 30 s, which is all that Whisper hears"),
        (asking(files[0][:5000]), {}, "truncated"),
        (asking(b"not a sound"), {}, "can't be decoded"),
        ("Some text", {}, "only part is a recording"),
        (chat(part("audio", files[0]), part("audio", files[1])), {}, "only part is a recording"),
        (asking(files[0]), {"media_options": {"language": "xx"}}, "language 'xx'"),
        (asking(files[0]), {"media_options": {"beams": 2}}, "bad media_options.*beams"),
        (asking(files[0]), {"media_options": {"timestamps": True}, "decoder_prompt": "<|en|>"}, "give one"),
        (asking(files[0]), {"guide": Guide(regex="a")}, "guide doesn't apply"),
        (asking(files[0]), {"truncate_prompt_tokens": 9}, "truncate_prompt_tokens doesn't apply"),
        (asking(files[0]), {"steer": Steer("alignment", vector)}, "can only be read"),
    ]:
        with pytest.raises(RequestError, match=cause):
            client.generate(prompt, **options)
    for fields, cause in (
        ({"file": files[0][:5000]}, "truncated"),
        ({"file": files[0], "temperature": 2}, "temperature"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            api.audio.transcriptions.create(model="any", **fields)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (12, 5), (7, 40)])
def test_time_warping_finds_the_path_of_transformers(shape):
    for seed in range(20):
        costs = np.random.default_rng(seed).normal(size=shape)
        rows, columns = _dynamic_time_warping(costs)
        assert _first_columns(costs).tolist() == columns[np.diff(rows, prepend=-1) > 0].tolist()


def test_words_are_whole_characters_in_any_script():
    day = "日".encode()
    assert words_of([day[:2], day[2:], "本".encode(), "。".encode()], "ja") == [("日", 0, 2), ("本。", 2, 4)]
    assert words_of([b" Gr", b"\xc3", b"\xbcn", b",", b" ja"], "de") == [(" Grün,", 0, 4), (" ja", 4, 5)]
