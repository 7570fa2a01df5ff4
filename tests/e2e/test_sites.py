"""Every site of each shape of block, read and edited, against hooks on transformers' own modules."""

import random

import numpy as np
import pytest
import torch

from omni import Capture, Lora, RequestError, Steer
from omni.program.sites import split_site
from tests.hooked_sites import run_hooked
from tests.model_types import CRAMPED, check_sites, check_updates, load_reference, save_tiny_type
from tests.servers import map_until_preempted, serve_in_thread, wait_until_idle
from tests.tiny_models import assert_rows_match

SERVERS = [
    ("qwen3", "tuned"),
    ("qwen3", "plain"),
    ("gemma2", "batched"),
    ("gemma3_text", "batched"),
    ("gpt2", "batched"),
    ("gpt_neox", "batched"),
    ("olmo2", "batched"),
    ("qwen3_moe", "batched"),
    ("qwen3_5_text", "batched"),
]
_rng = random.Random(0)
SHARED = _rng.choices(range(3, 250), k=35)
PROMPTS = [SHARED + _rng.choices(range(3, 250), k=count) for count in (1, 4, 9, 12, 14, 27)]
REPLY = {"max_tokens": 20, "ignore_eos": True}


@pytest.fixture(scope="module", params=SERVERS, ids="-".join)
def served(request, tmp_path_factory):
    model_type, implementation = request.param
    folder = save_tiny_type(model_type, tmp_path_factory.mktemp(model_type))
    # A row with many sites counts as several, so these steps still cut every prompt.
    settings = CRAMPED | {"max_num_batched_tokens": 96, "implementation": implementation}
    with serve_in_thread(model=str(folder), **settings) as client:
        yield client, load_reference(folder)
        wait_until_idle(client)


def named_sites(client):
    return [site for site in client.info().sites if split_site(site)]


def assert_like_hooks(result, model, edits=None, paths=()):
    expected, logits = run_hooked(model, result.prompt_token_ids + result.token_ids[:-1], edits, paths)
    for site, rows in result.hidden.items():
        assert_rows_match(rows, expected[site][result.positions])
    assert result.token_ids == logits[len(result.prompt_token_ids) - 1 :].argmax(dim=1).tolist()


def test_every_site_under_chunking_prefix_hits_and_preemption(served):
    client, model = served
    sites = named_sites(client)
    assert set(sites) == set(filter(split_site, run_hooked(model, SHARED)[0]))
    for block in range(client.info().num_layers):
        before, own = client.stats(), [site for site in sites if split_site(site)[1] == block]
        for result in map_until_preempted(client, PROMPTS, capture=Capture(own), cache_salt=str(block), **REPLY):
            assert [rows.shape[1] for rows in result.hidden.values()] == [client.info().sites[site] for site in own]
            assert result.positions.tolist() == list(range(len(result.prompt_token_ids) + 19))
            assert_like_hooks(result, model)
        after = client.stats()
        assert after.preemptions > before.preemptions and after.cached_tokens > before.cached_tokens


def test_an_edit_at_each_kind_of_site_equals_the_same_by_hooks(served):
    client, model = served
    sites, rng = named_sites(client), np.random.default_rng(0)
    chosen = {split_site(site)[0]: site for site in sites if not site.startswith("router_logits")}.values()
    vectors = {site: rng.normal(size=client.info().sites[site]).astype(np.float32) for site in chosen}
    items = [
        {"prompt": PROMPTS[1], "steer": Steer(site, vector, positions=[3, 20, 36])} for site, vector in vectors.items()
    ]
    results = iter(list(client.map([*items, PROMPTS[1]], capture=Capture(sites), max_tokens=3, ignore_eos=True)))
    for site, vector in vectors.items():
        shift = torch.zeros(len(PROMPTS[1]) + 2, len(vector))
        shift[[3, 20, 36]] = torch.from_numpy(vector)
        result = next(results)
        kind, block = split_site(site)
        if kind.startswith("resid"):  # a block's output and the next one's input are one site to us, and two to hooks
            result.hidden.pop(f"resid_post.{block - 1}", None)
        assert_like_hooks(result, model, {site: shift.add})
    assert_like_hooks(next(results), model)


def test_a_head_ablation_and_an_mlp_patch(served):
    client, model = served
    info, sites = client.info(), named_sites(client)
    z, mlp = (next(site for site in sites if site.startswith(kind)) for kind in ("z.", "mlp_out."))
    size = info.sites[z] // info.heads[z]
    source = client.generate(PROMPTS[5][::-1], max_tokens=0, capture=Capture([mlp], [5, 30]))

    def ablate(rows):
        rows[:, 2 * size : 3 * size] = 0
        return rows

    def patch(rows):
        rows[[5, 30]] = torch.from_numpy(source.hidden[mlp])
        return rows

    steers = [Steer(z, np.zeros(size), mode="replace", heads=[2]), Steer.patch(source, mlp)]
    for result in list(client.map(PROMPTS[:3], steer=steers, capture=Capture([z, mlp, sites[-1]]), **REPLY)):
        assert_like_hooks(result, model, {z: ablate, mlp: patch})


def test_attention_weights_equal_transformers_eager_ones(served):
    client, model = served
    blocks = [split_site(site)[1] for site in named_sites(client) if site.startswith("q.")]
    weights = client.attention(PROMPTS[2], blocks, max_tokens=3, ignore_eos=True)
    token_ids = PROMPTS[2] + client.generate(PROMPTS[2], max_tokens=3, ignore_eos=True).token_ids
    with torch.no_grad():
        expected = model(torch.tensor([token_ids]), output_attentions=True).attentions
    assert list(weights) == blocks
    for own, other in zip(weights.values(), [each for each in expected if each is not None], strict=True):
        np.testing.assert_allclose(own, other[0], atol=1e-4, strict=True)


@pytest.mark.native("SGLang fuses its modules, so their paths are no sites")
def test_a_module_is_read_and_edited_by_its_path(served):
    client, model = served
    mlp = next(path for path, _ in model.named_modules() if path.endswith(".1.mlp"))
    paths = [mlp, next(path for path, _ in model.named_modules() if path.startswith(f"{mlp}."))]
    if client.info().implementation == "tuned":
        with pytest.raises(RequestError, match="--implementation batched"):
            client.generate([1, 2], capture=Capture(paths))
        return
    steer = Steer(mlp, np.ones(client.info().sites[mlp]))
    for result in list(client.map(PROMPTS[:2], steer=steer, capture=Capture(paths), **REPLY)):
        assert_like_hooks(result, model, {mlp: lambda rows: rows + 1}, paths)


def test_edited_router_logits_choose_the_experts(serve, tmp_path):
    folder = save_tiny_type("qwen3_moe", tmp_path, norm_topk_prob=True)
    with serve(model=str(folder), device="cpu") as client:
        logits = np.full(client.info().sites["router_logits.1"], -50)
        logits[3] = 0
        steer, capture = Steer("router_logits.1", logits, mode="replace"), Capture(["mlp_in.1", "mlp_out.1"])
        hidden = client.generate(SHARED, max_tokens=0, steer=steer, capture=capture).hidden
    only_third = torch.full((len(SHARED), 1), 3), torch.ones(len(SHARED), 1)
    with torch.no_grad():
        expected = load_reference(folder).model.layers[1].mlp.experts(torch.from_numpy(hidden["mlp_in.1"]), *only_third)
    assert_rows_match(hidden["mlp_out.1"], expected)


@pytest.mark.native("SGLang has no such model, or none that runs on a CPU")
def test_a_branch_that_holds_the_stream_itself_is_not_offered(tmp_path):
    """Bloom adds the stream inside its attention and its MLP, so their outputs are not what they add."""
    with serve_in_thread(model=str(save_tiny_type("bloom", tmp_path)), device="cpu") as client:
        assert {split_site(site)[0] for site in named_sites(client)} == {"resid_pre", "resid_post"}
        with pytest.raises(RequestError, match="found and verified in that block are resid_p"):
            client.generate([1, 2], capture=Capture("attn_out.1"))
        with pytest.raises(RequestError, match="no attention weights"):
            client.attention([1, 2], [1])


@pytest.mark.parametrize(
    ("name", "sites"),
    [
        ("lfm2", ["attn_out.0", "mlp_in.0", "mlp_act.0", "mlp_out.0"]),
        ("lfm2_moe", ["attn_out.2", "mlp_out.2", "router_logits.2"]),
        ("gemma4_text:shared-kv", ["q.3", "z.3", "attn_out.3", "mlp_in.3", "mlp_out.3"]),
        ("gemma4_unified_text:shared-kv", ["q.2", "z.2", "attn_out.2", "mlp_act.2"]),
        ("jetmoe", ["router_logits.1"]),
    ],
)
@pytest.mark.native("SGLang has no such model, or none that runs on a CPU")
def test_a_part_that_behaves_like_another_is_not_taken_for_it(tmp_path, name, sites):
    """A gated convolution ignores signs, attention on shared keys reads one row, and attention may have a router."""
    with serve_in_thread(model=str(save_tiny_type(name, tmp_path)), device="cpu") as client:
        assert client.info().implementation == "batched" and client.info().sites.keys() >= set(sites)
        check_sites(client, load_reference(tmp_path), PROMPTS[0])


@pytest.mark.parametrize(
    ("name", "served", "refused"),
    [
        ("gpt2", ["hook_embed", "blocks.1.attn.hook_q", "blocks.1.attn.hook_k", "blocks.1.mlp.hook_pre"], []),
        ("opt", ["hook_embed", "blocks.1.attn.hook_k", "blocks.1.mlp.hook_pre"], ["blocks.1.attn.hook_q"]),  # scaled
        ("smollm3", ["hook_embed", "blocks.3.attn.hook_q", "blocks.2.mlp.hook_pre"], ["blocks.2.attn.hook_q"]),
        ("granite:multipliers", ["blocks.0.mlp.hook_pre"], ["hook_embed", "blocks.0.attn.hook_k"]),
    ],
)
@pytest.mark.native("SGLang fuses its modules, so their paths are no sites")
def test_a_transformer_lens_hook_is_served_where_it_has_an_exact_equal(tmp_path, name, served, refused):
    folder = save_tiny_type(name, tmp_path, **{"no_rope_layers": [1, 1, 1, 0]} if name == "smollm3" else {})
    with serve_in_thread(model=str(folder), device="cpu") as client:
        assert client.info().aliases.keys() >= set(served)
        check_sites(client, load_reference(folder), PROMPTS[0])
        for hook in served:
            ones = np.ones(client.generate(SHARED, max_tokens=0, capture=Capture(hook)).hidden[hook].shape[1])
            steer = Steer(hook, ones, mode="replace")
            assert (client.generate(SHARED, max_tokens=0, steer=steer, capture=Capture(hook)).hidden[hook] == 1).all()
        for hook in refused:
            with pytest.raises(RequestError, match="no exact equal here: the nearest is"):
                client.generate(SHARED, capture=Capture(hook))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("rwkv:8-blocks", {}), ("rwkv", {"num_hidden_layers": 5, "rescale_every": 2}), ("modernbert-decoder", {})],
)
@pytest.mark.native("SGLang has no such model, or none that runs on a CPU")
def test_an_update_equals_a_launch(tmp_path, name, shape):
    """RWKV rescales its weights as it first runs. ModernBERT has weights between its body and its LM head."""
    folder = save_tiny_type(name, tmp_path, **shape)
    with serve_in_thread(model=str(folder), device="cpu", allow_load=True) as client:
        check_updates(client, folder, SHARED)


@pytest.mark.native("SGLang has no such model, or none that runs on a CPU")
def test_a_head_tied_to_a_table_that_the_model_also_reads_takes_an_adapter(tmp_path):
    folder = save_tiny_type("gemma4_text", tmp_path)
    down, up = (np.random.default_rng(0).normal(size=shape).astype(np.float32) / 8 for shape in ((2, 64), (259, 2)))
    with serve_in_thread(model=str(folder), device="cpu", allow_load=True) as client:
        client.load("head", Lora({"lm_head": down}, {"lm_head": up}))
        result = client.generate(SHARED, max_tokens=1, logprobs=5, lora="head")
        check_updates(client, folder, SHARED)
    model = load_reference(folder)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + torch.from_numpy(up @ down))
    expected = run_hooked(model, SHARED)[1][-1].log_softmax(dim=0)[list(result.logprobs[0])]
    np.testing.assert_allclose(list(result.logprobs[0].values()), expected, atol=1e-3)


def test_what_a_scaled_branch_adds_is_scaled(serve, tmp_path):
    folder = save_tiny_type("granite", tmp_path, residual_multiplier=0.25)
    sites = ["resid_pre.1", "attn_out.1", "attn_out_post.1", "resid_mid.1", "mlp_out_post.1", "resid_post.1"]
    with serve(model=str(folder), device="cpu") as client:
        steer = Steer("mlp_out_post.1", np.ones(64), mode="replace")
        before, raw, added, middle, _, after = client.generate(
            SHARED, steer=steer, capture=Capture(sites)
        ).hidden.values()
    assert_rows_match(added, raw / 4)
    assert_rows_match(middle, before + added)
    assert_rows_match(after, middle + 1)


@pytest.mark.native("it has a server of its own")
def test_smollm(smollm):
    """Its prompts take several steps, and all but the first hit the prefix cache."""
    sites, model = named_sites(smollm), load_reference(smollm.info().model)
    start = smollm.tokenize("The quick brown fox jumps over the lazy dog. " * 7)
    before = smollm.stats().cached_tokens
    for ending in [30], [40, 50]:
        assert_like_hooks(smollm.generate(start + ending, max_tokens=3, capture=Capture(sites)), model)
    assert smollm.stats().cached_tokens > before


@pytest.mark.native("SGLang fuses its modules, so their paths are no sites")
def test_no_path_takes_an_edit_that_is_then_lost(tmp_path):
    with serve_in_thread(model=str(save_tiny_type("gpt_oss", tmp_path)), device="cpu") as client:
        assert "model.layers.0.mlp.router" not in client.info().sites and "router_logits.0" in client.info().sites
        steer = Steer("model.layers.3", np.ones(64), mode="replace")
        assert (client.generate(SHARED, max_tokens=1, steer=steer, capture=Capture(4)).hidden[4] == 1).all()
