"""Sparse autoencoders in the server, against SAELens itself."""

import json

import numpy as np
import pytest
import sae_lens
import torch
from safetensors.torch import load_file, save_file

from omni import Capture, Clamp, Client, Features, LaunchError, RequestError, Steer
from omni.pipeline import Pipeline
from tests.e2e.test_sites import PROMPTS, REPLY, assert_like_hooks
from tests.hooked_sites import run_hooked
from tests.http.support import array_in, gateway_for
from tests.model_types import CRAMPED, load_reference, save_tiny_type
from tests.pipeline.support import stage
from tests.servers import serve_in_thread

SITE, COUNT = "mlp_out.1", 96
KINDS = {
    "standard": ("Standard", {}),
    "unshifted": ("Standard", {"apply_b_dec_to_input": False}),
    "jumprelu": ("JumpReLU", {}),
    "topk": ("TopK", {"k": 6}),
    "rescaled": ("TopK", {"k": 6, "rescale_acts_by_decoder_norm": True}),
    "gated": ("Gated", {}),
}


@pytest.fixture(scope="module")
def saes(tmp_path_factory):
    torch.manual_seed(0)
    saes = {}
    for name, (kind, options) in KINDS.items():
        sae = getattr(sae_lens, f"{kind}SAE")(getattr(sae_lens, f"{kind}SAEConfig")(64, COUNT, **options))
        for parameter in sae.requires_grad_(False).parameters():
            parameter.normal_(std=0.3)
        sae.folder = tmp_path_factory.mktemp(name)
        sae.save_model(sae.folder)
        saes[name] = sae
    return saes


@pytest.fixture(scope="module")
def served(tiny_llama, saes):
    folders = [f"{name}={sae.folder}" for name, sae in saes.items()]
    with serve_in_thread(model=str(tiny_llama), features=folders, allow_load=True, **CRAMPED) as client:
        yield client, load_reference(tiny_llama)


def dense(rows):
    ids, values = np.split(rows, 2, axis=1)
    features = np.zeros((len(rows), COUNT), np.float32)
    np.put_along_axis(features, ids.astype(int), values, axis=1)
    return features


@pytest.mark.parametrize("name", KINDS)
def test_features_equal_saelens_own(served, saes, name):
    client, model = served
    results = list(client.map(PROMPTS, capture=Capture(SITE, features=name, top_k=COUNT), **REPLY))
    for result in results:
        rows = run_hooked(model, result.prompt_token_ids + result.token_ids[:-1])[0][SITE]
        expected = saes[name].encode(torch.from_numpy(rows))
        assert 0 < (expected > 0).float().mean() < 1
        np.testing.assert_allclose(dense(result.hidden[SITE]), expected, atol=1e-3)
    strongest = client.generate(PROMPTS[0], capture=Capture(SITE, features=name), **REPLY).hidden[SITE]
    np.testing.assert_allclose(strongest[:, 32:], results[0].hidden[SITE][:, COUNT : COUNT + 32], atol=1e-3)


@pytest.mark.parametrize("name", ["standard", "jumprelu", "rescaled"])
def test_a_clamp_equals_the_same_edit_by_hooks(served, saes, name):
    (client, model), sae = served, saes[name]

    def edit(rows):
        rows = rows + 0.5
        features = sae.encode(rows)
        clamped = features.clone()
        clamped[:, 7], clamped[:, 20] = 8, 0
        return rows + sae.decode(clamped) - sae.decode(features)

    steers = [Steer(SITE, np.full(64, 0.5)), Clamp(SITE, features=name, values={np.int64(7): 8.0, 20: 0})]
    items = [*({"prompt": prompt, "steer": steers} for prompt in PROMPTS[:3]), PROMPTS[0]]
    *clamped, plain = client.map(items, capture=Capture([SITE, "resid_post.3"]), **REPLY)
    for result in clamped:
        assert_like_hooks(result, model, {SITE: edit})
    assert_like_hooks(plain, model)


def test_http_reads_and_clamps_features(served):
    client, _ = served
    options = {"capture": {"layers": [2], "features": "topk", "top_k": 4}, "max_tokens": 2, "temperature": 0}
    expected = client.generate(PROMPTS[0], steer=Clamp(1, "topk", {3: 5.0}), **options).hidden[2]
    with gateway_for(client) as http:
        body = options | {"prompt": PROMPTS[0], "steer": [{"layer": 1, "features": "topk", "values": {"3": 5}}]}
        rows = array_in(http.post("/v1/completions", **body)["choices"][0]["hidden_states"]["layers"]["2"])
    np.testing.assert_allclose(rows, expected, atol=1e-3)


def test_loading_again_under_one_name_leaves_no_stale_cache_and_spares_running_requests(served):
    client, _ = served
    rng, rows = np.random.default_rng(0), []
    options = {"capture": Capture(3, features="mine"), "steer": Clamp(1, "mine", {0: 9})}
    for salt in None, None, "cold":
        if salt is None:
            client.load("mine", Features(rng.normal(size=(64, 40)), threshold=0.5, decoder=rng.normal(size=(40, 64))))
        rows.append(client.generate(PROMPTS[5], max_tokens=0, cache_salt=salt, **options).hidden[3])
    np.testing.assert_allclose(rows[1][:, 32:], rows[2][:, 32:], rtol=1e-3, atol=1e-3)
    assert not np.allclose(rows[0], rows[1], atol=0.1)
    with client.stream(PROMPTS[0], max_tokens=100, ignore_eos=True, **options) as stream:
        next(stream)
        client.unload("mine")
        assert list(stream)[-1].finish_reason == "length"
    with pytest.raises(RequestError, match="no features named 'mine'"):
        client.generate([1], **options)


def test_every_replica_gets_what_is_loaded(served, tiny_llama):
    with (
        serve_in_thread(model=str(tiny_llama), device="cpu", allow_load=True) as other,
        Client([served[0].address, other.address]) as both,
    ):
        both.load("everywhere", Features(np.eye(64)))
        for client in served[0], other:
            assert client.generate([1], max_tokens=0, capture=Capture(1, features="everywhere")).hidden[1].any()


def test_refusals(served, tiny):
    client, _ = served
    client.load("bare", Features(np.ones((64, 8))))
    for words, call in {
        "--allow-load": lambda: tiny.load("a", Features(np.eye(64))),
        r"bias has shape \[3\]": lambda: client.load("a", Features(np.eye(64), np.ones(3))),
        "encoder holds NaN": lambda: client.load("a", Features(np.full((64, 2), np.nan))),
        "no features, adapter or program named 'a'": lambda: client.unload("a"),
        "read 64 columns, and got 32": lambda: client.generate([1], capture=Capture("k.1", features="topk")),
        "top_k is 32, and 'bare' has 8": lambda: client.generate([1], capture=Capture(1, features="bare")),
        "pool": lambda: client.generate([1], capture=Capture(1, features="topk", pool="mean")),
        "loaded with none": lambda: client.generate([1], steer=Clamp(1, "bare", {0: 1})),
        "no feature 96": lambda: client.generate([1], steer=Clamp(1, "topk", {96: 1})),
        "NaN": lambda: client.generate([1], steer=Clamp(1, "topk", {1: np.nan})),
    }.items():
        with pytest.raises(RequestError, match=words):
            call()


def test_a_config_from_before_saelens_6_is_read_as_saelens_reads_it(saes, tmp_path):
    (tmp_path / "sae_weights.safetensors").symlink_to(saes["topk"].folder / "sae_weights.safetensors")
    old = {"architecture": "standard", "d_in": 64, "d_sae": COUNT, "dtype": "float32", "device": "cpu"}
    old |= {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 6}, "normalize_activations": "none"}
    (tmp_path / "cfg.json").write_text(json.dumps(old))
    assert Features.from_saelens(tmp_path).top_k == sae_lens.SAE.load_from_disk(tmp_path).cfg.k == 6
    (tmp_path / "cfg.json").write_text(json.dumps(old | {"normalize_activations": "layer_norm"}))
    with pytest.raises(ValueError, match="layer_norm"):
        Features.from_saelens(tmp_path)


def resaved(sae, folder, metadata=(), tensors=(), **keys):
    config = json.loads((sae.folder / "cfg.json").read_text())
    (folder / "cfg.json").write_text(json.dumps(config | keys | {"metadata": config["metadata"] | dict(metadata)}))
    save_file(load_file(sae.folder / "sae_weights.safetensors") | dict(tensors), folder / "sae_weights.safetensors")
    return folder


def features_at(client, site, **options):
    capture = Capture(site, features="placed", top_k=2, **options)
    return client.generate(PROMPTS[0], max_tokens=0, capture=capture).hidden[site]


@pytest.mark.parametrize(
    ("hook", "own_sites", "other_site"),
    [
        ("blocks.3.hook_resid_pre", [3, "resid_post.2", "blocks.3.hook_resid_pre"], 4),
        ("blocks.1.hook_mlp_out", ["mlp_out.1", "mlp_out_post.1"], "attn_out.1"),
        ("model.layers.2", [3], 2),
        ("blocks.1.ln2.hook_normalized", [], "mlp_in.1"),
    ],
)
def test_an_autoencoder_is_refused_away_from_its_site_unless_that_is_overridden(
    served, saes, hook, own_sites, other_site, tmp_path
):
    client, folder = served[0], resaved(saes["standard"], tmp_path, {"hook_name": hook})
    client.load("placed", Features.from_saelens(folder))
    for site in own_sites:
        assert features_at(client, site).any()
        assert client.generate([1], max_tokens=1, steer=Clamp(site, "placed", {0: 1})).token_ids
    for options in (
        {"capture": Capture([*own_sites[:1], other_site], features="placed")},
        {"steer": Clamp(other_site, "placed", {0: 1})},
    ):
        with pytest.raises(RequestError, match=f"are for '{hook}'.*site="):
            client.generate([1], **options)
    client.load("placed", Features.from_saelens(folder, site=other_site))
    assert features_at(client, other_site).any()


def test_an_autoencoder_of_one_head_is_refused_at_another(served, tmp_path):
    metadata = sae_lens.saes.sae.SAEMetadata(hook_name="blocks.1.attn.hook_z", hook_head_index=2)
    sae_lens.StandardSAE(sae_lens.StandardSAEConfig(16, COUNT, metadata=metadata)).save_model(tmp_path)
    served[0].load("placed", Features.from_saelens(tmp_path))
    assert features_at(served[0], "z.1", heads=[2]).any()
    with pytest.raises(RequestError, match=r"heads=\[2\], and not for other heads"):
        features_at(served[0], "z.1", heads=[1])


def test_a_branch_is_not_taken_for_what_a_norm_makes_of_it(saes, tmp_path):
    folder = resaved(saes["standard"], tmp_path, {"hook_name": "blocks.1.hook_mlp_out"})
    model = save_tiny_type("gemma2", tmp_path / "gemma2", hidden_size=64)
    with serve_in_thread(model=str(model), features=[f"placed={folder}"], **CRAMPED) as client:
        assert features_at(client, "mlp_out_post.1").any()
        with pytest.raises(RequestError, match=r"which is 'mlp_out_post\.1' here"):
            features_at(client, "mlp_out.1")


@pytest.mark.parametrize(
    ("name", "hook", "is_old", "is_centered"),
    [
        ("standard", "blocks.1.hook_resid_pre", False, True),
        ("gated", "blocks.1.hook_mlp_out", False, True),
        ("standard", "blocks.1.attn.hook_z", False, False),
        ("standard", "blocks.1.hook_resid_pre", True, True),
    ],
)
def test_an_autoencoder_trained_on_a_centered_stream_centers_its_rows(
    served, saes, name, hook, is_old, is_centered, tmp_path
):
    (client, _), options = served, {"center_writing_weights": True, "fold_ln": True}
    metadata = {"model_name": "gpt2-small", "hook_name": hook, "model_from_pretrained_kwargs": options}
    resaved(saes[name], tmp_path, metadata)
    if is_old:
        old = {"model_name": "gpt2-small", "hook_point": hook, "d_in": 64, "d_sae": COUNT, "lr": 1e-3}
        (tmp_path / "cfg.json").write_text(json.dumps(old))
    client.load("placed", Features.from_saelens(tmp_path))
    rows = torch.tensor(client.generate(PROMPTS[0], max_tokens=0, capture=Capture(hook)).hidden[hook])
    result = client.generate(PROMPTS[0], max_tokens=0, capture=Capture(hook, features="placed", top_k=COUNT))
    expected = saes[name].encode(rows - is_centered * rows.mean(dim=1, keepdim=True))
    np.testing.assert_allclose(dense(result.hidden[hook]), expected, atol=1e-3)


def trained_with(hook="blocks.1.hook_resid_pre", model="gpt2", **options):
    return {"metadata": {"hook_name": hook, "model_name": model, "model_from_pretrained_kwargs": options}}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"normalize_activations": "expected_average_only_in"}, "need a factor"),
        ({"normalize_activations": True}, "need a factor"),
        ({"normalize_activations": "covariance_whitening"}, "covariance_whitening"),
        ({"architecture": "abstopk"}, "signed TopK"),
        ({"activation_fn": "topk", "activation_fn_kwargs": {"k": 6, "signed": True}}, "signed TopK"),
        ({"activation_fn": "topk", "activation_fn_kwargs": {"k": 6, "postact_fn": "tanh"}}, "postact_fn"),
        ({"architecture": "matching_pursuit"}, "it is a matching_pursuit"),
        ({"input_gain": 2}, "sets input_gain"),
        ({"d_sae": 97}, "d_sae"),
        ({"tensors": {"W_skip": torch.eye(64)}}, "tensor W_skip"),
        ({"tensors": {"threshold": torch.ones(COUNT)}}, "tensor threshold"),
        (trained_with(model="my-model", center_writing_weights=True), "center_writing_weights"),
        (trained_with("blocks.1.attn.hook_z", fold_value_biases=True), "fold_value_biases"),
        (trained_with(first_n_layers=1), "first_n_layers"),
    ],
)
def test_a_setting_or_tensor_that_is_not_followed_is_refused_by_name(saes, changes, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        Features.from_saelens(resaved(saes["topk"], tmp_path, **changes))


@pytest.mark.parametrize("hook", ["blocks.1.attn.hook_z", "blocks.1.attn.hook_v"])
def test_an_old_config_implies_that_the_biases_of_values_were_folded_away(saes, hook, tmp_path):
    old = {"model_name": "gpt2-small", "hook_point": hook}
    (resaved(saes["topk"], tmp_path) / "cfg.json").write_text(json.dumps(old))
    with pytest.raises(ValueError, match="trained with fold_value_biases"):
        Features.from_saelens(tmp_path)
    old["model_from_pretrained_kwargs"] = {"fold_value_biases": False, "low_cpu_mem_usage": True}
    (tmp_path / "cfg.json").write_text(json.dumps(old))
    assert Features.from_saelens(tmp_path).site == hook


@pytest.mark.parametrize("kind", ["Standard", "JumpReLU", "TopK", "Gated", "BatchTopK"])
def test_what_a_training_run_saves_is_read(kind, tmp_path):
    config = getattr(sae_lens, f"{kind}TrainingSAEConfig")(64, 128)
    sae = getattr(sae_lens, f"{kind}TrainingSAE")(config)
    for save in [sae.save_inference_model] + [sae.save_model] * (kind != "BatchTopK"):
        save(tmp_path)
        assert Features.from_saelens(tmp_path).encoder.shape == (64, 128)


@pytest.mark.parametrize(("flag", "words"), [("nameless", "NAME=FOLDER"), ("a=/no/such/folder", "cfg.json")])
def test_a_bad_flag_fails_before_the_model_loads(flag, words):
    with pytest.raises(LaunchError, match=words), serve_in_thread(model="/no/such/model", features=[flag]):
        pass


def test_a_pipeline_loads_into_each_of_its_models(tiny_llama):
    with (
        serve_in_thread(model=str(tiny_llama), device="cpu", allow_load=True) as first,
        serve_in_thread(model=str(tiny_llama), device="cpu", allow_load=True) as second,
        Pipeline(
            [stage("a", "Generate", address=first.address), stage("b", "Generate", address=second.address)]
        ) as pipeline,
    ):
        pipeline.load("all", Features(np.eye(64)))
        result = pipeline.generate("Hi", max_tokens=1, capture=Capture("mlp_out.1", features="all", top_k=2))
    assert result.hidden["mlp_out.1"].shape == (2, 4)
