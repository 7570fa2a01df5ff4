"""A GGUF file's settings, against transformers on the checkpoint that it was written from."""

import math

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModel

from omni import Capture, Guide, LaunchError, RequestError
from omni.checkpoint import Checkpoint
from tests.models.driver import assert_matches_reference, load, random_sequences
from tests.servers import serve_in_thread
from tests.tiny_models import EOS_TOKEN_ID, Reference, assert_rows_match, rope, save_tiny_model
from tests.weights.gguf_files import write_gguf

PLAIN = {"num_hidden_layers": 2, "rope_parameters": rope()}
YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 512}
TEXTS = ["a", "The quick brown fox", "jumps over the lazy dog, " * 3]


@pytest.fixture(autouse=True)
def private_descriptions(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("llama"), **PLAIN)


def yarn(**parameters):
    return rope("yarn", factor=4.0, original_max_position_embeddings=512, **parameters)


@pytest.mark.parametrize(
    ("scaling", "parameters"),
    [
        (YARN, yarn()),
        (YARN | {"yarn_beta_fast": 4.0, "yarn_beta_slow": 0.25}, yarn(beta_fast=4.0, beta_slow=0.25)),
        (YARN | {"yarn_attn_factor": 1.5, "yarn_truncate": False}, yarn(attention_factor=1.5, truncate=False)),
        (YARN | {"attn_factor": 0.5}, yarn(attention_factor=0.5 * (1 + 0.1 * math.log(4)))),
        (YARN | {"yarn_attn_factor": 0.8782488562869419}, yarn()),
        ({"factor": 4.0}, rope("linear", factor=4.0)),
        ({"type": "none", "factor": 4.0}, rope()),
    ],
)
def test_rope_is_scaled_as_the_file_says(scaling, parameters, tmp_path):
    folder = save_tiny_model("llama", tmp_path / "float", **PLAIN | {"rope_parameters": parameters})
    keys = {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}
    decoder = load(write_gguf(folder, tmp_path / "a.gguf", keys))
    assert_matches_reference(decoder, Reference(folder), random_sequences(60, 3))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("qwen2", {"use_sliding_window": False}), ("qwen3", {}), ("llama", {"attention_bias": True, "mlp_bias": True})],
)
def test_each_architecture_reads_its_biases_and_norms(kind, settings, tmp_path):
    folder = save_tiny_model(kind, tmp_path / "float", **PLAIN, **settings)
    as_in_qwen1_5 = {"qwen2.use_parallel_residual": True} if kind == "qwen2" else {}
    decoder = load(write_gguf(folder, tmp_path / "a.gguf", as_in_qwen1_5))
    assert_matches_reference(decoder, Reference(folder), random_sequences(20, 3))


@pytest.mark.parametrize(
    ("pooling", "is_causal", "pool"),
    [
        ("LAST", True, lambda rows: rows[-1]),
        ("MEAN", False, lambda rows: rows.mean(dim=0)),
        ("CLS", False, lambda rows: rows[0]),
    ],
)
@torch.no_grad()
def test_an_embedding_model_pools_attends_and_ends_texts_as_the_file_says(pooling, is_causal, pool, tmp_path):
    folder = save_tiny_model("qwen3", tmp_path / "float", **PLAIN, is_causal=is_causal)
    keys = {"qwen3.pooling_type": int(gguf.PoolingType[pooling]), "qwen3.attention.causal": is_causal}
    path = write_gguf(folder, tmp_path / "a.gguf", keys | {"tokenizer.ggml.add_eos_token": True})
    model = AutoModel.from_pretrained(folder)
    states = [model(torch.tensor([[*text.encode(), EOS_TOKEN_ID]])).last_hidden_state[0] for text in TEXTS]
    with serve_in_thread(model=str(path), device="cpu", max_model_len=128) as client:
        assert_rows_match(client.embed(TEXTS), torch.nn.functional.normalize(torch.stack(list(map(pool, states)))))
        result = client.generate(TEXTS[1], max_tokens=0, capture=Capture(["q.0", "final"]))
        assert_rows_match(result.hidden["final"], states[1])
        assert client.info().attention[0].causal == is_causal
        if not is_causal:
            with pytest.raises(RequestError, match="predicts no tokens"):
                client.generate("a", max_tokens=1)


def test_a_reply_follows_the_files_end_tokens_and_sampling_defaults(llama, tmp_path):
    notes = {"general.url": "none", "quantize.imatrix.entries_count": 3, "publisher.convert_type": "hf"}
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "llama.expert_count": 0}
    keys["tokenizer.ggml.suppress_tokens"] = [3]  # which has no effect in a checkpoint's generation_config.json either
    path = write_gguf(llama, tmp_path / "a.gguf", notes | keys)
    with serve_in_thread(model=str(path), device="cpu", max_model_len=128, generation_config=True) as client:
        assert client.info().sampling_defaults == {"temperature": 0.6, "top_k": 20}
        unlisted_end = client.generate("a", max_tokens=5, logit_bias={256: 100})
        assert (unlisted_end.token_ids, unlisted_end.finish_reason) == ([256], "stop")
        assert client.generate("a", max_tokens=20, guide=Guide(regex="é ü")).text == "é ü"


@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        ({"llama.attention.scale": 0.5}, {}, "sets llama.attention.scale"),
        ({"prism.hadamard.version": 1}, {}, "sets prism.hadamard.version"),
        ({"general.type": "adapter"}, {}, "general.type is 'adapter'"),
        ({"llama.pooling_type": 4}, {}, "pooling_type is RANK"),
        ({"llama.expert_used_count": 2}, {}, "llama.expert_used_count is 2"),
        ({"llama.attention.sliding_window": 16}, {}, "sliding_window is 16"),
        ({"llama.rope.scaling.attn_factor": 2.0}, {}, "attn_factor is 2"),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.yarn_ext_factor": 0.5}, {}, "yarn_ext_factor"),
        ({}, {"blk.0.attn_q.bias": np.ones(64, np.float32)}, "has the tensor blk.0.attn_q.bias"),
        ({}, {"blk.0.attn_k_norm.weight": np.ones(16, np.float32)}, "has the tensor blk.0.attn_k_norm.weight"),
        ({}, {"blk.2.ffn_norm.weight": np.ones(64, np.float32)}, "has the tensor blk.2.ffn_norm.weight"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
    ],
)
def test_a_key_or_tensor_that_is_not_followed_is_refused_by_name(keys, tensors, words, llama, tmp_path):
    with pytest.raises(LaunchError, match=words):
        Checkpoint.open(write_gguf(llama, tmp_path / "a.gguf", keys, tensors))
