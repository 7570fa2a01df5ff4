"""Each library's files in a real server, against that library's features of the rows that it would have read."""

import datasets
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from omni import Capture, Features, RequestError, programs
from tests.e2e.test_features import dense
from tests.e2e.test_sites import PROMPTS
from tests.loadables.support import (
    COUNT,
    HOOK_POINTS,
    edit_json,
    save_gemma_scope,
    save_gemma_scope_2,
    save_saelens_transcoder,
    sparsify,
    sparsify_features,
)
from tests.model_types import CRAMPED, load_reference, save_tiny_type
from tests.servers import serve_in_thread

PROMPT = PROMPTS[3]


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """It has a norm on each side of a branch, with weights that tell every nearby site from the right one."""
    folder = tmp_path_factory.mktemp("gemma") / "model"
    save_tiny_type("gemma2", folder, hidden_size=64, num_attention_heads=4, head_dim=16)
    torch.manual_seed(0)
    weights = load_file(folder / "model.safetensors")
    weights |= {name: torch.rand_like(each) for name, each in weights.items() if "layernorm" in name}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with serve_in_thread(model=str(folder), allow_load=True, **CRAMPED) as client:
        yield client, load_reference(folder)


@torch.no_grad()
def rows_at(model, point):
    """A module's path from the base model, and then `.input` or `.output`."""
    path, _, side = point.rpartition(".")
    seen = {}

    def note(_, args, kwargs, output):
        seen["input"] = args[0] if args else kwargs["hidden_states"]
        seen["output"] = output[0] if isinstance(output, tuple) else output

    with model.base_model.get_submodule(path).register_forward_hook(note, with_kwargs=True):
        model(torch.tensor([PROMPT]))
    return seen[side][0]


def assert_serves(client, features, expected):
    client.load("mine", features)
    result = client.generate(PROMPT, max_tokens=0, capture=Capture(features.site, features="mine", top_k=COUNT))
    assert 0 < (expected > 0).float().mean() < 1
    np.testing.assert_allclose(dense(result.hidden[features.site]), expected, atol=1e-3)


@pytest.mark.parametrize(("kind", "written"), [("", "mlp_out.1"), ("Skip", "mlp_act.1"), ("JumpReLU", "mlp_out.1")])
def test_a_saelens_transcoder(gemma, kind, written, tmp_path):
    client, model = gemma
    transcoder = save_saelens_transcoder(tmp_path, kind, client.info().sites[written], {"hook_name_out": written})
    assert_serves(client, Features.from_pretrained(tmp_path), transcoder.encode(rows_at(model, "layers.1.mlp.input")))


@pytest.mark.parametrize(
    ("kind", "folder", "point"),
    [
        ("res", "layer_1/width_16k/average_l0_9", "layers.1.output"),
        ("res", "embedding/width_4k/average_l0_6", "layers.0.input"),
        ("mlp", "layer_1/width_16k/average_l0_9", "layers.1.post_feedforward_layernorm.output"),
        ("att", "layer_1/width_16k/average_l0_9", "layers.1.self_attn.o_proj.input"),
    ],
)
def test_gemma_scope(gemma, kind, folder, point, tmp_path):
    (client, model), repository = gemma, f"google/gemma-scope-2b-pt-{kind}"
    sae = save_gemma_scope(tmp_path, repository, folder)
    assert_serves(client, Features.from_pretrained(tmp_path / repository, folder), sae.encode(rows_at(model, point)))


def test_a_gemma_scope_transcoder_reads_the_mlps_norm_before_its_weight(gemma, tmp_path):
    (client, model), repository = gemma, "google/gemma-scope-2b-pt-transcoders"
    transcoder = save_gemma_scope(tmp_path, repository, folder := "layer_1/width_16k/average_l0_9")
    norm = model.model.layers[1].pre_feedforward_layernorm
    expected = transcoder.encode(norm._norm(rows_at(model, "layers.1.pre_feedforward_layernorm.input")))
    assert_serves(client, features := Features.from_pretrained(tmp_path / repository, folder), expected)
    with pytest.raises(RequestError, match=r"are for 'resid_mid\.1'"):
        client.generate(PROMPT, capture=Capture("mlp_in.1", features="mine"))
    spliced = client.generate(
        PROMPT, max_tokens=0, program=programs.splice(features), capture=Capture("mlp_out_post.1")
    )
    np.testing.assert_allclose(spliced.hidden["mlp_out_post.1"], transcoder.decode(expected), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("kind", HOOK_POINTS)
def test_gemma_scope_2(gemma, kind, tmp_path):
    (client, model), repository = gemma, "google/gemma-scope-2-1b-pt"
    folder = f"{kind}/layer_1_width_16k_l0_big" + "_affine" * (kind == "transcoder")
    sae = save_gemma_scope_2(tmp_path, repository, folder)
    rows = rows_at(model, f"layers.1.{HOOK_POINTS[kind][0]}")
    assert_serves(client, Features.from_pretrained(tmp_path / repository, folder), sae.encode(rows))


def test_an_unknown_hook_point_is_refused_until_its_site_is_given(gemma, tmp_path):
    client, model = gemma
    sae = save_gemma_scope_2(tmp_path, "google/scope", "mlp_out/layer_1_width_16k_l0_big")
    [config] = tmp_path.rglob("config.json")
    edit_json(config, hf_hook_point_in="model.layers.1.mlp.output", hf_hook_point_out="model.layers.1.mlp.output")
    client.load("mine", Features.from_pretrained(config))
    with pytest.raises(RequestError, match=r"are for 'model\.layers\.1\.mlp\.output'"):
        client.generate(PROMPT, capture=Capture("mlp_out_post.1", features="mine"))
    expected = sae.encode(rows_at(model, "layers.1.mlp.output"))
    assert_serves(client, Features.from_pretrained(config, site="mlp_out.1"), expected)


@pytest.mark.parametrize("transcode", [False, True])
def test_what_the_trainer_of_sparsify_saves(gemma, transcode, tmp_path):
    (client, model), modules = gemma, ["layers.0", "layers.1.mlp"]
    coders = sparsify.SaeConfig(num_latents=COUNT, k=6, transcode=transcode, skip_connection=transcode)
    run = sparsify.TrainConfig(coders, batch_size=2, hookpoints=modules, log_to_wandb=False, save_dir=str(tmp_path))
    data = datasets.Dataset.from_dict({"input_ids": [PROMPT] * 4}).with_format("torch")
    sparsify.Trainer(run, data, model.base_model).fit()
    for module in modules:
        coder = sparsify.SparseCoder.load_from_disk(tmp_path / "unnamed" / module).requires_grad_(False)
        features = Features.from_pretrained(tmp_path / "unnamed", module)
        rows = rows_at(model, f"{module}.{'input' if transcode else 'output'}")
        assert_serves(client, features, sparsify_features(coder, rows))
        written = features.output_site or features.site
        result = client.generate(PROMPT, max_tokens=0, capture=Capture(written))
        np.testing.assert_allclose(result.hidden[written], rows_at(model, f"{module}.output"), atol=1e-3)
