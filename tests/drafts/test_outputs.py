"""A draft changes no output, whatever else a request asks for."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from omni import Capture, Guide, Lora, Steer
from omni.runner.drafts import NgramDrafter, Payoff
from omni.runner.sampler import SampledRows
from tests.servers import serve_in_thread, wait_until_idle
from tests.tiny_models import assert_rows_match, save_tiny_model

CRAMPED = {"device": "cpu", "max_num_batched_tokens": 40, "kv_cache_tokens": 176, "allow_load": True}
FEW = dict.fromkeys(b"abc", 9.0)  # so that replies repeat themselves, and guesses are often right
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def eager(monkeypatch):
    """Guesses are offered however full the batch is."""
    monkeypatch.setattr(Payoff, "num_worthwhile", lambda _, chances: np.full(len(chances), 5))


def varied_requests():
    rng, vector = random.Random(0), np.random.default_rng(0).normal(size=64)
    shared, few = rng.choices(range(256), k=35), {"logit_bias": FEW}
    options = [
        {},
        few | {"logprobs": 3, "prompt_logprobs": 1},
        few | {"temperature": 1.0, "top_p": 0.9, "seed": 1},
        few | {"presence_penalty": 0.5, "frequency_penalty": 0.2, "repetition_penalty": 1.2},
        few | {"capture": Capture(["z.1", "mlp_act.2"], include_last=True)},
        few | {"capture": Capture([2], pool="mean")},
        few | {"steer": [Steer(2, vector, positions="generated"), Steer(1, vector, positions=[45, 47])]},
        few | {"lora": "tuned"},
        {"guide": Guide(regex="((ab){2,3}c[de]){5}"), "ignore_eos": False},
        {"guide": Guide(regex="(abc){4}")},
    ]
    common = {"max_tokens": 48, "ignore_eos": True, "capture": Capture([1, "final"])}
    return [{"prompt": shared + rng.choices(range(256), k=3)} | common | each for each in options]


def serve_all(folder, requests, **settings):
    with serve_in_thread(model=str(folder), **CRAMPED | settings) as client:
        rng = np.random.default_rng(0)
        client.load("tuned", Lora({UP: rng.normal(size=(2, 64))}, {UP: rng.normal(size=(96, 2))}))
        results = [*client.map(requests), client.generate(**requests[1])]  # alone, its steps are replayed
        wait_until_idle(client)
        return results, client.stats()


def assert_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert (one.token_ids, one.text, one.finish_reason) == (other.token_ids, other.text, other.finish_reason)
        assert (one.positions.tolist(), list(one.hidden)) == (other.positions.tolist(), list(other.hidden))
        for layer, rows in one.hidden.items():
            assert_rows_match(rows, other.hidden[layer])
        assert one.logprobs == [pytest.approx(each, abs=1e-4) for each in other.logprobs]


@pytest.mark.parametrize(("kind", "implementation"), [("ngram", "tuned"), ("ngram", "batched"), ("eagle", "tuned")])
def test_tokens_and_rows_equal_those_without_a_draft(kind, implementation, eager, tiny_llama, save_draft):
    draft = kind if kind == "ngram" else str(save_draft(kept=list(b"abc"))[1])
    actual, stats = serve_all(tiny_llama, varied_requests(), draft=draft, implementation=implementation)
    assert_same(actual, serve_all(tiny_llama, varied_requests(), implementation=implementation)[0])
    assert 20 < stats.accepted_tokens < stats.drafted_tokens - 20
    assert stats.preemptions and stats.cached_tokens


def test_a_stop_or_a_monitor_in_the_middle_of_an_accepted_run_ends_it_there(
    eager, tiny_llama, tiny_reference, tmp_path
):
    """The prompt holds the reply, so every guess is right. The probe fires on one token's embedding."""
    reply, table = b"abcdefghijklmnop", tiny_reference.states(list(range(256)))[0]
    weight = 100 * table[ord("Z")] / (table[ord("Z")] ** 2).sum()
    save_file({"weight": weight, "bias": np.array(-90.0)}, tmp_path / "probe.safetensors")
    monitor = {"name": "z", "layer": 0, "probe": str(tmp_path / "probe.safetensors"), "positions": "generated"}
    policy = {"monitors": [monitor], "allow": ["capture"]}
    asked = {"max_tokens": 30, "capture": Capture([2], include_last=True), "prompt": list(reply * 2)}
    requests = [
        asked | {"guide": Guide(regex="abcdef(ghijklmnop)?"), "logit_bias": {103: 50}, "stop": "g"},
        asked
        | {"guide": Guide(regex="abcde(fghijklmnop)?"), "prompt": [*b"abcde", 258, *reply], "logit_bias": {258: 50}},
        asked | {"guide": Guide(regex="abcdZfghij"), "prompt": list(b"abcdZfghij.")},
    ]
    actual, stats = serve_all(tiny_llama, requests, draft="ngram", **policy)
    assert [(each.text, each.finish_reason) for each in actual[:3]] == [
        ("abcdef", "stop"),
        ("abcde", "stop"),
        ("abcd", "content_filter"),
    ]
    assert_same(actual, serve_all(tiny_llama, requests, **policy)[0])
    assert stats.accepted_tokens >= 10


def second_tokens_fit(folder, reference):
    """Pearson's test of a token that is always guessed to be "a", against transformers' own distribution."""
    prompt, bias = list(b"abab"), dict.fromkeys(b"abc", 30.0)
    options = {"max_tokens": 3, "temperature": 2.0, "logit_bias": bias}
    with serve_in_thread(model=str(folder), device="cpu", draft="ngram") as client:
        results = client.map(({"prompt": prompt, "seed": seed} for seed in range(600)), **options)
        counts = Counter(tuple(each.token_ids[:2]) for each in results)
        assert client.stats().drafted_tokens == 600

    def chances(token_ids):
        weights = np.exp(reference.logprobs(token_ids)[-1, list(bias)] / 2)
        return zip(bias, weights / weights.sum(), strict=True)

    expected = {(a, b): 600 * first * second for a, first in chances(prompt) for b, second in chances([*prompt, a])}
    return sum((counts[pair] - mean) ** 2 / mean for pair, mean in expected.items()) < 26.1  # p = 0.001, of 8 degrees


def test_sampling_keeps_the_models_distribution_and_a_planted_bias_is_caught(tiny_llama, tiny_reference, monkeypatch):
    monkeypatch.setattr(NgramDrafter, "observe", lambda _, plan, requests, ends, store: np.ones(len(ends), int))
    monkeypatch.setattr(NgramDrafter, "guess", lambda _, plan, requests, indices: torch.full([len(indices)], 97))
    assert second_tokens_fit(tiny_llama, tiny_reference)
    verified, rng = SampledRows.verified, np.random.default_rng(0)

    def too_willing(self, sampled, read):
        waved_through = np.flatnonzero((self.depths > 0) & (rng.random(len(read)) < 0.25))
        sampled[waved_through - 1] = read[waved_through]
        return verified(self, sampled, read)

    monkeypatch.setattr(SampledRows, "verified", too_willing)
    assert not second_tokens_fit(tiny_llama, tiny_reference)


def test_fewer_tokens_are_guessed_as_the_batch_fills_or_guesses_fail(tmp_path):
    noisy = {"max_tokens": 80, "temperature": 9.0, "logit_bias": dict.fromkeys(b"abcdefgh", 200.0)}
    with serve_in_thread(model=str(save_tiny_model("llama", tmp_path)), device="cpu", draft="ngram") as client:

        def share_guessed(count, **options):
            before = client.stats().drafted_tokens
            list(client.map(({"prompt": [seed], "seed": seed} for seed in range(count)), **options))
            return (client.stats().drafted_tokens - before) / (80 * count)

        assert share_guessed(1, max_tokens=80, logit_bias={97: 100.0}) > 0.8
        coin = noisy | {"logit_bias": dict.fromkeys(b"ab", 200.0)}
        assert share_guessed(1, **noisy) < 0.6 < share_guessed(1, **coin)
        assert share_guessed(64, **coin) < 0.1
