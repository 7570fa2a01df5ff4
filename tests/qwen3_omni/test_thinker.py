"""The thinker as an ordinary model, against transformers run on each request alone."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from omni import Capture, Engine, RequestError
from tests.media.files import audio_file
from tests.qwen3_omni.checkpoint import TOKEN_IDS
from tests.qwen3_omni.reference import audio, image, turn
from tests.tiny_models import assert_rows_match

pytestmark = pytest.mark.slow

MAX_TOKENS = 24
PROMPTS = {
    "text": [{"role": "user", "content": "Tell me a story."}],
    "short sound": [turn("user", audio(0, 0.33), "What was that?")],
    "long sound": [turn("user", "Listen. ", audio(1, 9.17))],
    "wide image": [turn("user", image(0, 96, 224), "Describe it.")],
    "other image": [turn("user", image(1, 96, 224), "Describe it.")],
    "two images": [turn("user", "A", image(2, 160, 64), "and", image(3), "?")],
    "sound and image": [turn("system", "Be brief."), turn("user", image(4, 70, 130), audio(2, 1.0), "Both?")],
    "two turns": [turn("user", image(5)), turn("assistant", "A cat."), turn("user", "And?", image(5))],
}


def sent(messages):
    """With each sound as a WAV file."""

    def as_file(part):
        return part | {"audio": audio_file(part["audio"], 16000)} if part["type"] == "audio" else part

    return [m if isinstance(m["content"], str) else m | {"content": [*map(as_file, m["content"])]} for m in messages]


@pytest.fixture(scope="module")
def thinker_only(tiny_omni, tmp_path_factory):
    folder = shutil.copytree(tiny_omni, tmp_path_factory.mktemp("thinker") / "model")
    for shard in folder.glob("*.safetensors"):
        kept = {name: tensor.clone() for name, tensor in load_file(shard).items() if name.startswith("thinker.")}
        save_file(kept, shard)
    return folder


@pytest.fixture(scope="module")
def engine(thinker_only):
    options = {"max_num_batched_tokens": 13, "kv_cache_tokens": 256, "overlap": True, "static_decode": True}
    with Engine(thinker_only, device="cpu", **options) as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(omni_reference):
    return {name: omni_reference.think(messages, MAX_TOKENS) for name, messages in PROMPTS.items()}


def assert_matches(result, token_ids, states):
    assert result.token_ids == token_ids
    for layer, name in enumerate(result.hidden):
        assert_rows_match(result.hidden[name], states[layer])


OPTIONS = {"max_tokens": MAX_TOKENS, "capture": Capture([0, 1, 2, 3, "final"])}


@pytest.mark.parametrize("name", PROMPTS)
def test_request_alone_matches_transformers_cold_and_warm(engine, omni_reference, expected, name):
    cold = engine.generate(sent(PROMPTS[name]), **OPTIONS)
    assert cold.prompt_token_ids == omni_reference.inputs(PROMPTS[name])["input_ids"][0].tolist()
    assert_matches(cold, *expected[name])
    cached = engine.stats().cached_tokens
    assert_matches(engine.generate(sent(PROMPTS[name]), **OPTIONS), *expected[name])
    assert engine.stats().cached_tokens > cached


def test_concurrent_requests_match_transformers_under_preemption(engine, expected):
    names, preemptions = list(PROMPTS) * 3, engine.stats().preemptions
    for name, result in zip(names, engine.map([sent(PROMPTS[name]) for name in names], **OPTIONS), strict=True):
        assert_matches(result, *expected[name])
    assert engine.stats().preemptions > preemptions


def test_result_says_where_the_media_is(engine):
    result = engine.generate(sent(PROMPTS["sound and image"]), max_tokens=0, capture=Capture([3], "media"))
    pads = TOKEN_IDS["<|image_pad|>"], TOKEN_IDS["<|audio_pad|>"]
    assert result.positions.tolist() == [at for at, token_id in enumerate(result.prompt_token_ids) if token_id in pads]
    assert [tuple(grid) for grid in result.media_grids] == [(result.positions[0], 2, 4)]


def test_max_pixels_shrinks_an_image(engine):
    token_ids = engine.tokenize([turn("user", image(0, 256, 256))], media_options={"max_pixels": 96 * 96})
    assert token_ids.count(TOKEN_IDS["<|image_pad|>"]) == 9


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (audio(0, 0.01), "0.025 s or more"),
        (image(0, 1, 300), "aspect ratio"),
        (audio(0, 30), "maximum context length"),
    ],
    ids=["click", "sliver", "long"],
)
def test_what_the_thinker_cannot_read_is_refused_by_name(engine, part, cause):
    with pytest.raises(RequestError, match=cause):
        engine.generate(sent([turn("user", part)]))
