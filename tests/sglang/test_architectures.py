"""Each shape of model gives transformers' rows on real SGLang, and what SGLang gets wrong is refused."""

import pytest

from omni.backends.sglang import load, startup
from omni.config import ServerConfig
from omni.errors import LaunchError
from omni.program.sites import KINDS
from tests.model_types import save_tiny_type
from tests.servers import context_for
from tests.sglang.models import TRITON, try_on_sglang
from tests.sglang.servers import serve_on_sglang
from tests.tiny_models import rope, save_tiny_model

DENSE, SPARSE = {"router_logits"}, {"mlp_act"}
# With the kinds of site that each lacks. `benchmarks sglang-census` tries every type.
SHAPES = {
    "llama": DENSE,
    "cohere": DENSE | {"resid_mid"},
    "deepseek_v3": {"q", "k", "value"},
    "gemma2": DENSE,
    "gemma3": DENSE | {"q", "k"},
    "glm4": DENSE,
    "glm4_moe": set(),
    "gpt_bigcode": DENSE,
    "granitemoe:multipliers": SPARSE,
    "mixtral": SPARSE,
    "phi3": DENSE,
    "starcoder2": DENSE,
}


@pytest.mark.parametrize("name", SHAPES)
def test_every_layer_site_and_update_matches_transformers(name, tmp_path):
    trial = try_on_sglang(name, tmp_path)
    assert set(KINDS) - {"cross_attn_out"} - trial.site_kinds == SHAPES[name]
    assert trial.cached_tokens and trial.preemptions


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_text", "exaone4"])
def test_a_family_that_needs_triton_attention_matches_transformers_past_its_window(name, tmp_path):
    assert try_on_sglang(name, tmp_path).site_kinds >= {"z", "resid_mid", "resid_post"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["qwen3_5_text", "gpt_oss", "deepseek_v3", "glm4_moe_lite", "gemma4_text:experts", "llama4_text"]
)
def test_a_family_matches_transformers_on_sglangs_compiled_kernels(name, tmp_path):
    trial = try_on_sglang(name, tmp_path, device="cuda", dtype="float32", **TRITON)
    assert trial.site_kinds >= {"resid_pre", "resid_post", "z", "attn_out"}


@pytest.mark.parametrize("name", ["mistral", "cohere2"])
def test_the_context_ends_at_a_window_that_sglang_ignores_or_makes_one_too_long(name, tmp_path):
    folder = str(save_tiny_type(name, tmp_path))
    with serve_on_sglang(model=folder, capture_layers=[]) as client:
        assert client.info().max_model_len == 12
    with (
        pytest.raises(LaunchError, match=r"--max-model-len is 13.* only 12"),
        serve_on_sglang(model=folder, max_model_len=13),
    ):
        pass


def test_an_architecture_that_sglang_would_hand_to_transformers_is_refused(tmp_path):
    with pytest.raises(LaunchError, match="SGLang has no model of its own"):
        try_on_sglang("helium", tmp_path)


class LaunchedError(Exception):
    """SGLang would have started, with the `Launch` that this holds."""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    def stop(launch, _wake):
        raise LaunchedError(launch)

    def launch(model_type, overrides, **settings):
        folder = save_tiny_model(model_type, tmp_path, **overrides)
        with pytest.raises(LaunchedError) as launched:
            load(context_for(ServerConfig(model=str(folder), backend="sglang", device="cpu", **settings)))
        return launched.value.args[0]

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(startup, "RelayClient", stop)
    return launch


@pytest.mark.parametrize(
    ("model_type", "overrides", "settings", "words"),
    [
        ("gemma2", {}, {}, "has soft-capped attention on the torch_native backend"),
        ("phi", {}, {}, "has a bias in its LM head"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"] * 2}, {}, "has a dense MLP after a mixture"),
        ("exaone4", {}, {}, "whose epsilon is not 1e-6"),
        ("apertus", {}, {}, "has the xIELU activation in float32"),
        ("llama", {"mlp_bias": True}, {}, "has mlp_bias"),
        ("llama", {"rope_parameters": rope("dynamic", factor=2.0)}, {}, "RoPE of the type dynamic"),
        ("llama", {}, {"sglang_arg": ['json_model_override_args={"mlp_bias": true}']}, "has mlp_bias"),
        ("llama", {}, {"sglang_arg": ["json_model_override_args=[]"]}, "must be a JSON object"),
        ("llama4_text", {}, {"sglang_arg": ["enable_lora=true"]}, "but not an adapter's"),
    ],
)
def test_model_that_sglang_may_get_wrong_is_refused_before_it_starts(launch, model_type, overrides, settings, words):
    with pytest.raises(LaunchError, match=words):
        launch(model_type, overrides, **settings)


def test_embedding_model_is_refused(launch, tmp_path):
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling"}]')
    with pytest.raises(LaunchError, match=r"is an embedding model.* use --backend native"):
        launch("qwen3", {})


@pytest.mark.parametrize(
    ("model_type", "overrides", "asked", "expected"),
    [
        ("mistral", {}, 10, 10),
        ("ministral3", {}, None, None),
        ("ministral3", {"max_position_embeddings": 262144}, None, 16384),
    ],
)
def test_context_ends_where_sglang_would_part_from_transformers(launch, model_type, overrides, asked, expected):
    assert launch(model_type, overrides, max_model_len=asked).config.max_model_len == expected
