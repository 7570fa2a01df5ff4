"""A checkpoint's files are read whole and once: nothing in them is passed over, and nothing stays mapped."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BertConfig, BertForPreTraining

from omni import Capture, LaunchError, Lora
from omni.checkpoint import Checkpoint
from omni.models.tuned import decoder as tuned
from omni.models.tuned.decoder import TunedDecoder
from tests.media_types import save_tiny_media_type
from tests.models.driver import assert_matches_reference, load, random_sequences
from tests.servers import serve_in_thread
from tests.tiny_models import Reference, assert_rows_match, save_tiny_model
from tests.weights.test_adapters import save_adapter
from tests.weights.write_checkpoints import PROMPT, WRITTEN

IMPLEMENTATIONS = ["tuned", "batched", "plain"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        if model_type == "bert":
            sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
            BertForPreTraining(BertConfig(vocab_size=259, **sizes)).save_pretrained(folder)
            return folder
        return save_tiny_model(model_type, folder, num_hidden_layers=2)

    return save


def changed(source, target, tensors=(), **fields):
    folder = shutil.copytree(source, target / "changed")
    save_file(load_file(source / "model.safetensors") | dict(tensors), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    return folder


def is_mapped(folder):
    return str(folder) in Path("/proc/self/maps").read_text()


def test_copying_over_a_served_checkpoint_changes_nothing(saved, tmp_path):
    folder = changed(saved("gemma2"), tmp_path)
    other = {name: 2 * each for name, each in load_file(folder / "model.safetensors").items()}
    save_file(other, tmp_path / "other.safetensors", {"format": "pt"})
    with serve_in_thread(model=str(folder), device="cpu", implementation="batched", max_model_len=64) as client:
        shutil.copyfile(tmp_path / "other.safetensors", folder / "model.safetensors")
        result = client.generate(PROMPT, max_tokens=0, capture=Capture(["final"]))
    assert_rows_match(result.hidden["final"], Reference(saved("gemma2")).states(PROMPT)["final"])


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_file_stays_mapped(implementation, dtype, saved, tmp_path):
    tensors = {name: each.to(dtype) for name, each in load_file(saved("llama") / "model.safetensors").items()}
    folder = changed(saved("llama"), tmp_path, tensors, dtype=str(dtype).removeprefix("torch."))
    decoder = load(folder, implementation=implementation)
    assert decoder.num_layers == 2
    assert not is_mapped(folder)


def test_no_file_of_an_encoder_a_quantised_model_or_an_adapter_stays_mapped(saved, tmp_path):
    encoder, coded = changed(saved("bert"), tmp_path), shutil.copytree(WRITTEN / "awq-starcoder2", tmp_path / "awq")
    adapter = save_adapter(saved("llama"), tmp_path / "adapter", target_modules=["q_proj"])
    kept = [load(encoder), load(coded), Lora.from_peft(adapter)]
    assert all(kept)
    assert not is_mapped(tmp_path)


@pytest.mark.slow
def test_no_file_of_whisper_stays_mapped():
    whisper = load("openai/whisper-tiny")
    assert not is_mapped(Checkpoint.open("openai/whisper-tiny").weight_files()[0].resolve()), whisper


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    "name",
    ["model.layers.1.mlp.down_proj.bias", "model.layers.0.self_attn.q_norm.weight", "model.layers.2.norm.weight"],
)
def test_a_tensor_that_the_model_has_no_use_for_is_refused(name, implementation, saved, tmp_path):
    with pytest.raises(LaunchError, match=f"holds the tensor {name}, which its config.json has no use for"):
        load(changed(saved("llama"), tmp_path, {name: torch.ones(64)}), implementation=implementation)


def test_an_encoder_passes_over_its_heads_and_nothing_else(saved, tmp_path):
    known = {"bert.embeddings.position_ids": torch.arange(512)[None]}
    assert load(changed(saved("bert"), tmp_path / "a", known)).num_layers == 2
    name = "bert.encoder.layer.0.attention.self.distance_embedding.weight"
    with pytest.raises(LaunchError, match=f"holds the tensor {name}, which"):
        load(changed(saved("bert"), tmp_path / "b", {name: torch.ones(9, 8)}))


@pytest.mark.parametrize("implementation", ["tuned", "batched"])
def test_tensors_that_shape_no_state_are_passed_over(implementation, saved, tmp_path):
    names = ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.self_attn.masked_bias"]
    names += ["v_head.summary.weight", "mtp.fc.weight", "model.layers.2.eh_proj.weight"]
    folder = changed(saved("llama"), tmp_path, {name: torch.ones(8) for name in names}, num_nextn_predict_layers=1)
    decoder = load(folder, implementation=implementation)
    assert_matches_reference(decoder, Reference(saved("llama")), random_sequences(9))


@pytest.mark.parametrize("implementation", ["tuned", "batched"])
def test_an_update_passes_over_them_too(implementation, saved, tmp_path):
    tensors = {name: 1.1 * each for name, each in load_file(saved("llama") / "model.safetensors").items()}
    tensors |= {name: torch.ones(8) for name in ("model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.bias")}
    folder = changed(saved("llama"), tmp_path, tensors)
    with serve_in_thread(model=str(saved("llama")), implementation=implementation, allow_load=True) as client:
        client.update_weights(folder)
        result = client.generate(PROMPT, max_tokens=0, capture=Capture(["final"]))
    assert_rows_match(result.hidden["final"], Reference(folder).states(PROMPT)["final"])


def test_a_language_model_that_is_served_alone_passes_over_its_media_encoders(tmp_path):
    folder = save_tiny_media_type("llama4", tmp_path / "whole")
    for path in folder.glob("*processor_config.json"):
        path.unlink()
    assert load(folder, max_model_len=64).vocab_size
    name = "language_model.model.layers.0.other.weight"
    with pytest.raises(LaunchError, match=f"holds the tensor {name}, which"):
        load(changed(folder, tmp_path, {name: torch.ones(8)}), max_model_len=64)


def test_an_adapter_beside_the_weights_is_refused(saved, tmp_path):
    """transformers would apply it, even to weights that it was merged into."""
    folder = save_adapter(saved("llama"), changed(saved("llama"), tmp_path), target_modules=["q_proj"])
    with pytest.raises(LaunchError, match="holds an adapter beside its weights"):
        load(folder)


@pytest.mark.parametrize("name", ["tuned.safetensors", "tuned.safetensors.index.json"])
def test_a_config_may_name_its_own_file_of_weights(saved, tmp_path, name):
    folder = changed(saved("llama"), tmp_path, transformers_weights=name)
    tensors = {key: 2 * each for key, each in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "tuned.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "tuned.safetensors")}
    (folder / "tuned.safetensors.index.json").write_text(json.dumps(index))
    with serve_in_thread(model=str(folder), device="cpu", kv_cache_tokens=256, allow_load=True) as client:
        for _ in range(2):
            result = client.generate(PROMPT, max_tokens=0, capture=Capture(["final"]))
            assert_rows_match(result.hidden["final"], Reference(folder).states(PROMPT)["final"])
            client.update_weights(folder)


@pytest.mark.parametrize("name", ["../other/model.safetensors", "pytorch_model.bin", 3])
def test_such_a_file_must_be_safetensors_in_the_same_folder(saved, tmp_path, name):
    with pytest.raises(LaunchError, match="transformers_weights"):
        load(changed(saved("llama"), tmp_path, transformers_weights=name))


def test_the_tuned_decoder_leaves_a_field_that_it_does_not_know_to_transformers(saved, tmp_path, monkeypatch):
    """As if a later release of transformers had added the field."""
    folder = changed(saved("llama"), tmp_path, attention_dropout=0.1, a_trainers_own_key=True)
    assert isinstance(load(folder), TunedDecoder)
    monkeypatch.setattr(tuned, "_KNOWN_FIELDS", tuned._KNOWN_FIELDS - {"attention_dropout"})
    assert not isinstance(load(folder), TunedDecoder)


def test_the_tuned_decoder_refuses_blocks_that_differ(saved, tmp_path):
    folder = changed(saved("llama"), tmp_path, per_layer_config={"1": {"skip": ["mlp"]}})
    with pytest.raises(LaunchError, match="--implementation tuned"):
        load(folder, implementation="tuned")


@pytest.mark.parametrize("field", ["is_causal", "add_cross_attention"])
def test_an_encoder_refuses_a_field_that_it_would_not_apply(field, saved, tmp_path):
    with pytest.raises(LaunchError, match=f"sets {field}"):
        load(changed(saved("bert"), tmp_path, **{field: True}))
