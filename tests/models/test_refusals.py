"""What `load_model` won't serve."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, dynamic_module_utils

from omni.checkpoint import Checkpoint
from omni.errors import LaunchError
from omni.models import checkpoint_dtype
from omni.models.transformers.batched import BatchedDecoder
from tests.models.driver import assert_matches_reference, load, random_sequences
from tests.tiny_models import Reference, rope

CUSTOM_MODEL = """
from torch import nn
from transformers import LlamaForCausalLM

class CustomForCausalLM(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        block = self.model.layers[1]
        {change}
"""


def refusal(folder, **options):
    with pytest.raises(LaunchError) as raised:
        load(folder, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.fixture
def custom(altered, tmp_path, monkeypatch):
    """A tiny Llama that brings its own code, which makes one change to its second block."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")

    def save(change):
        auto_map = {"AutoModelForCausalLM": "custom.CustomForCausalLM"}
        folder = altered("llama", architectures=["CustomForCausalLM"], auto_map=auto_map)
        (folder / "custom.py").write_text(CUSTOM_MODEL.format(change=change))
        return folder

    return save


@pytest.mark.parametrize(
    ("model_type", "architecture", "overrides", "cause"),
    [
        ("big_bird", "BigBirdForMaskedLM", {}, "sparse only for long prompts"),
        ("bert", "BertForTokenClassification", {}, "a classifier of something other than whole texts"),
        ("bert", "BertModel", {"position_embedding_type": "relative_key"}, "relative_key position"),
        ("speech_to_text", "Speech2TextModel", {}, "an encoder-decoder that reads or writes more than text"),
        ("bart", "BartForSequenceClassification", {}, "a classifier"),
        ("vit", "ViTModel", {}, "no causal language model"),
        ("llama", "LlamaForCausalLM", {"quantization_config": {"quant_method": "aqlm"}}, "quantized with aqlm"),
    ],
)
def test_unsupported_architecture_is_refused_by_name_from_its_config_alone(
    tmp_path, model_type, architecture, overrides, cause
):
    AutoConfig.for_model(model_type, architectures=[architecture], num_hidden_layers=2, **overrides).save_pretrained(
        tmp_path
    )
    message = refusal(tmp_path)
    assert message.startswith(f"can't serve {architecture} ")
    assert cause in message.removeprefix(f"can't serve {architecture} ({tmp_path})")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "novel"}, "doesn't know model_type 'novel'"),
        ({"model_type": None}, "doesn't know model_type None"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"rope_parameters": rope("spiral")}, "spiral"),
    ],
)
def test_bad_config_is_refused(altered, changes, cause):
    assert cause in refusal(altered("llama", **changes))


def test_remote_code_runs_only_when_trusted(custom, tmp_path):
    witness = tmp_path / "ran"
    folder = custom(f"open({str(witness)!r}, 'w').close()")
    assert "--trust-remote-code" in refusal(folder)
    assert not witness.exists()
    decoder = load(folder, trust_remote_code=True)
    assert witness.exists()
    assert_matches_reference(decoder, Reference(folder), random_sequences(20))


def test_built_in_architecture_needs_no_trust_for_code_it_doesnt_run(altered):
    assert load(altered("llama", auto_map={"AutoModelForCausalLM": "absent.LlamaForCausalLM"})).num_layers == 4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            "block.self_attn.register_forward_pre_hook(lambda m, a, k: (a, k | {'decay': 0.5}), with_kwargs=True)",
            "its attention takes decay",
        ),
        ("block.self_attn.is_causal = False", "not causal"),
        # Mixes neighbouring rows, as a convolution would, with no state that a cache could hold.
        (
            "block.mlp.register_forward_hook(lambda m, a, out: out + out.cumsum(1) / 4)",
            "parity check.* layer 2 differs",
        ),
    ],
)
def test_what_the_config_hides_moves_a_model_down_to_plain(custom, change, cause):
    folder = custom(change)
    with pytest.raises(LaunchError, match=f"can't serve CustomForCausalLM .*{cause}"):
        load(folder, trust_remote_code=True, implementation="batched")
    decoder = load(folder, trust_remote_code=True)
    assert not isinstance(decoder, BatchedDecoder)
    assert_matches_reference(decoder, Reference(folder, trust_remote_code=True), random_sequences(40, 9))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("block.mlp.register_forward_hook(lambda m, a, out: out + out.mean(1, keepdim=True))", "it is not causal"),
        ("block.mlp.register_forward_hook(lambda m, a, out: out * out.shape[1])", "it is not causal"),
        (
            "block.mlp.register_forward_hook(lambda m, a, out: out * (1 + (out.shape[1] < 12)))",
            'as "batched", it failed .* layer 2 differs.*; as "plain", it failed .* layer 2 differs',
        ),
    ],
)
def test_a_model_that_every_implementation_would_get_wrong_is_refused(custom, change, cause):
    with pytest.raises(LaunchError, match=f"can't serve CustomForCausalLM .*{cause}"):
        load(custom(change), trust_remote_code=True)


def test_an_implementation_that_a_model_cannot_have_is_refused(tiny):
    assert "--implementation tuned: this Gemma3ForCausalLM" in refusal(tiny("gemma3"), implementation="tuned")


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
@pytest.mark.parametrize(
    ("replacement", "cause"),
    [
        (None, "lacks the tensor {}"),
        (torch.zeros(64, 95), "stores {} as [64, 95], but its config.json implies [64, 96]"),
        (torch.zeros(64, 96, dtype=torch.int8), "stores {} quantized"),
        (torch.zeros(64, 96, dtype=torch.float8_e4m3fn), "stores {} quantized"),
    ],
)
def test_bad_tensor_is_refused_by_name(altered, architecture, replacement, cause):
    folder, name = altered(architecture), "model.layers.2.mlp.down_proj.weight"
    tensors = load_file(folder / "model.safetensors") | {name: replacement}
    save_file(
        {key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors"
    )
    assert cause.format(name) in refusal(folder)


@pytest.mark.parametrize(
    ("architecture", "length", "cause"),
    [
        ("llama", 2049, "--max-model-len 2049 is past this model's 2048 positions"),
        ("phi3", 8193, "--max-model-len 8193 is past this model's 8192 positions"),
        ("llama", 0, "--max-model-len is 0"),
    ],
)
def test_length_past_the_limit_is_refused_before_weights_are_read(altered, architecture, length, cause):
    folder = altered(architecture)
    (folder / "model.safetensors").unlink()
    assert cause in refusal(folder, max_model_len=length)


def test_yarn_extends_the_limit(altered):
    assert load(altered("qwen2", max_position_embeddings=512)).max_positions == 4 * 512


def test_checkpoint_dtype_is_the_declared_one(tmp_path):
    def declared(**config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return checkpoint_dtype(Checkpoint.open(tmp_path))

    assert declared() == torch.float32
    assert declared(dtype="bfloat16") == torch.bfloat16
    assert declared(torch_dtype="float16") == torch.float16
    with pytest.raises(LaunchError, match="declares dtype 'int8'"):
        declared(dtype="int8")
