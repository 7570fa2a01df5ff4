"""Tiny dictionaries of features in each library's files, each with that library's own object as its reference."""

import json
import os
from unittest import mock

import numpy as np
import sae_lens
import torch
from sae_lens.loading import pretrained_sae_loaders as loaders
from safetensors.numpy import load_file, save_file

with mock.patch.dict(os.environ, SPARSIFY_DISABLE_TRITON="1"):  # its Triton decoder needs a GPU
    import sparsify

WIDTH, COUNT = 64, 96
ROWS = torch.randn(20, WIDTH, generator=torch.Generator().manual_seed(0))
HOOK_POINTS = {  # by the folder's kind, as Gemma Scope 2's configs have them
    "resid_post": ("output", "output"),
    "mlp_out": ("post_feedforward_layernorm.output", "post_feedforward_layernorm.output"),
    "attn_out": ("self_attn.o_proj.input", "self_attn.o_proj.input"),
    "transcoder": ("pre_feedforward_layernorm.output", "post_feedforward_layernorm.output"),
}


def randomized(module):
    torch.manual_seed(0)
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(std=0.3)
    return module


def save_saelens_transcoder(folder, kind="Skip", output_width=WIDTH, metadata=(), **options):
    hooks = {"hook_name": "blocks.1.mlp.hook_in", "hook_name_out": "blocks.1.hook_mlp_out"}
    options |= {"d_out": output_width, "metadata": sae_lens.saes.sae.SAEMetadata(**hooks | dict(metadata))}
    config = getattr(sae_lens, f"{kind}TranscoderConfig")(WIDTH, COUNT, apply_b_dec_to_input=False, **options)
    transcoder = randomized(getattr(sae_lens, f"{kind}Transcoder")(config))
    transcoder.save_model(folder)
    return transcoder


def save_sparsify(folder, **options):
    coder = randomized(sparsify.SparseCoder(WIDTH, sparsify.SaeConfig(**{"num_latents": COUNT, "k": 6} | options)))
    coder.save_to_disk(folder)
    return coder


def sparsify_features(coder, rows):
    values, ids, _ = coder.encode(rows)
    return torch.zeros(len(rows), coder.num_latents).scatter(1, ids, values)


def gemma_arrays(encoder="W_enc", decoder="W_dec", width=WIDTH, **more):
    shapes = {encoder: (width, COUNT), decoder: (COUNT, width), "b_enc": COUNT, "b_dec": width, "threshold": COUNT}
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in (shapes | more).items()}


def save_gemma_scope(root, repository, folder, width=WIDTH):
    (root / repository / folder).mkdir(parents=True)
    np.savez(root / repository / folder / "params.npz", **gemma_arrays(width=width))
    is_transcoder = repository.endswith("transcoders")
    loader = loaders.gemma_2_transcoder_huggingface_loader if is_transcoder else loaders.gemma_2_sae_huggingface_loader
    return _loaded_by_saelens(loader, root, repository, folder, {"d_in": width, "d_out": width, "d_sae": COUNT})


def save_gemma_scope_2(root, repository, folder, has_config=True):
    (path := root / repository / folder).mkdir(parents=True)
    kind, has_skip = folder.partition("/")[0].removesuffix("_all"), folder.endswith("affine")
    skip = {"affine_skip_connection": (WIDTH, WIDTH)} if has_skip else {}
    save_file(gemma_arrays("w_enc", "w_dec", **skip), path / "params.safetensors")
    point_in, point_out = (f"model.layers.1.{each}" for each in HOOK_POINTS[kind])
    config = {"hf_hook_point_in": point_in, "hf_hook_point_out": point_out, "width": COUNT, "l0": 60}
    config |= {"model_name": "google/gemma-3-1b-pt", "architecture": "jump_relu", "affine_connection": has_skip}
    if has_config:
        (path / "config.json").write_text(json.dumps(config | {"type": kind if kind == "transcoder" else "sae"}))
    return _loaded_by_saelens(loaders.gemma_3_sae_huggingface_loader, root, repository, folder, {})


def _loaded_by_saelens(loader, root, repository, folder, sizes):
    """Its loaders read only from the hub, and take their sizes to be those of the real models."""

    def download(repo_id, filename, subfolder="", **_):
        if not (path := root / repo_id / subfolder / filename).exists():
            raise loaders.EntryNotFoundError(filename)
        return str(path)

    def shapes(repo_id, filename):
        return {name: each.shape for name, each in load_file(download(repo_id, filename)).items()}

    with mock.patch.multiple(loaders, hf_hub_download=download, get_safetensors_tensor_shapes=shapes):
        config, weights, _ = loader(repository, folder, cfg_overrides=sizes)
    sae = sae_lens.SAE.from_dict(loaders.handle_config_defaulting(config))
    sae.load_state_dict(weights)
    sae.turn_off_forward_pass_hook_z_reshaping()
    return sae.requires_grad_(False)


def assert_gives(features, expected_features, expected_output, rows=ROWS):
    """By the formula that `Features` documents."""
    rows = (rows if features.rms_eps is None else torch.rms_norm(rows, rows.shape[1:], eps=features.rms_eps)).numpy()
    before = rows @ features.encoder + features.bias
    is_kept = before > (0 if features.threshold is None else features.threshold)
    if features.top_k:
        is_kept &= before >= np.sort(before)[:, -features.top_k, None]
    assert 0 < is_kept.mean() < 1
    np.testing.assert_allclose(before * is_kept, expected_features, atol=1e-4)
    skipped = 0 if features.skip is None else rows @ features.skip
    output = (before * is_kept) @ features.decoder + features.decoder_bias + skipped
    np.testing.assert_allclose(output, expected_output, atol=1e-3)


def edit_json(path, without=(), **keys):
    saved = json.loads(path.read_text()) | keys
    path.write_text(json.dumps({key: value for key, value in saved.items() if key not in without}))


def edit_tensors(path, without=(), **tensors):
    saved = load_file(path) | {name: np.asarray(each, np.float32) for name, each in tensors.items()}
    save_file({name: each.copy() for name, each in saved.items() if name not in without}, path)
