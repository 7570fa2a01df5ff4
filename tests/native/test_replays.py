"""A CPU's server: which steps are replayed, and that a replay changes no bit."""

import numpy as np
import pytest
import torch

from omni import Capture, LaunchError, Steer
from omni.kernels.cpu.chain import Chain
from omni.kernels.cpu.replay.recording import Recording
from omni.models.transformers.batched import BatchedDecoder
from omni.models.tuned.decoder import TunedDecoder
from tests.e2e.test_sites import assert_like_hooks
from tests.model_types import WIDE_STATES, assert_like_transformers, load_reference, save_tiny_type
from tests.servers import serve_in_thread
from tests.tiny_models import save_tiny_model
from tests.weights.test_adapters import save_adapter, with_adapter

GREEDY = {"max_tokens": 8, "ignore_eos": True}
PROMPTS = [list(range(5, 8 + 9 * n)) for n in range(4)]


def forbid_eager_steps(monkeypatch):
    for kind in TunedDecoder, BatchedDecoder:
        monkeypatch.delattr(kind, "forward")


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma3_text", "qwen3_moe", "qwen3_5_text", "mamba2", "lfm2"])
def test_prompts_and_single_rows_are_replayed_with_the_same_bits_in_any_batch(tmp_path, monkeypatch, model_type):
    folder, asked = save_tiny_type(model_type, tmp_path, **WIDE_STATES.get(model_type, {})), {"logprobs": 0, **GREEDY}
    with serve_in_thread(
        model=str(folder), device="cpu", implementation="batched", max_num_batched_tokens=19
    ) as client:
        assert (client.info().replayed_sizes, client.info().fallbacks) == ([19], [])
        # The first steps that read a new kind of site are eager.
        eager = client.generate(PROMPTS[2], capture=Capture(["final", "attn_out.3"]), cache_salt="a", **asked)
        forbid_eager_steps(monkeypatch)
        together = list(client.map(PROMPTS, capture=Capture([1, "final"]), **asked))
        runs, run = [], Chain.run
        monkeypatch.setattr(
            Chain, "run", lambda chain, first, stop: runs.append(first < stop) or run(chain, first, stop)
        )
        alone = client.generate(PROMPTS[2], capture=Capture(["final"]), cache_salt="b", **asked)
    for result in together:
        assert_like_transformers(result, load_reference(folder))
    for other in eager, alone:
        assert np.array_equal(other.hidden["final"], together[2].hidden["final"])
        assert other.logprobs == together[2].logprobs
    assert sum(runs) <= 2 * (1 + GREEDY["max_tokens"])  # so no Python runs between a step's blocks


@pytest.mark.parametrize("implementation", ["tuned", "batched"])
def test_steps_with_inner_sites_edits_and_adapters_come_to_be_replayed(
    tiny_llama, tmp_path, monkeypatch, implementation
):
    adapter = save_adapter(tiny_llama, tmp_path, r=4, target_modules="all-linear")
    settings = {"device": "cpu", "implementation": implementation, "lora": {"a": str(adapter)}}
    with serve_in_thread(model=str(tiny_llama), **settings) as client:
        for block in 0, 1:
            steer, capture = Steer(f"mlp_out.{block}", np.ones(64)), Capture([f"q.{block + 1}", "mlp_out.3"])
            steered = client.generate([1, 2], capture=capture, steer=steer, **GREEDY)
            adapted = client.generate([block, 4], lora="a", capture=Capture([1, "final"]), **GREEDY)
            if block == 0:
                forbid_eager_steps(monkeypatch)
    assert_like_hooks(steered, load_reference(tiny_llama), {"mlp_out.1": torch.ones(64).add})
    assert_like_transformers(adapted, with_adapter(tiny_llama, adapter))


def test_reading_queries_and_keys_changes_no_bit_of_the_tuned_decoder(tmp_path):
    with serve_in_thread(model=str(save_tiny_model("qwen3", tmp_path)), device="cpu") as client:
        captures = [Capture(["final", *sites]) for sites in ([], ["k.0"], ["k.0"], ["q.2"])]
        plain, *others = (client.generate([3, 1, 4], capture=each, **GREEDY).hidden["final"] for each in captures)
    assert all(np.array_equal(each, plain) for each in others)


@pytest.mark.parametrize("model_type", ["llama", "llama4_text"])
def test_sixteen_bit_pages_change_the_states_a_little(tmp_path, model_type):
    """Llama 4's attention is in chunks, and so its pages are gathered by torch."""
    folder, finals = save_tiny_type(model_type, tmp_path), []
    for dtype in "auto", "float16":
        with serve_in_thread(model=str(folder), device="cpu", kv_cache_dtype=dtype) as client:
            finals.append(client.generate(PROMPTS[3], max_tokens=0, capture=Capture(["final"])).hidden["final"])
    assert 0 < np.median(np.linalg.norm(finals[0] - finals[1], axis=1) / np.linalg.norm(finals[0], axis=1)) < 2e-3


def test_sixteen_bit_pages_are_refused_where_there_are_none(tiny_llama):
    with pytest.raises(LaunchError, match='--kv-cache-dtype applies to pages, and this "plain" model keeps none'):
        serve_in_thread(
            model=str(tiny_llama), device="cpu", implementation="plain", kv_cache_dtype="float16"
        ).__enter__()


def test_the_sites_that_a_server_is_told_of_are_replayed_from_the_first_step(tiny_llama, monkeypatch):
    with serve_in_thread(model=str(tiny_llama), device="cpu", graph_sites=["q", "mlp_out.1"]) as client:
        forbid_eager_steps(monkeypatch)
        result = client.generate([1, 2], capture=Capture(["q.2", "mlp_out.1"]), **GREEDY)
    assert_like_hooks(result, load_reference(tiny_llama))


def test_a_replay_ends_at_the_last_layer_that_anyone_needs(tiny_llama, monkeypatch):
    counts, run = [], Chain.run
    with serve_in_thread(model=str(tiny_llama), device="cpu") as client:
        monkeypatch.setattr(Chain, "run", lambda chain, first, stop: counts.append(stop) or run(chain, first, stop))
        ends = [
            (client.generate([depth], max_tokens=0, capture=Capture([depth])), counts[-1])[1] for depth in (1, 2, 3)
        ]
    assert 0 < ends[1] - ends[0] == ends[2] - ends[1]


def test_a_wrong_replay_is_replaced_by_the_eager_step_loudly(tiny_llama, monkeypatch):
    replay = Recording.__call__
    monkeypatch.setattr(
        Recording, "__call__", lambda own, count, labels: replay(own, count, labels) or own._memory.zero_()
    )
    with serve_in_thread(model=str(tiny_llama), device="cpu", implementation="batched") as client:
        info, result = client.info(), client.generate(PROMPTS[1], capture=Capture(["final"]), **GREEDY)
    assert info.replayed_sizes == [] and "its replay differs from the eager step" in info.fallbacks[0]
    assert_like_transformers(result, load_reference(tiny_llama))
