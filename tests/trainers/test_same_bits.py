"""On a CPU, a seeded request has the same tokens, logprobs and rows, however it comes to be run."""

import random
from contextlib import contextmanager

import pytest
import torch

from omni import Capture
from tests.model_types import save_tiny_type
from tests.servers import serve_in_thread
from tests.tiny_models import save_tiny_model
from tests.weights.test_adapters import save_adapter

WIDE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2}  # so that two threads share the work
ASKED = {
    **{"max_tokens": 24, "ignore_eos": True, "temperature": 0.8, "top_p": 0.95, "repetition_penalty": 1.1},
    **{"logprobs": 3, "capture": Capture([1, "final"]), "allowed_token_ids": [97, 98, 99]},  # guesses are often right
}
_RANDOM = random.Random(0)
_SHARED = _RANDOM.choices(b"abc", k=37)
REQUESTS = [
    {"prompt": _SHARED[:shared] + _RANDOM.choices(b"abc", k=own), "seed": seed, "logprobs_mode": mode}
    for seed, (shared, own, mode) in enumerate(
        [(0, 1, "raw"), (37, 3, "processed"), (37, 50, "raw"), (20, 9, "processed"), (0, 70, "raw"), (0, 17, "raw")]
    )
]
SETUPS = {
    "tuned": ("llama", {}),
    "batched": ("llama", {"implementation": "batched"}),
    "plain": ("llama", {"implementation": "plain"}),
    "tuned, adapter": ("llama", {"lora": True}),
    "batched, adapter": ("gpt2", {"lora": True}),
    "int8": ("llama", {"quantize": "int8"}),
    "int4, int8 activations, adapter": ("llama", {"quantize": "int4", "int8_activations": True, "lora": True}),
    "bfloat16, float16 pages": ("llama", {"dtype": "bfloat16", "kv_cache_dtype": "float16"}),
    "windows and softcaps": ("gemma2", {}),
    "experts": ("qwen3_moe", {}),
    "quantised experts": ("qwen3_moe", {"quantize": "int8", "int8_activations": True}),
    "delta rule": ("qwen3_5_text", {}),
    "mamba2": ("mamba2", {}),
    "mamba": ("mamba", {}),
    "convolutions": ("lfm2", {}),
    "sinks": ("gpt_oss", {}),
    "latent attention": ("deepseek_v3", {}),
}


@contextmanager
def serving(num_threads, **settings):
    before = torch.get_num_threads()
    torch.set_num_threads(num_threads)
    try:
        with serve_in_thread(device="cpu", **settings) as client:
            yield client
    finally:
        torch.set_num_threads(before)


def runs_of(folder, settings, asked):
    """Each way's results. Each checks that it did happen."""
    with serving(1, model=str(folder), **settings) as client:
        yield "alone", [client.generate(**each, **asked, cache_salt=str(each["seed"])) for each in REQUESTS]
        assert not client.stats().cached_tokens
        yield "batched", list(client.map(REQUESTS, **asked))
        before = client.stats().cached_tokens
        yield "cached", list(client.map(REQUESTS, **asked))
        assert client.stats().cached_tokens > before
        takes_drafts = not client.stats().snapshot_bytes
    with serving(2, model=str(folder), max_num_batched_tokens=23, kv_cache_tokens=160, **settings) as client:
        yield "chunked, on two threads", [client.generate(**each, **asked, cache_salt="alone") for each in REQUESTS]
        yield "preempted, on two threads", list(client.map(REQUESTS, **asked))
        assert client.stats().preemptions
    if takes_drafts:
        with serving(2, model=str(folder), draft="ngram", **settings) as client:
            yield "with a draft, on two threads", list(client.map(REQUESTS, **asked))
            assert client.stats().accepted_tokens


def bits_of(result):
    return result.token_ids, result.logprobs, [rows.tobytes() for rows in result.hidden.values()]


@pytest.mark.parametrize("name", SETUPS)
def test_a_request_has_the_same_bits_however_it_is_run(tmp_path, name):
    model_type, settings = SETUPS[name]
    save = save_tiny_model if model_type == "llama" else save_tiny_type
    folder, asked = save(model_type, tmp_path / "model", **WIDE if model_type == "llama" else {}), ASKED
    if settings.get("lora"):
        adapter = save_adapter(folder, tmp_path / "adapter", r=4, target_modules="all-linear")
        settings, asked = settings | {"lora": {"policy": str(adapter)}}, asked | {"lora": "policy"}
    (_, alone), *others = runs_of(folder, settings, asked)
    differ = [way for way, results in others if list(map(bits_of, results)) != list(map(bits_of, alone))]
    assert not differ
