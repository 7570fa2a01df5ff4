"""The whole server against transformers, with chunked prefill, prefix hits and preemption all at work."""

import random

import pytest
import torch

from omni import Capture, Engine
from tests.conftest import SMOLLM
from tests.servers import serve_in_thread, wait_until_idle
from tests.tiny_models import ARCHITECTURES, Reference, assert_rows_match, save_tiny_model

PRESSURE = {"device": "cpu", "max_num_batched_tokens": 32, "kv_cache_tokens": 112}
GPU_SHAPED = {"overlap": True, "static_decode": True}


def mixed_requests(num_layers, vocab_size):
    rng = random.Random(0)
    stems = [rng.choices(range(vocab_size), k=length) for length in (35, 18)]
    layer_choices = ["all", [0, num_layers // 2, "final"], [num_layers, 1], ["final"]]
    return [
        {
            "prompt": rng.choice([*stems, []]) + rng.choices(range(vocab_size), k=rng.randint(1, 14)),
            "max_tokens": rng.choice([1, 6, 48, 48]),  # two long ones never fit the cache together
            "capture": Capture(layer_choices[index % 4], include_last=index % 3 == 0),
        }
        for index in range(16)
    ]


def assert_parity_under_pressure(client, reference):
    info = client.info()
    requests = mixed_requests(info.num_layers, min(info.vocab_size, 5000))
    client.generate(requests[0]["prompt"], max_tokens=1, capture=Capture([*range(info.num_layers + 1), "final"]))
    before = client.stats()
    results = list(client.map(requests, ignore_eos=True))
    after = client.stats()
    assert after.preemptions > before.preemptions
    assert after.cached_tokens > before.cached_tokens
    for request, result in zip(requests, results, strict=True):
        prompt, capture = request["prompt"], request["capture"]
        token_ids = prompt + result.token_ids
        expected = reference.states(token_ids)
        # Each token is transformers' greedy choice after the ones before it.
        logits = reference.model.lm_head(torch.from_numpy(expected["final"][len(prompt) - 1 : -1]))
        assert result.token_ids == logits.argmax(dim=1).tolist()
        assert len(result.token_ids) == request["max_tokens"]
        num_rows = len(token_ids) - (not capture.include_last)
        assert result.positions.tolist() == list(range(num_rows))
        assert list(result.hidden) == capture.layer_names(info.num_layers)
        for layer, rows in result.hidden.items():
            assert_rows_match(rows, expected[layer][:num_rows])
    wait_until_idle(client)


def test_smollm_matches_transformers(smollm_reference):
    with Engine(SMOLLM, **PRESSURE) as engine:
        assert_parity_under_pressure(engine, smollm_reference)


def test_distilgpt2_matches_transformers():
    with serve_in_thread(model="distilbert/distilgpt2", **PRESSURE) as client:
        assert_parity_under_pressure(client, Reference("distilbert/distilgpt2"))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("mode", [{"static_decode": False}, GPU_SHAPED], ids=["eager", "padded-overlapped"])
def test_architecture_matches_transformers(architecture, mode, tmp_path):
    folder = save_tiny_model(architecture, tmp_path)
    with serve_in_thread(model=str(folder), **PRESSURE, **mode) as client:
        assert_parity_under_pressure(client, Reference(folder))


def test_sixteen_long_prompts_at_once_give_every_row(tiny_llama):
    rng, reference = random.Random(0), Reference(tiny_llama)
    reference.model.set_attn_implementation("sdpa")  # which is far quicker at this length
    prompts = [rng.choices(range(256), k=1500) for _ in range(16)]
    with serve_in_thread(model=str(tiny_llama), device="cpu") as client:
        results = list(client.map(prompts, max_tokens=1, capture=Capture([2])))
    for prompt, result in zip(prompts, results, strict=True):
        assert result.positions.tolist() == list(range(1500))
        assert_rows_match(result.hidden[2], reference.states(prompt)[2])


def test_a_replayed_step_follows_a_context_as_it_grows(tiny_llama, tiny_reference, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)  # so that attention shares out a long context
    prompt = list(range(250))
    with serve_in_thread(model=str(tiny_llama), device="cpu", static_decode=True) as client:
        result = client.generate(prompt, max_tokens=280, ignore_eos=True, capture=Capture(["final"]))
    assert_rows_match(result.hidden["final"], tiny_reference.states(prompt + result.token_ids[:-1])["final"])
