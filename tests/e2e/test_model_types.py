"""One model type of each kind, as `benchmarks census` tries them all."""

import pytest

from omni import Capture, RequestError
from tests.model_types import WIDE_STATES, assert_like_transformers, load_reference, save_tiny_type, try_in_server
from tests.servers import serve_in_thread
from tests.tiny_models import rope, save_tiny_model

pytestmark = pytest.mark.slow

KINDS = {
    "a gated delta rule": ("qwen3_5_text", "batched"),
    "the same, with experts": ("qwen3_5_moe_text", "batched"),
    "a state space alone": ("mamba2", "batched"),
    "a state space between attention": ("nemotron_h", "batched"),
    "a scan that ignores its state": ("mamba", "batched"),
    "a norm without weights": ("falcon_mamba", "batched"),
    "a linear layer of its own": ("falcon", "batched"),
    "convolutions": ("lfm2", "batched"),
    "sinks": ("gpt_oss", "batched"),
    "latent attention": ("deepseek_v3", "batched"),
    "shared KV and per-layer embeddings": ("gemma4_text:shared-kv", "batched"),
    "chunked attention": ("llama4_text", "batched"),
    "ALiBi, with no AttentionInterface": ("bloom", "plain"),
    "a cache of its own": ("rwkv:8-blocks", "plain"),
    "no cache": ("openai-gpt", "plain"),
}


@pytest.mark.parametrize(("model_type", "implementation"), KINDS.values(), ids=KINDS)
def test_each_kind_matches_transformers_under_chunking_prefix_hits_and_preemption(tmp_path, model_type, implementation):
    trial = try_in_server(save_tiny_type(model_type, tmp_path, **WIDE_STATES.get(model_type, {})))
    assert trial.implementation == implementation
    assert trial.preemptions and trial.cached_tokens


def test_heads_wider_than_the_fused_kernels_take(tmp_path):
    assert try_in_server(save_tiny_type("gemma", tmp_path, head_dim=320)).implementation == "batched"


def test_a_final_layer_that_is_narrower_than_the_rest(tmp_path):
    folder = save_tiny_type("opt", tmp_path, word_embed_proj_dim=32)
    assert try_in_server(folder).implementation == "batched"
    with serve_in_thread(model=str(folder), device="cpu") as client:
        assert client.embed(["a", "b"]).shape == (2, 32)
        with pytest.raises(RequestError, match="prompt_embeds"):
            client.generate(prompt_embeds=[[0.5] * 64])


def test_embeddings_are_refused_by_a_model_that_also_reads_its_ids(tmp_path):
    with (
        serve_in_thread(model=str(save_tiny_type("gemma4_text", tmp_path)), device="cpu") as client,
        pytest.raises(RequestError, match="prompt_embeds can't be used, since this model reads its token ids"),
    ):
        client.generate(prompt_embeds=[[0.5] * 64])


@pytest.mark.parametrize("implementation", ["batched", "plain"])
def test_long_rope_gives_each_request_the_frequencies_of_its_own_length(tmp_path, implementation):
    factors = rope("longrope", factor=4.0, short_factor=[1 + i / 4 for i in range(8)], long_factor=[8.0] * 8)
    save_tiny_model(
        "phi3", tmp_path, max_position_embeddings=256, original_max_position_embeddings=64, rope_parameters=factors
    )
    settings = {"max_model_len": 256, "max_num_batched_tokens": 24, "implementation": implementation}
    reference, tokens = load_reference(tmp_path), list(range(100))
    with serve_in_thread(model=str(tmp_path), device="cpu", **settings) as client:
        assert client.info().short_context == 64
        for _ in range(2):  # their shared start is cached, and must not pass from one kind to the other
            prompts = [tokens[:length] for length in (40, 90, 56, 65)]
            for result in client.map(prompts, max_tokens=8, ignore_eos=True, capture=Capture([2, "final"])):
                assert_like_transformers(result, reference)
        with pytest.raises(RequestError, match="64"):
            client.generate(tokens[:60], max_tokens=8)
