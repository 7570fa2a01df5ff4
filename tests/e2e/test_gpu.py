"""The server on a GPU. These need no network."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from benchmarks.gpu.models import capture_rows, error_ratio, save_config
from omni import Capture, Steer
from omni.backends import native
from omni.models.live_weights import Rounding
from omni.models.transformers.products import round_weights
from omni.runner.graphs import Graphs
from omni.runner.runner import ModelRunner
from tests.e2e.test_parity import PRESSURE, assert_parity_under_pressure
from tests.e2e.test_steering import STEERS, assert_steered_like_transformers
from tests.gradients.support import asking
from tests.kernels.reference import ReferenceKernels
from tests.model_types import assert_like_transformers, check_gradients, load_reference, save_tiny_type
from tests.native import simulated_gpu
from tests.native.simulated_gpu import Rig
from tests.servers import serve_in_thread
from tests.tiny_models import ARCHITECTURES, Reference, save_tiny_model
from tests.weights.write_checkpoints import PROMPT, WRITTEN

ON_GPU = PRESSURE | {"device": "auto", "dtype": "float32", "max_num_seqs": 16}


def assert_nothing_fell_back(info):
    """Results are right either way, so only this shows that the fast path was the one tested."""
    assert info.device.startswith("cuda") and info.fallbacks == []
    assert info.kernels and not any("plain" in names for names in info.kernels.values())
    assert info.replayed_sizes or info.short_context, "graphs are off"


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        return "cuda"
    Rig(monkeypatch)
    return "cpu"


@pytest.fixture
def replays(monkeypatch):
    """The edited sites of each step that is replayed. Clear it once the server has started."""
    seen, replay = [], Graphs.replay
    monkeypatch.setattr(Graphs, "replay", lambda *args: seen.append(args[1].kind.edited) or replay(*args))
    return seen


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_gradients_equal_autograd(device, model_type, tmp_path, monkeypatch):
    monkeypatch.setattr(simulated_gpu, "never_waiting", nullcontext)  # a kernel's first use checks it
    settings, prompts = ON_GPU | {"device": device}, [list(range(40, 49)), list(range(60, 65))]
    model, gradients = load_reference(save_tiny_type(model_type, tmp_path)), []
    for dtype in "float32", "bfloat16":
        with serve_in_thread(model=str(tmp_path), **settings | {"dtype": dtype}) as client:
            if dtype == "float32":
                check_gradients(client, model, prompts)
            asked = asking([0, "k.1", "z.2"]) | {"max_tokens": 0, "steer": Steer(1, np.ones(64))}
            gradients.append(client.generate(prompts[0], **asked).gradients)
    for site, exact in gradients[0].items():  # a row may go to another expert
        assert np.median(np.linalg.norm(gradients[1][site] - exact, axis=1) / np.linalg.norm(exact, axis=1)) < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_graphs_and_overlap_match_transformers(architecture, tmp_path):
    folder = save_tiny_model(architecture, tmp_path)
    with serve_in_thread(model=str(folder), **ON_GPU) as client:
        assert_nothing_fell_back(client.info())
        assert_parity_under_pressure(client, Reference(folder))


@pytest.mark.gpu
def test_steering_inside_graphs_matches_transformers(tiny_llama, tiny_reference, replays, monkeypatch):
    with serve_in_thread(model=str(tiny_llama), **ON_GPU) as client:
        assert_nothing_fell_back(client.info())
        replays.clear()
        monkeypatch.delattr(Graphs, "_record")
        assert_steered_like_transformers(client, tiny_reference, STEERS)
    assert any(replays)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "mamba2"])
def test_a_hybrids_graphs_match_transformers(model_type, tmp_path):
    folder = save_tiny_type(model_type, tmp_path)
    with serve_in_thread(model=str(folder), **ON_GPU) as client:
        assert_nothing_fell_back(client.info())
        prompts = [list(range(5, 8 + 9 * index)) for index in range(3)]
        for result in client.map(prompts, max_tokens=8, ignore_eos=True, capture={"layers": [1, "final"]}):
            assert_like_transformers(result, load_reference(folder))


@pytest.mark.parametrize("name", ["gptq-4", "awq-4"])
def test_a_float16_checkpoint_of_four_bits_takes_the_coded_product(device, name):
    settings = {"device": device, "dtype": "float16", "max_num_seqs": 1, "kv_cache_tokens": 1024}
    with serve_in_thread(model=str(WRITTEN / name), **settings) as client:
        info, result = client.info(), client.generate(PROMPT, max_tokens=1, capture=Capture(["final"]))
    assert (info.kernels["coded_product"], info.fallbacks) == ("triton" if device == "cuda" else "simulated", [])
    expected = np.load(WRITTEN / name / "final.npy")
    assert (np.linalg.norm(result.hidden["final"] - expected, axis=1) < 5e-3 * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_quantised_experts_are_grouped_and_follow_an_update(device, model_type, tmp_path):
    """gpt-oss's experts are transposed and have biases. Its sinks keep it out of graphs."""
    folder, name = save_tiny_type(model_type, tmp_path), "model.layers.1.mlp.experts.down_proj"
    launched, updated = load_reference(folder), load_reference(folder)
    weight = updated.get_parameter(name).detach().mul_(-2).numpy()
    settings = {"device": device, "quantize": "int8", "allow_load": True, "max_num_seqs": 2, "kv_cache_tokens": 1024}
    with serve_in_thread(model=str(folder), max_num_batched_tokens=32, **settings) as client:
        info = client.info()
        assert (info.fallbacks, bool(info.replayed_sizes)) == ([], model_type == "qwen3_moe")
        before = client.generate([1, 2], max_tokens=5, ignore_eos=True, capture=Capture(["final"]))
        client.update_weights({name: weight})
        after = client.generate([1, 2], max_tokens=5, ignore_eos=True, capture=Capture(["final"]))
    for result, reference in (before, launched), (after, updated):
        round_weights(reference, reference.model, Rounding(8))
        assert_like_transformers(result, reference)


@pytest.mark.gpu
def test_graphs_follow_an_images_coordinates(tmp_path, replays):
    pytest.importorskip("av", reason="a model that reads media needs av")
    from tests.media_types import save_tiny_media_type, try_media_in_server

    trial = try_media_in_server(save_tiny_media_type("qwen3_vl", tmp_path), device="auto", max_num_seqs=2)
    assert "image" in trial.matched
    assert len(replays) > 4, "graphs are off"  # the start-up check replays each of two sizes twice


@pytest.mark.gpu
def test_launching_and_sampling_never_synchronise(tiny_llama, monkeypatch):
    def strictly(phase):
        def run(*args):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return phase(*args)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return run

    with serve_in_thread(model=str(tiny_llama), **ON_GPU) as client:
        for name in ("launch", "sample"):
            monkeypatch.setattr(ModelRunner, name, strictly(getattr(ModelRunner, name)))
        options = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 2, "prompt_logprobs": 1}
        results = client.map(["a" * 50, "b"], max_tokens=8, ignore_eos=True, capture={"layers": "all"}, **options)
        assert [len(result.logprobs) for result in results] == [8, 8]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("device", "shape"), [("cpu", "tiny"), pytest.param("cuda", "qwen3-0.6b", marks=pytest.mark.gpu)]
)
def test_sixteen_bit_rows_err_at_most_twice_as_much_as_transformers(device, shape, dtype, tmp_path, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(native, "kernels_for", ReferenceKernels)
    folder = save_config(shape, tmp_path)
    options = {
        "load_format": "dummy",
        "kv_cache_tokens": 4096,
        "max_num_seqs": 4,
        "overlap": True,
        "static_decode": True,
    }
    with serve_in_thread(model=str(folder), device=device, dtype=dtype, **options) as client:
        if device == "cuda":
            assert_nothing_fell_back(client.info())
        captured = capture_rows(client)
    assert 0 < error_ratio(folder, device, getattr(torch, dtype), captured) <= 2
