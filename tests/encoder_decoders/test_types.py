"""Published weights, and one type of each kind, as `benchmarks census --kind encoder-decoders` tries them all."""

import pytest
import torch
from transformers import AutoTokenizer

from omni import Capture, LaunchError
from tests.encoder_decoder_types import (
    assert_like_transformers,
    layers_of,
    save_tiny_encoder_decoder,
    try_encoder_decoder_in_server,
)
from tests.model_types import load_reference
from tests.native.simulated_gpu import Rig
from tests.servers import serve_in_thread
from tests.test_docs import python_blocks

pytestmark = pytest.mark.slow

FLAN_T5 = "google/flan-t5-small"
TEXTS = [
    "Translate to German: The house is wonderful, and the garden behind it is full of old trees.",
    "What is the capital of France?",
    "Summarize: The meeting began late, because the train had stopped outside the city for an hour in the snow.",
    "Hi",
]
KINDS = {
    "relative biases": ("t5", "batched"),
    "a bias in every block": ("umt5", "batched"),
    "norms after each sum": ("bart", "batched"),
    "sliding windows and capped scores": ("t5gemma", "batched"),
    "positions that it counts itself": ("m2m_100", "plain"),
}


@pytest.mark.parametrize(("model_type", "implementation"), KINDS.values(), ids=KINDS)
def test_each_kind_matches_transformers_under_chunking_prefix_hits_and_preemption(tmp_path, model_type, implementation):
    trial = try_encoder_decoder_in_server(save_tiny_encoder_decoder(model_type, tmp_path))
    assert trial.implementation == implementation
    assert trial.preemptions and trial.cached_tokens
    assert {"cross_attn_out", "mlp_out", "encoder.mlp_out", "encoder.z"} <= trial.site_kinds


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_on_a_simulated_gpu(tmp_path, monkeypatch, model_type):
    Rig(monkeypatch).may_wait = True
    assert try_encoder_decoder_in_server(save_tiny_encoder_decoder(model_type, tmp_path)).preemptions


def test_flan_t5_equals_transformers_in_tokens_and_in_the_rows_of_both_halves():
    reference, tokenizer = load_reference(FLAN_T5), AutoTokenizer.from_pretrained(FLAN_T5)
    with serve_in_thread(model=FLAN_T5, device="cpu", kv_cache_tokens=176, max_num_batched_tokens=32) as client:
        requests = [{"prompt": text, "capture": Capture(half)} for half in layers_of(client.info()) for text in TEXTS]
        results = list(client.map(requests, max_tokens=36, ignore_eos=True))
        assert client.stats().preemptions
        replies = list(client.map(TEXTS, max_tokens=40))
        assert "Das Haus" + client.generate(TEXTS[0], decoder_prompt="Das Haus", max_tokens=40).text == replies[0].text
    for result in results:
        assert_like_transformers(result, reference)
    for text, reply in zip(TEXTS, replies, strict=True):
        assert reply.encoder_token_ids == tokenizer(text).input_ids
        (expected,) = reference.generate(torch.tensor([reply.encoder_token_ids]), max_new_tokens=40).tolist()
        assert reply.prompt_token_ids + reply.token_ids == expected
        assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_the_page_runs():
    exec(*python_blocks("docs/encoder-decoders.md"), {})


@pytest.mark.parametrize(("model_type", "cause"), [("switch_transformers", "capacity"), ("mvp", "AttentionInterface")])
def test_a_type_that_would_be_wrong_is_refused(tmp_path, model_type, cause):
    folder = save_tiny_encoder_decoder(model_type, tmp_path)
    with pytest.raises(LaunchError, match=cause), serve_in_thread(model=str(folder), device="cpu"):
        pass
