"""Gradients against autograd on transformers, at every kind of site and through whatever a request does."""

import random

import numpy as np
import pytest
import torch
from transformers import AutoModel

from omni import Capture, Clamp, Features, Lora, Program, RequestError, Steer
from tests.gradients.support import PROMPT, asking, assert_like_autograd, expected_for, logit_difference, tokens_of
from tests.hooked_sites import autograd_gradients, is_like_autograd
from tests.model_types import CRAMPED, WIDE_STATES, check_gradients, load_reference, save_tiny_type
from tests.models.test_embeddings import save_encoder
from tests.native.simulated_gpu import Rig
from tests.program.random_programs import SCANS, STEPS, WIDTH
from tests.servers import serve_in_thread, wait_until_idle
from tests.tiny_models import assert_rows_match, save_tiny_model
from tests.together.reference import Reference

SERVERS = {
    "tuned": ("qwen3", {"implementation": "tuned", "draft": "ngram"}),
    "batched": ("gemma2", {"implementation": "batched", "overlap": True}),
    "plain": ("llama", {"implementation": "plain"}),
}


@pytest.fixture(scope="module", params=SERVERS)
def served(request, tmp_path_factory):
    model_type, settings = SERVERS[request.param]
    folder = save_tiny_type(model_type, tmp_path_factory.mktemp(model_type))
    with serve_in_thread(model=str(folder), allow_load=True, **CRAMPED | settings) as client:
        yield client, load_reference(folder)
        wait_until_idle(client)


def test_every_site_of_smollm_is_right_cold_and_cached(smollm, smollm_reference):
    prompt = smollm.tokenize("The Eiffel Tower, which was built for the World's Fair of 1889, stands in the city of")
    asked = asking([0, 30, "final", "logits", *smollm.info().sites], "last_prompt") | {"max_tokens": 0}
    before = smollm.stats().cached_tokens
    cold, cached = (smollm.generate(prompt, cache_salt="gradients", **asked) for _ in range(2))
    assert smollm.stats().cached_tokens == before + 16
    expected = expected_for(smollm_reference.model, cold, "last_prompt")
    for result in cold, cached:
        assert_like_autograd(result, expected)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3_5_text", "gemma4_text:shared-kv"])
def test_every_site_is_right_with_experts_recurrences_and_shared_keys(model_type, tmp_path):
    folder = save_tiny_type(model_type, tmp_path, **WIDE_STATES.get(model_type, {}))
    with serve_in_thread(model=str(folder), **CRAMPED) as client:
        check_gradients(client, load_reference(folder), [PROMPT, PROMPT[:5], PROMPT[:7]])


def test_random_requests_beside_others_in_a_small_cache(served):
    (client, model), rng = served, random.Random(0)
    sites = [0, 2, 4, "final", "logits", *(site for site in client.info().sites if "layers" not in site)]
    requests, summed = [], []
    for _ in range(18):
        prompt = PROMPT[: rng.choice([4, 6, 35])] + rng.choices(range(3, 9), k=rng.randint(1, 5))
        summed.append(rng.choice(["all", "last_prompt", "prompt", [1, 2]]))
        wanted = rng.choice(["all", "all", "prompt", [0, 2]])
        asked = asking(rng.sample(sites, rng.randint(1, 5)), summed[-1], positions=wanted)
        requests += [{"prompt": prompt, "max_tokens": rng.choice([0, 1, 40])} | asked]
        requests += [{"prompt": prompt, "max_tokens": 40, "capture": Capture(asked["capture"].layers, wanted)}]
    before = client.stats()
    results = list(client.map(requests, ignore_eos=True))
    assert client.stats().preemptions > before.preemptions and client.stats().cached_tokens > before.cached_tokens
    for own, result, neighbour in zip(summed, results[::2], results[1::2], strict=True):
        assert_like_autograd(result, expected_for(model, result, own))
        assert result.token_ids == neighbour.token_ids[: len(result.token_ids)] and not neighbour.gradients
        assert result.positions.tolist() == [each for each in neighbour.positions if each < len(tokens_of(result))]
        for site, rows in result.hidden.items():
            assert_rows_match(rows, neighbour.hidden[site][: len(rows)])


def test_gradients_go_through_steers_and_clamps(served):
    (client, model), rng = served, np.random.default_rng(0)
    vector, vectors = torch.tensor(rng.normal(size=64)).float(), torch.tensor(rng.normal(size=(3, 64))).float()
    encoder, decoder = torch.tensor(rng.normal(size=(2, 64, 64)) / 8).float()
    client.load("features", Features(encoder.numpy(), np.zeros(64), decoder=decoder.numpy()))
    steers = [
        Steer(1, vector, mode="ablate"),
        Steer("attn_out.1", vectors, positions=[4, 38, 2], mode="replace"),
        Clamp(3, "features", {5: 2.0}),
        Steer(3, vector, scale=0.5),
    ]
    unit = vector / vector.norm()
    edits = {
        "resid_pre.1": lambda rows: rows - (rows @ unit)[:, None] * unit,
        "attn_out.1": lambda rows: rows.index_copy(0, torch.tensor([4, 38, 2]), vectors),
        "resid_pre.3": lambda rows: rows + (2 - (rows @ encoder[:, 5:6]).relu()) * decoder[5] + vector / 2,
    }
    sites = [0, 1, "z.1", "attn_out.1", "mlp_act.2", 3]
    result = client.generate(PROMPT, max_tokens=4, ignore_eos=True, steer=steers, **asking(sites))
    assert_like_autograd(result, expected_for(model, result, edits=edits))
    assert not result.gradients["z.1"][[2, 4, 38]].any()


def test_a_transcoders_features_get_their_gradients_and_pass_them_to_an_earlier_block(served):
    (client, model), rng = served, np.random.default_rng(1)
    encoder, decoder = rng.normal(size=(64, 300)).astype("f") / 8, rng.normal(size=(300, 64)).astype("f") / 20

    def spliced(sites):
        sites["features"] = features = np.maximum(sites["mlp_in.0"] @ encoder, 0)
        sites["mlp_out.0"] = features @ decoder
        sites["mlp_out.2"] += np.tanh(features @ decoder) * sites[2]
        logit_difference(sites)

    kept, probe = {}, torch.zeros(len(PROMPT), 300, requires_grad=True)

    def keep(name, rows):
        kept[name] = rows
        return rows

    def decoded():
        return ((kept["in"] @ torch.tensor(encoder)).relu() + probe) @ torch.tensor(decoder)

    edits = {
        "mlp_in.0": lambda rows: keep("in", rows + 0),
        "resid_pre.2": lambda rows: keep("stream", rows + 0),
        "mlp_out.0": lambda rows: decoded() + 0 * rows,
        "mlp_out.2": lambda rows: rows + decoded().tanh() * kept["stream"],
    }
    results = [
        client.generate(PROMPT, max_tokens=0, **asking(sites, function=spliced))
        for sites in (["features", "metric", 0, 1, "mlp_act.0", "attn_out.2"], ["features"])
    ]
    expected = expected_for(model, results[0], edits=edits)
    for result in results:
        assert_like_autograd(result, expected | {"features": probe.grad.numpy(), "metric": np.ones((len(PROMPT), 1))})


def test_a_metric_may_read_sites_of_several_blocks_and_no_logits(served):
    client, model = served

    def metric(sites):
        sites["metric"] = (sites["mlp_act.1"] ** 2).sum(1) + (sites["z.0"][:, :4] * sites[2][:, :4]).sum(1)

    def by_autograd(seen):
        return (seen["mlp_act.1"] ** 2).sum() + (seen["z.0"][:, :4] * seen["resid_pre.2"][:, :4]).sum()

    sites = ["resid_pre.0", "q.0", "z.0", "mlp_act.1", "mlp_out.1", "resid_pre.2", "z.3"]
    result = client.generate(PROMPT, max_tokens=0, **asking(sites, function=metric))
    assert_like_autograd(result, autograd_gradients(model, PROMPT, by_autograd))
    assert not result.gradients["z.3"].any()


@pytest.mark.parametrize("step", [*STEPS, *SCANS, lambda x: x // 0.37 + x % 0.41, lambda x: np.cumprod(x + 1, axis=0)])
def test_every_operation_has_the_slope_that_numpy_gives_it(tiny, step):
    weights = np.random.default_rng(0).normal(size=WIDTH)

    def function(x):
        rng = np.random.default_rng(1)
        draws = [lambda *shape: rng.normal(size=shape).astype("f")] * (step in STEPS)
        return step(x, *draws)

    def metric(sites):
        sites["x"] = sites[2][:, :WIDTH] / 4
        sites["metric"] = function(sites["x"]) @ weights

    result = tiny.generate(PROMPT[:8], max_tokens=0, **asking(["x"], [2, 3, 7], metric))
    x = result.hidden["x"].astype(float)
    size = 1e-3 if step in (STEPS[-1], *SCANS[2:]) else 1e-7  # those compute in float32
    changes = [function(x + nudge) - function(x - nudge) for nudge in size * np.eye(x.size).reshape(-1, *x.shape)]
    slopes = np.array(changes)[:, [2, 3, 7]].sum(axis=1) @ weights / (2 * size)
    np.testing.assert_allclose(result.gradients["x"].ravel(), slopes, atol=1e-3 * np.abs(slopes).max())


def test_a_new_name_for_an_edited_site_has_its_gradient_once(tiny):
    weights = np.linspace(-1, 1, tiny.info().hidden_size, dtype=np.float32)

    def renamed(sites):
        sites[1] = sites[1] + 1
        sites["after"] = sites[1]
        sites["metric"] = sites["after"] @ weights[:, None]

    result = tiny.generate(PROMPT, max_tokens=0, **asking(["after"], function=renamed))
    assert_rows_match(result.gradients["after"], np.tile(weights, (len(PROMPT), 1)))


@pytest.mark.parametrize("order", [2, 3])
def test_a_distance_has_no_gradient_where_it_is_zero(tiny, order):
    def distance(sites):
        sites["moved"] = sites[1] * (sites[0][:, :1] > 0)
        sites["metric"] = np.linalg.norm(sites["moved"], order, axis=1, keepdims=True)

    result = tiny.generate(PROMPT, max_tokens=0, **asking(["moved"], function=distance))
    moved = torch.tensor(result.hidden["moved"], requires_grad=True)
    torch.linalg.vector_norm(moved, order, dim=1).sum().backward()
    assert 0 < moved.any(dim=1).sum() < len(PROMPT)
    assert_rows_match(result.gradients["moved"], moved.grad)


def test_heads_projections_means_and_dtypes_apply_to_gradients_as_to_states(tiny):
    def gradients(layers, **capture):
        result = tiny.generate(PROMPT, max_tokens=3, ignore_eos=True, **asking(layers, **capture))
        assert all(rows.shape == result.hidden[site].shape for site, rows in result.gradients.items())
        return result.gradients

    whole, matrix = gradients([1, "z.1"]), np.random.default_rng(0).normal(size=(64, 3)).astype("f")
    assert_rows_match(gradients([1, "z.1"], heads=[2, 0])["z.1"], whole["z.1"][:, [*range(32, 48), *range(16)]])
    assert_rows_match(gradients([1], project=matrix, positions=[3, 9])[1], whole[1][[3, 9]] @ matrix)
    assert_rows_match(gradients([1], pool="mean", positions="generated")[1], whole[1][-2:].mean(0, keepdims=True))
    assert np.array_equal(gradients([1, "z.1"], dtype="float16")[1], whole[1].astype(np.float16))
    assert len(gradients([1], include_last=True)[1]) == len(PROMPT) + 3


@pytest.mark.parametrize(
    ("model_type", "bits", "on_gpu"), [("qwen3", 4, False), ("gpt2", 8, False), ("qwen3_moe", 4, True)]
)
def test_gradients_go_through_adapters_quantised_weights_and_updates(model_type, bits, on_gpu, tmp_path, monkeypatch):
    if on_gpu:
        Rig(monkeypatch).may_wait = True
    reference, rng = Reference(model_type, tmp_path, bits, seed=0), random.Random(3)
    adapters = {f"adapter{index}": reference.new_adapter(rng) for index in range(0 if on_gpu else 4)}
    asked = asking([0, "q.1", "attn_out.2", 4]) | {"max_tokens": 2, "ignore_eos": True}
    with serve_in_thread(model=str(reference.folder), device="cpu", quantize=f"int{bits}", allow_load=True) as client:
        for name, folder in adapters.items():
            client.load(name, Lora.from_peft(folder))
        for version in 0, 1:
            if version:
                client.update_weights(reference.train(reference.names))
            names = [None, *adapters]
            results = list(client.map([{"prompt": PROMPT[:9], "lora": name} for name in names], **asked))
            for name, result in zip(names, results, strict=True):
                assert_like_autograd(result, expected_for(reference.model(version, adapters.get(name)), result))


@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_an_encoders_gradients_come_from_later_positions_too(model_type, tmp_path):
    save_encoder("bert", tmp_path) if model_type == "bert" else save_tiny_model("llama", tmp_path, is_causal=False)
    model = AutoModel.from_pretrained(tmp_path, attn_implementation="eager")

    def metric(sites):
        sites["metric"] = sites["final"][:, 3]

    with serve_in_thread(model=str(tmp_path), device="cpu") as client:
        results = list(client.map([PROMPT[:9], PROMPT[:4]], max_tokens=0, **asking([0, 1], [0], metric)))
    for result in results:
        output = model(torch.tensor([result.prompt_token_ids]), output_hidden_states=True)
        expected = torch.autograd.grad(output.last_hidden_state[0, 0, 3], output.hidden_states[:2])
        assert_like_autograd(result, {layer: rows[0].numpy() for layer, rows in enumerate(expected)})
        assert result.gradients[0][-1].any()


def test_given_embeddings_get_gradients(tiny, tiny_reference):
    rows = tiny_reference.model.model.embed_tokens.weight[PROMPT].detach().numpy()
    given = tiny.generate([], prompt_embeds=rows, max_tokens=0, **asking([0]))
    assert is_like_autograd(given.gradients[0], tiny.generate(PROMPT, max_tokens=0, **asking([0])).gradients[0])


def width_two(sites):
    sites["metric"] = sites[1][:, :2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"capture": Capture([1], gradient_of="metric")}, "has no program that makes a new site"),
        (asking([1], function=width_two), "site of width 1: it is 'metric'.*'metric': 2"),
        ({"program": Program(logit_difference), "capture": Capture([1], gradient_of="loss")}, "it is 'loss'"),
        (asking([1], lens=3), "lens and features give ids"),
        (asking([1], "generated"), "positions 'generated' are never reached"),
    ],
)
def test_what_has_no_gradient_is_refused_by_name(tiny, options, cause):
    with pytest.raises(RequestError, match=cause):
        tiny.generate(PROMPT, max_tokens=0, **options)


def test_watchers_and_the_fake_backend_refuse_gradients(tiny):
    asked = asking([1], function=lambda sites: sites.__setitem__("metric", sites[2][:, 0]))
    with pytest.raises(RequestError, match="gradient_of would make the watched request"):
        tiny.watch(asked["capture"], lossless=True, program=asked["program"])
    with serve_in_thread(backend="fake") as fake, pytest.raises(RequestError, match="gradient_of needs a real model"):
        fake.generate(PROMPT, **asked)
