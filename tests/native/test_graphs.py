"""The server on a simulated GPU: which steps are replayed, and that none waits for the device."""

from contextlib import suppress

import numpy as np
import pytest
import torch

from omni import Capture, LaunchError, Lora, ServerError, Steer, programs
from omni.kernels import plain
from omni.program.sites import layer_site
from omni.runner.graph_tables import AdapterTable, SteeringTable
from tests.e2e.test_sites import assert_like_hooks
from tests.e2e.test_steering import STEERS, assert_steered_like_transformers
from tests.media_types import save_tiny_media_type, try_media_in_server
from tests.model_types import assert_like_transformers, load_reference, save_tiny_type
from tests.native.simulated_gpu import KERNELS, Rig, SimulatedGpu, as_kernel
from tests.program.test_random_programs import assert_program_like_hooks, random_requests
from tests.servers import serve_in_thread, wait_until
from tests.tiny_models import Reference, assert_rows_match
from tests.weights.test_adapters import save_adapter, with_adapter

SMALL = {"device": "cpu", "overlap": True, "max_num_seqs": 4, "max_num_batched_tokens": 64, "kv_cache_tokens": 1024}
GREEDY = {"max_tokens": 5, "ignore_eos": True}


@pytest.fixture
def rig(monkeypatch):
    return Rig(monkeypatch)


@pytest.mark.parametrize("implementation", ["tuned", "batched"])
def test_steering_at_any_layer_is_replayed_and_captures_nothing(rig, tiny_llama, tiny_reference, implementation):
    with serve_in_thread(model=str(tiny_llama), implementation=implementation, **SMALL) as client:
        info = client.info()
        assert (info.replayed_sizes, info.fallbacks) == ([1, 2, 4], [])
        assert info.kernels["paged_attention"] == info.kernels["steer"] == info.kernels["mask_logits"] == "simulated"
        assert_steered_like_transformers(client, tiny_reference, STEERS)
        for steers in STEERS:  # alone too, since a step that holds another's prompt is never replayed
            assert_steered_like_transformers(client, tiny_reference, [steers])
        num_replayed = len(rig.replayed)
        client.generate([1, 2], capture=Capture(["mlp_out.1"]), steer=[Steer("attn_out.0", np.ones(64))], **GREEDY)
        assert len(rig.replayed) == num_replayed
    assert rig.edited_in_graphs == set(map(layer_site, [0, 1, 2, 4, 5]))
    assert rig.kernels.num_captures == 0


def test_programs_never_wait_for_the_device_and_only_their_edits_leave_the_graphs(rig, tiny_llama):
    with serve_in_thread(model=str(tiny_llama), graph_sites=["q"], **SMALL) as client:
        functions, requests = zip(*random_requests(7, client.info(), 12), strict=True)
        results = list(client.map(requests))
        rig.eager.clear()
        client.generate(
            [1, 2], program=programs.attention_probe(2, *np.ones((2, 64))), capture=Capture("score"), **GREEDY
        )
        assert rig.eager == []
    for function, request, result in zip(functions, requests, results, strict=True):
        assert_program_like_hooks(load_reference(tiny_llama), function, request, result)


@pytest.mark.parametrize("implementation", ["tuned", "batched"])
def test_reads_and_steers_of_sites_inside_blocks_are_replayed(rig, tiny_llama, implementation):
    """The sites are narrower than a layer, as wide, and wider. The head is replaced, so the others must be spared."""
    sites, vector = ["k.0", "z.1", "mlp_act.2", "attn_out.3"], np.random.default_rng(0).normal(size=128)
    settings = {"implementation": implementation, "graph_sites": ["k.0", "z", "mlp_act.2", "attn_out.3"]}
    with serve_in_thread(model=str(tiny_llama), **SMALL | settings) as client:
        info = client.info()
        vector, size = vector[: info.sites["mlp_act.2"]], info.sites["z.1"] // info.heads["z.1"]
        steers = [Steer("z.1", np.zeros(size), mode="replace", heads=[2]), Steer("mlp_act.2", vector)]
        requests = [{"prompt": [3, 1, 4], "steer": steers}, {"prompt": [1, 5]}]
        steered, plain = client.map(requests, capture=Capture([*sites, "resid_post.3"]), **GREEDY)
        assert (info.fallbacks, rig.eager, rig.edited_in_graphs) == ([], [], {"z.1", "mlp_act.2"})
        assert {kind.name for _, kind in rig.replayed} == {"inner sites'"}
        client.generate([1, 2], capture=Capture([2]), **GREEDY)
        assert rig.replayed[-1][1].name == "plain" and rig.kernels.num_captures == 0

    def ablate(rows):
        rows[:, 2 * size : 3 * size] = 0
        return rows

    edits = {"z.1": ablate, "mlp_act.2": torch.from_numpy(vector).float().add}
    assert_like_hooks(steered, load_reference(tiny_llama), edits)
    assert_like_hooks(plain, load_reference(tiny_llama))


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_steps_with_adapters_are_replayed_and_equal_peft(rig, tmp_path, model_type):
    """The third has too many ranks for the table. The second is loaded later, and has the LM head too."""
    base = save_tiny_type(model_type, tmp_path / "base")
    folders = {
        "all": save_adapter(base, tmp_path / "a", r=4, target_modules="all-linear"),
        "some": save_adapter(base, tmp_path / "b", r=3, target_modules=["v_proj", "up_proj", "lm_head"]),
        "large": save_adapter(base, tmp_path / "c", r=300, target_modules=["down_proj"]),
    }
    names, asked = ["all", None, "some", "all", "some"], {"capture": Capture([1, "final"]), "logprobs": 0, **GREEDY}
    with serve_in_thread(model=str(base), lora={"all": str(folders["all"])}, allow_load=True, **SMALL) as client:
        results = [client.generate([3, 1, 4], lora="all", **asked)]
        for name in "some", "large":
            client.load(name, Lora.from_peft(folders[name]))
        results += client.map([{"prompt": [2, 7, 1], "lora": name} for name in names[1:]], **asked)
        assert (client.info().fallbacks, rig.eager) == ([], [])
        assert "adapted" in {kind.name for _, kind in rig.replayed}
        results.append(client.generate([3, 1, 4], lora="large", **asked))
        assert len(rig.eager) == 4 and rig.kernels.num_captures == 0
    for name, result in zip([*names, "large"], results, strict=True):
        assert_like_transformers(result, with_adapter(base, folders.get(name)))


def test_an_adapter_that_overflows_leaves_nothing_in_the_table_for_the_next(rig, tiny_llama):
    def adapter(module, size):
        name = f"model.layers.0.self_attn.{module}"
        return Lora({name: np.full((1, 64), size)}, {name: np.full((64, 1), 1e-30)})

    with serve_in_thread(model=str(tiny_llama), allow_load=True, **SMALL) as client:
        client.load("huge", adapter("q_proj", 3e38))
        client.load("mild", adapter("o_proj", 1))
        expected = client.generate([3], lora="mild", **GREEDY)
        with suppress(ServerError):
            client.generate([3], lora="huge", **GREEDY)
        assert client.generate([3], lora="mild", **GREEDY).token_ids == expected.token_ids


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"graph_sites": ["z.9"]}, "--graph-sites: this model has no site 'z.9'"),
        ({"graph_sites": ["z"], "implementation": "plain"}, "runs Python in every step"),
        ({"graph_sites": ["z"], "static_decode": False}, "records none"),
    ],
)
def test_sites_that_no_graph_can_keep_are_refused(tiny_llama, settings, message):
    with pytest.raises(LaunchError, match=message):
        serve_in_thread(model=str(tiny_llama), device="cpu", **settings).__enter__()


@pytest.mark.parametrize(
    ("model_type", "is_replayed"), [("qwen3_moe", True), ("qwen3_5_text", True), ("mamba2", True), ("gpt_oss", False)]
)
def test_experts_and_hybrids_match_transformers_and_never_wait(rig, tmp_path, model_type, is_replayed):
    """gpt-oss has sinks, which no fused kernel takes, and its experts are transposed and have biases."""
    folder = save_tiny_type(model_type, tmp_path)
    requests = [{"prompt": list(range(5, 8 + 9 * n)), "max_tokens": 9 - 2 * n} for n in range(3)]
    with serve_in_thread(model=str(folder), **SMALL) as client:
        info = client.info()
        results = list(client.map(requests, ignore_eos=True, capture=Capture([1, 3, "final"])))
    assert (info.implementation, info.fallbacks) == ("batched", [])
    assert bool(info.replayed_sizes) == bool(rig.replayed) == is_replayed
    assert ("grouped_product" in info.kernels) == (model_type in ("qwen3_moe", "gpt_oss"))
    for result in results:
        assert_like_transformers(result, load_reference(folder))


def test_decoding_after_an_image_is_replayed_with_its_coordinates(rig, tmp_path):
    folder = save_tiny_media_type("qwen3_vl", tmp_path)
    trial = try_media_in_server(folder, overlap=True, max_num_seqs=2, max_num_batched_tokens=512)
    assert "image" in trial.matched and not trial.refused
    assert any((batch.coordinates != batch.positions).any() for batch, _ in rig.replayed)
    assert rig.kernels.num_captures == 0


def test_guesses_are_replayed_and_never_wait(rig, tiny_llama, tiny_reference):
    prompt = [7, 8, 9] * 4
    with serve_in_thread(model=str(tiny_llama), draft="ngram", draft_tokens=2, **SMALL | {"overlap": False}) as client:
        result = client.generate(prompt, max_tokens=40, ignore_eos=True)
    assert result.token_ids == tiny_reference.greedy(prompt, 40)
    assert any(len(batch.positions) > 1 for batch, _ in rig.replayed)
    assert rig.kernels.num_captures == 0


@pytest.mark.parametrize("fault", ["steering", "adapters", "stale positions", "plain attention"])
def test_a_wrong_graph_is_replaced_by_the_eager_step_loudly(rig, tiny_llama, tiny_reference, monkeypatch, fault):
    record = SimulatedGpu.record

    def without_positions(kernels, run):
        def rotate(qkv, cache, batch, *rest):
            batch.positions.zero_()
            plain.rotate_and_cache(qkv, cache, batch, *rest)

        def form_for(operation, args, right=kernels._check.form_for):
            return as_kernel(rotate) if operation == "rotate_and_cache" else right(operation, args)

        with monkeypatch.context() as patches:
            patches.setattr(kernels._check, "form_for", form_for)
            return record(kernels, run)

    if fault == "steering":
        monkeypatch.setattr(SteeringTable, "editor", lambda *_: lambda *_: None)
    elif fault == "adapters":
        monkeypatch.setattr(AdapterTable, "load", lambda *_: True)
    elif fault == "stale positions":
        monkeypatch.setattr(SimulatedGpu, "record", without_positions)
    else:
        rig.forms, rig.may_wait = KERNELS | {"paged_attention": {"wrong": lambda qkv, *_: qkv}}, True
    with serve_in_thread(model=str(tiny_llama), allow_load=fault == "adapters", **SMALL) as client:
        info = client.info()
        assert_steered_like_transformers(client, tiny_reference, STEERS[:2])
    assert info.replayed_sizes == rig.replayed == []
    expected = {
        "steering": ["graphs are off, so decoding is slower: GraphMismatch: the steered graph of size 1 differs"],
        "adapters": ["graphs are off, so decoding is slower: GraphMismatch: the adapted graph of size 1 differs"],
        "stale positions": ["graphs are off, so decoding is slower: GraphMismatch: the plain graph of size 1 differs"],
        "plain attention": ["paged_attention by wrong differs", "graphs are off, so decoding is slower: HostWait"],
    }[fault]
    assert [each[: len(start)] for each, start in zip(info.fallbacks, expected, strict=True)] == expected


@pytest.mark.parametrize("moves", [False, True], ids=["in place", "moved"])
def test_an_update_captures_nothing_while_a_request_runs(rig, tiny_llama, monkeypatch, moves):
    """A weight moves if it was quantised and is no longer. Its graphs then wait until the server is idle."""
    reference = Reference(tiny_llama)
    name = "model.layers.1.mlp.down_proj.weight"
    weight = reference.model.get_parameter(name).detach().mul_(-2)
    if moves:
        monkeypatch.setattr("omni.kernels.cuda.linear.CudaProduct._layout", lambda product: id(product))
    with serve_in_thread(model=str(tiny_llama), allow_load=True, **SMALL) as client:
        running = client.stream([1, 2], max_tokens=1000, ignore_eos=True)
        next(running)
        client.update_weights({name: weight.numpy()})
        results = [client.generate([3, 4], capture=Capture(["final"]), **GREEDY)]
        assert client.stats().running == 1 and rig.kernels.num_captures == 0
        running.close()
        wait_until(lambda: client.stats().running == 0 and rig.kernels.num_captures == 9 * moves)
        rig.replayed.clear()
        results.append(client.generate([3, 4], capture=Capture(["final"]), **GREEDY))
    assert rig.replayed
    for result in results:
        assert_rows_match(result.hidden["final"], reference.states([3, 4, *result.token_ids[:-1]])["final"])
