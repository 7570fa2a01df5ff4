"""Each format of `Features.from_pretrained`, against its own library's features and output."""

import json

import numpy as np
import pytest
import sae_lens
import torch
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

from omni import Features
from omni.program.sites import own_name
from tests.loadables.support import (
    COUNT,
    ROWS,
    WIDTH,
    assert_gives,
    edit_json,
    edit_tensors,
    gemma_arrays,
    randomized,
    save_gemma_scope,
    save_gemma_scope_2,
    save_saelens_transcoder,
    save_sparsify,
    sparsify,
    sparsify_features,
)

SECOND = "google/gemma-scope-2-1b-pt"
AFFINE = "transcoder/layer_1_width_16k_l0_big_affine"


def sites(features):
    return features.site, features.output_site


@pytest.mark.parametrize("output_width", [WIDTH, 40])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("", "Skip", "JumpReLU", "JumpReLUSkip")),
        ("TopK", {"k": 6}),
        ("TopKSkip", {"k": 6, "rescale_acts_by_decoder_norm": True}),
    ],
)
def test_a_saelens_transcoder_gives_its_own_features_and_output(kind, options, output_width, tmp_path):
    transcoder = save_saelens_transcoder(tmp_path, kind, output_width, **options)
    for features in Features.from_pretrained(tmp_path), Features.from_saelens(tmp_path):
        assert_gives(features, transcoder.encode(ROWS), transcoder(ROWS))
        assert sites(features) == ("blocks.1.mlp.hook_in", "blocks.1.hook_mlp_out")


@pytest.mark.parametrize("kind", ["Standard", "JumpReLU", "Gated"])
def test_a_saelens_autoencoder_gives_its_own_output_and_has_no_output_site(kind, tmp_path):
    sae = randomized(getattr(sae_lens, f"{kind}SAE")(getattr(sae_lens, f"{kind}SAEConfig")(WIDTH, COUNT)))
    sae.save_model(tmp_path)
    assert_gives(features := Features.from_pretrained(tmp_path), sae.encode(ROWS), sae(ROWS))
    assert features.output_site is features.skip is None


def test_a_skip_connection_reads_centered_rows_as_its_encoder_does(tmp_path):
    metadata = {"model_name": "gpt2-small", "model_from_pretrained_kwargs": {"center_writing_weights": True}}
    transcoder = save_saelens_transcoder(tmp_path, metadata=metadata | {"hook_name": "blocks.1.hook_resid_mid"})
    centered = ROWS - ROWS.mean(dim=1, keepdim=True)
    assert_gives(Features.from_pretrained(tmp_path), transcoder.encode(centered), transcoder(centered))


def test_a_transcoder_never_passes_for_an_autoencoder(tmp_path):
    save_saelens_transcoder(tmp_path / "a", metadata={"hook_name": None, "hook_name_out": None})
    save_sparsify(tmp_path / "b", transcode=True)
    (tmp_path / "gemma-scope-2b-pt-transcoders").mkdir()
    np.savez(tmp_path / "gemma-scope-2b-pt-transcoders/params.npz", **gemma_arrays())
    for folder in tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"it is a transcoder.*output_site"):
            Features.from_pretrained(folder, site="mlp_in.1")
        assert sites(Features.from_pretrained(folder, site=1, output_site=2)) == (1, 2)


@pytest.mark.parametrize(
    ("metadata", "keys", "words"),
    [
        ({"hook_head_index_out": 1}, {}, "hook_head_index_out"),
        ({"model_from_pretrained_kwargs": {"fold_ln": True}}, {}, "fold_ln"),
        (
            {"hook_name_out": "blocks.1.attn.hook_z", "model_from_pretrained_kwargs": {"fold_value_biases": True}},
            {},
            "fold_value_biases.*hook_z",
        ),
        ({}, {"apply_b_dec_to_input": True}, "apply_b_dec_to_input"),
        ({}, {"normalize_activations": "expected_average_only_in"}, "can't be folded"),
        ({}, {"output_gain": 2}, "sets output_gain"),
        ({}, {"architecture": "transcoder"}, "tensor W_skip"),
        ({}, {"architecture": "jumprelu_skip_transcoder"}, "no 'threshold'"),
        ({}, {"d_out": 40}, "W_dec has shape"),
    ],
)
def test_what_is_not_followed_in_a_saelens_transcoder_is_refused_by_name(metadata, keys, words, tmp_path):
    save_saelens_transcoder(tmp_path, metadata=metadata)
    edit_json(tmp_path / "cfg.json", **keys)
    with pytest.raises(ValueError, match=words):
        Features.from_pretrained(tmp_path)


def test_what_saelens_lists_for_a_release_outside_its_files_is_followed(tmp_path):
    sae = randomized(sae_lens.StandardSAE(sae_lens.StandardSAEConfig(WIDTH, COUNT)))
    sae.cfg.metadata.model_name, sae.cfg.metadata.hook_name = "gpt2-small", "blocks.1.hook_resid_pre"
    releases = [each for each in get_pretrained_saes_directory().values() if each.conversion_func is None]
    changed = [each for each in releases if set(each.config_overrides or ()) - {"dataset_path"}]
    assert changed
    for release in changed:
        sae.save_model(folder := tmp_path / f"models--{release.repo_id.replace('/', '--')}/snapshots/abc/any")
        if scaling := release.config_overrides.get("normalize_activations"):
            with pytest.raises(ValueError, match=scaling):
                Features.from_pretrained(folder)
        else:
            assert release.config_overrides["model_from_pretrained_kwargs"] == {"center_writing_weights": True}
            centered = ROWS - ROWS.mean(dim=1, keepdim=True)
            assert_gives(Features.from_pretrained(folder), sae.encode(centered), sae(centered))


@pytest.mark.parametrize("kind", ["res", "mlp", "att", "transcoders"])
def test_gemma_scope_gives_the_features_output_and_sites_of_saelens(kind, tmp_path):
    repository, folder = f"google/gemma-scope-2b-pt-{kind}", "layer_12/width_16k/average_l0_82"
    sae = save_gemma_scope(tmp_path, repository, folder)
    features = Features.from_pretrained(tmp_path / repository, folder)
    hook, hook_out = sae.cfg.metadata.hook_name, sae.cfg.metadata.hook_name_out
    is_normalized = hook == "blocks.12.ln2.hook_normalized"
    rows = torch.rms_norm(ROWS, ROWS.shape[1:], eps=1e-6) if is_normalized else ROWS
    assert_gives(features, sae.encode(rows), sae(rows))
    assert sites(features) == ("resid_mid.12" if is_normalized else own_name(hook), hook_out and own_name(hook_out))


def test_gemma_scope_for_embeddings_takes_them_scaled(tmp_path):
    repository, folder = "google/gemma-scope-2b-pt-res", "embedding/width_4k/average_l0_6"
    sae = save_gemma_scope(tmp_path, repository, folder)
    assert_gives(features := Features.from_pretrained(tmp_path / repository / folder), sae.encode(ROWS), sae(ROWS))
    assert sites(features) == (0, None)


@pytest.mark.parametrize(
    "path", ["mine.npz", "layer_3/width_16k/average_l0_9/params.npz", "gemma-scope-2b-pt-res/old/layer_3/params.npz"]
)
def test_an_npz_away_from_its_published_path_has_no_site(path, tmp_path):
    (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(tmp_path / path, **gemma_arrays("w_enc", "w_dec"), scaling_factor=np.ones(COUNT))
    assert sites(Features.from_pretrained(tmp_path / path)) == (None, None)
    assert Features.from_pretrained(tmp_path / path, site=4).site == 4


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"b_enc": np.array([{}])}, "isn't an npz of plain arrays"),
        ({"b_enc": np.ones(COUNT, int)}, "b_enc has the type int"),
        ({"b_enc": np.ones(1)}, r"b_enc has shape \[1\]"),
        ({"W_enc": np.ones(3)}, "must be a matrix"),
        ({"W_skip": np.eye(WIDTH)}, "tensor W_skip"),
        ({"scaling_factor": np.full(COUNT, 2.0)}, "scaling_factor"),
        ({"threshold": np.full(COUNT, np.nan)}, "threshold holds NaN"),
    ],
)
def test_what_is_not_followed_in_an_npz_is_refused_by_name(arrays, words, tmp_path):
    np.savez(tmp_path / "params.npz", **gemma_arrays() | arrays)
    with pytest.raises(ValueError, match=words):
        Features.from_pretrained(tmp_path)


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize(
    "folder",
    [f"{kind}/layer_1_width_16k_l0_big" for kind in ("resid_post_all", "mlp_out", "attn_out", "transcoder")] + [AFFINE],
)
def test_gemma_scope_2_gives_the_features_output_and_sites_of_saelens(folder, has_config, tmp_path):
    sae = save_gemma_scope_2(tmp_path, SECOND, folder, has_config)
    features = Features.from_pretrained(tmp_path / SECOND, folder)
    assert_gives(features, sae.encode(ROWS), sae(ROWS))
    hooks = sae.cfg.metadata.hook_name, sae.cfg.metadata.hook_name_out
    assert sites(features) == tuple(hook and own_name(hook) for hook in hooks)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"type": "clt", "num_layers": 26}, "its type is clt"),
        ({"type": "sae"}, "yet it reads"),
        ({"architecture": "topk"}, "architecture is topk"),
        ({"input_scale": 2}, "sets input_scale"),
        ({"affine_connection": False}, "tensor affine_skip_connection"),
        ({"width": 16384}, "width 16384"),
        ({"without": ["hf_hook_point_in"]}, "hf_hook_point_in"),
    ],
)
def test_what_is_not_followed_in_gemma_scope_2_is_refused_by_name(keys, words, tmp_path):
    save_gemma_scope_2(tmp_path, SECOND, AFFINE)
    edit_json(tmp_path / SECOND / AFFINE / "config.json", **keys)
    with pytest.raises(ValueError, match=words):
        Features.from_pretrained(tmp_path / SECOND, AFFINE)


@pytest.mark.parametrize("transcode", [False, True])
@pytest.mark.parametrize("options", [{}, {"skip_connection": True}, {"num_latents": 0, "expansion_factor": 2}])
def test_sparsify_gives_its_own_features_and_output(options, transcode, tmp_path):
    coder = save_sparsify(tmp_path / "layers.2.mlp", transcode=transcode, **options)
    features = Features.from_pretrained(tmp_path, "layers.2.mlp")
    assert_gives(features, sparsify_features(coder, ROWS), coder(ROWS).sae_out)
    assert sites(features) == (("mlp_in.2", "mlp_out.2") if transcode else ("mlp_out.2", None))


def test_sparsify_in_bfloat16_and_without_a_decoder_is_read(tmp_path):
    coder = sparsify.SparseCoder(WIDTH, sparsify.SaeConfig(), dtype=torch.bfloat16, decoder=False)
    coder.save_to_disk(tmp_path)
    features = Features.from_pretrained(tmp_path)
    assert features.decoder is None
    np.testing.assert_array_equal(features.encoder, coder.encoder.weight.detach().float().T)


@pytest.mark.parametrize(
    ("folder", "site"),
    [
        ("layers.10", "resid_post.10"),
        ("h.3.attn/seed1", "attn_out.3"),
        ("encoder.layer.3", "resid_post.3"),
        ("embed_tokens", "hook_embed"),
        ("layers.3.mlp.up_proj", "layers.3.mlp.up_proj.output"),
        ("vision_tower.encoder.layers.3", "vision_tower.encoder.layers.3.output"),
        ("layers.3/mine", None),
    ],
)
def test_the_site_of_sparsify_is_the_output_of_the_module_that_its_folder_names(folder, site, tmp_path):
    save_sparsify(tmp_path / folder)
    assert Features.from_pretrained(tmp_path / folder).site == site


@pytest.mark.parametrize(
    ("keys", "run", "expected"),
    [
        ({"signed": False}, None, ("mlp_out.2", None)),
        ({}, {"sae": {}, "transcode": False}, ("mlp_out.2", None)),
        ({}, {"sae": {}, "transcode": True}, ("mlp_in.2", "mlp_out.2")),
        ({"skip_connection": True}, None, ("mlp_in.2", "mlp_out.2")),
        ({}, None, (None, None)),
    ],
)
def test_an_old_config_of_sparsify_is_read_as_sparsify_reads_it(keys, run, expected, tmp_path):
    save_sparsify(folder := tmp_path / "layers.2.mlp", skip_connection="skip_connection" in keys)
    edit_json(folder / "cfg.json", without=["transcode", "activation"], **keys)
    if run:
        (tmp_path / "config.json").write_text(json.dumps(run))
    coder, features = (
        sparsify.SparseCoder.load_from_disk(folder).requires_grad_(False),
        Features.from_pretrained(folder),
    )
    assert_gives(features, sparsify_features(coder, ROWS), coder(ROWS).sae_out)
    assert sites(features) == expected


@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        ({"activation": "groupmax"}, {}, "groupmax"),
        ({"signed": True}, {}, "signed TopK"),
        ({"n_targets": 4}, {}, "sets n_targets"),
        ({"skip_connection": True}, {}, "no 'W_skip'"),
        ({"k": COUNT + 1}, {}, "top_k is 97"),
        ({"num_latents": 8}, {}, "encoder.weight has shape"),
        ({}, {"W_skip": np.eye(WIDTH)}, "tensor W_skip"),
        ({}, {"without": ["b_dec"]}, "no 'b_dec'"),
    ],
)
def test_what_is_not_followed_in_sparsify_is_refused_by_name(keys, tensors, words, tmp_path):
    save_sparsify(tmp_path)
    edit_json(tmp_path / "cfg.json", **keys)
    edit_tensors(tmp_path / "sae.safetensors", **tensors)
    with pytest.raises(ValueError, match=words):
        Features.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("files", "path", "words"),
    [
        ([], "nothing", "doesn't exist"),
        (["layers.0/cfg.json", "layers.1/cfg.json"], "", "It holds layers.0, layers.1"),
        (["params.npz", "sae.safetensors"], "", "name the file"),
        (["config.json", "params_layer_0.safetensors"], "", "cross-layer transcoder"),
        (["ae.pt"], "ae.pt", "none of the files"),
        (["params.npz"], "", "isn't an npz"),
        (["params.safetensors"], "", "header"),
        (["sae.safetensors"], "", "no cfg.json"),
        (["sae_weights.safetensors", "cfg.json"], "cfg.json", "cfg.json isn't a JSON object"),
        ([], "../other", "inside the folder"),
    ],
)
def test_a_wrong_path_or_a_damaged_file_is_explained(files, path, words, tmp_path):
    for file in files:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text("damaged")
    with pytest.raises(ValueError, match=words):
        Features.from_pretrained(tmp_path, path)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"decoder": np.ones((8, 3))}, "decoder has shape"),
        ({"decoder": np.ones((8, 3)), "output_site": 2, "decoder_bias": np.ones(4)}, "decoder_bias has shape"),
        ({"decoder": np.ones((8, 3)), "output_site": 2, "skip": np.ones((3, 4))}, "skip has shape"),
        ({"skip": np.eye(4)}, "no decoder"),
    ],
)
def test_the_arrays_of_the_output_must_agree(arguments, words):
    with pytest.raises(ValueError, match=words):
        Features(np.ones((4, 8)), **arguments).check()
