"""Each quantised format against its own library, and the server against transformers on the dequantised weights."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, GPTQConfig
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from omni import Capture, LaunchError
from omni.checkpoint import Checkpoint
from omni.gguf.tensors import BLOCK_TYPES, decode
from omni.kernels import kernels_for
from omni.kernels.quantized import QuantizedWeight, quantize, stored_bytes, widened
from omni.models import load_model
from omni.models.formats import tensor_readers
from omni.models.live_weights import Rounding
from tests.model_types import assert_like_transformers, load_reference, save_tiny_type
from tests.models.driver import assert_matches_reference, load, random_sequences, run
from tests.servers import serve_in_thread
from tests.tiny_models import Reference, assert_rows_match, byte_tokenizer, save_tiny_model
from tests.weights.calibration import MIXED_BITS, compress
from tests.weights.write_checkpoints import GGUF_SHAPE, PACKED, PROMPT, WRITTEN

IMPLEMENTATIONS = ["tuned", "batched", "plain"]
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def private_descriptions(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(
        "huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path_factory.getbasetemp() / "assets"
    )


def open_model(folder, **options):
    settings = {"dummy": False, "trust_remote_code": False, "max_model_len": 256} | options
    return load_model(Checkpoint.open(folder), kernels_for(torch.device("cpu"), torch.float32), **settings)


def rewrite(folder, target, tensors, quantization):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, target / "model.safetensors", {"format": "pt"}
    )
    config = json.loads((folder / "config.json").read_text())
    (target / "config.json").write_text(
        json.dumps(config | ({"quantization_config": quantization} if quantization else {}))
    )
    return target


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_gguf_blocks_equal_their_librarys_and_stay_small(kind):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = np.random.default_rng(0).integers(0, 256, (40, 512 // block * size), np.uint8)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))
    weight = decode(kind, torch.from_numpy(data).flatten(), [40, 512])
    is_sane = expected.abs() < 1e30  # random bytes also make scales that are NaN or infinite
    assert is_sane.float().mean() > 0.7
    torch.testing.assert_close(widened(weight)[is_sane], expected[is_sane], rtol=1e-6, atol=1e-30)
    assert stored_bytes(weight) <= (1.15 if kind != "Q2_K" else 1.25) * data.nbytes


def test_torchs_own_product_widens_a_large_weight_in_pieces(monkeypatch):
    weight, rows, heights = quantize(torch.randn(100, 64), 4), torch.randn(2, 3, 64), []
    expected = rows @ widened(weight).T
    monkeypatch.setattr("omni.kernels.quantized._WIDENED_AT_ONCE", 40 * 64)
    monkeypatch.setattr("omni.kernels.quantized.widened", lambda piece: heights.append(len(piece)) or widened(piece))
    torch.testing.assert_close(torch.nn.functional.linear(rows, weight), expected)
    assert heights == [40, 40, 20]


@pytest.mark.parametrize(
    ("kind", "implementation"), [("Q8_0", "tuned"), *(("Q4_K_M", each) for each in IMPLEMENTATIONS)]
)
def test_gguf_from_llama_cpp_equals_transformers(kind, implementation, tmp_path):
    config = AutoConfig.from_pretrained(save_tiny_model("llama", tmp_path, **GGUF_SHAPE))
    reference, path = Reference(WRITTEN, gguf_file=f"{kind}.gguf", config=config), WRITTEN / f"{kind}.gguf"
    model = open_model(path, implementation=implementation)
    assert_matches_reference(model.decoder, reference, random_sequences(150, 9))
    assert model.weights.nbytes <= 1.15 * sum(int(each.n_bytes) for each in gguf.GGUFReader(path).tensors)


def test_gguf_brings_its_tokenizer_and_chat_template():
    chat = [{"role": "user", "content": "Grüße, 12 <|endoftext|>"}]
    with serve_in_thread(model=str(WRITTEN / "Q8_0.gguf"), device="cpu", max_model_len=256) as client:
        assert client.info().quantization == "gguf"
        assert (
            client.tokenize(chat) == byte_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        )
        assert client.tokenize("azq") == [97, 255]


@pytest.mark.parametrize(("name", "implementation"), [*((each, "tuned") for each in PACKED), ("gptq-4", "batched")])
def test_gptq_and_awq_from_auto_round_equal_transformers(name, implementation):
    (result,) = run(load(WRITTEN / name, implementation=implementation), [PROMPT])
    assert_rows_match(result["final"], np.load(WRITTEN / name / "final.npy"))


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        ("awq-starcoder2", "batched"),
        ("awq-falcon", "auto"),
        ("awq-bloom", "plain"),
        ("fp8-inverse-row", "tuned"),
        ("fp8-inverse-tensor", "tuned"),
        ("fp8-inverse-block", "batched"),
        ("compressed-0.13", "tuned"),
    ],
)
def test_variants_equal_what_their_writers_compute(name, implementation):
    """AutoAWQ's scaled activations, GPTQModel's scales that divide, and codes of 3 to 8 bits packed word by word."""
    (result,) = run(load(WRITTEN / name, implementation=implementation), [PROMPT])
    assert_rows_match(result["final"], np.load(WRITTEN / name / "final.npy"))


@pytest.mark.parametrize("implementation", ["tuned", "batched"])
def test_gptq_as_optimum_and_autogptq_save_it_is_served(implementation, tmp_path):
    """Their config lists every setting of the calibration, and each layer has a bias of zeros."""
    tensors = load_file(WRITTEN / "gptq-4/model.safetensors")
    for key in [key for key in tensors if key.endswith(".scales")]:
        tensors[key.replace("scales", "bias")] = torch.zeros_like(tensors[key][0])
    settings = GPTQConfig(4, dataset="c4", group_size=32, model_seqlen=2048, block_name_to_quantize="layers").to_dict()
    settings |= {"use_exllama": True, "exllama_config": {"version": 1}, "model_file_base_name": "model"}
    folder = rewrite(WRITTEN / "gptq-4", tmp_path, tensors, settings | {"a_feature_that_is_off": None})
    (result,) = run(load(folder, implementation=implementation), [PROMPT])
    assert_rows_match(result["final"], np.load(folder / "final.npy"))


def test_a_gptq_module_may_have_other_bits_and_groups_than_the_rest(tmp_path):
    tensors = load_file(WRITTEN / "gptq-3/model.safetensors")
    settings = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 128,
        "dynamic": {"+:.*": {"bits": 3, "group_size": 32}},
    }
    (result,) = run(load(rewrite(WRITTEN / "gptq-3", tmp_path, tensors, settings)), [PROMPT])
    assert_rows_match(result["final"], np.load(tmp_path / "final.npy"))


@pytest.mark.parametrize(
    ("name", "side"), [("awq-4", "qzeros"), ("compressed-0.13", "weight_zero_point"), ("fp8-inverse-row", "scale_inv")]
)
def test_codes_without_a_tensor_that_they_need_are_refused(name, side, tmp_path):
    tensors = {key: each for key, each in load_file(WRITTEN / name / "model.safetensors").items() if side not in key}
    with pytest.raises(LaunchError, match=f"lacks the tensor .*{side}"):
        load(rewrite(WRITTEN / name, tmp_path, tensors, None))


@pytest.mark.parametrize("name", ["awq-4", "gptq-4", "compressed-0.13", "fp8-inverse-row", "awq-starcoder2"])
def test_a_tensor_that_its_format_does_not_have_is_refused(name, tmp_path):
    tensors = load_file(WRITTEN / name / "model.safetensors")
    tensors["model.layers.0.self_attn.q_proj.input_scale"] = torch.ones(1)  # which is known to be harmless
    tensors["model.layers.0.self_attn.q_proj.pre_quant_scale"] = torch.ones(64)
    with pytest.raises(LaunchError, match=r"holds the tensor \S*q_proj.pre_quant_scale, which"):
        load(rewrite(WRITTEN / name, tmp_path, tensors, None))


@pytest.mark.parametrize("implementation", ["tuned", "batched"])
def test_gptq_groups_may_be_in_activation_order(implementation, tmp_path):
    """Every layer's inputs are shuffled over the same groups, so each code is read with another scale and zero."""
    folder, settings = WRITTEN / "gptq-4", {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    tensors, floats = load_file(folder / "model.safetensors"), {}
    for stem in [key.removesuffix("g_idx") for key in tensors if key.endswith("g_idx")]:
        groups = tensors[stem + "g_idx"] = tensors[stem + "g_idx"][torch.randperm(len(tensors[stem + "g_idx"]))]
        shifts = torch.arange(0, 32, 4)
        codes = (tensors[stem + "qweight"][:, None] >> shifts[:, None] & 15).flatten(0, 1)
        zeros = (tensors[stem + "qzeros"][..., None] >> shifts & 15).flatten(1) + 1
        floats[stem + "weight"] = ((codes - zeros[groups]) * tensors[stem + "scales"][groups].float()).T
    plain = {key: each for key, each in tensors.items() if "_proj" not in key} | floats
    reference = Reference(
        rewrite(save_tiny_model("llama", tmp_path / "a", num_hidden_layers=1), tmp_path / "b", plain, None)
    )
    decoder = load(rewrite(folder, tmp_path / "c", tensors, settings), implementation=implementation)
    assert_matches_reference(decoder, reference, random_sequences(20, 3))


def change_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    settings = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config | change(settings)))
    return folder


def assert_weights_equal(folder, expected):
    readers = tensor_readers(Checkpoint.open(folder))
    for name, weight in expected.items():
        assert isinstance(readers[name](), QuantizedWeight)
        torch.testing.assert_close(widened(readers[name]()), weight, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    "preset",
    [
        "W4A16",
        "W4A16_ASYM",
        "W8A16",
        "W8A8",
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "NVFP4",
        "NVFP4A16",
        "MXFP4A16",
        "MXFP8A16",
    ],
)
def test_compressed_tensors_equal_their_librarys(preset, tmp_path):
    folder = save_tiny_model("llama", tmp_path / "float", **WIDE, num_key_value_heads=4)
    expected = compress(folder, tmp_path / "coded", preset)
    assert_weights_equal(tmp_path / "coded", expected)
    if preset in ("W4A16_ASYM", "FP8", "NVFP4"):
        reference = Reference(
            rewrite(folder, tmp_path / "wide", load_file(folder / "model.safetensors") | expected, None)
        )
        assert_matches_reference(load(tmp_path / "coded"), reference, random_sequences(20, 3))


def test_compressed_tensors_of_mixed_bits_equal_their_librarys(tmp_path):
    """Unlike 0.13, this release lets a code run on from one word into the next."""
    folder = save_tiny_model("llama", tmp_path / "float", num_hidden_layers=1)
    assert_weights_equal(tmp_path / "coded", compress(folder, tmp_path / "coded", MIXED_BITS))


@pytest.mark.parametrize(
    "layout",
    [
        lambda settings: {"quantization_config": settings | {"quantization_status": "frozen"}},
        lambda settings: {"compression_config": settings | {"quantization_status": "frozen"}},
        lambda settings: {"compression_config": {"quantization_config": settings | {"quant_method": "sparseml"}}},
        lambda settings: {
            "quantization_config": {"quant_method": "compressed-tensors", "quantization_config": settings}
        },
    ],
    ids=["frozen", "compression_config", "sparseml", "nested"],
)
def test_older_configs_of_compressed_tensors_are_served(layout, tmp_path):
    folder = change_config(shutil.copytree(WRITTEN / "compressed-0.13", tmp_path / "old"), layout)
    assert Checkpoint.open(folder).quantization_config["quant_method"] == "compressed-tensors"
    (result,) = run(load(folder), [PROMPT])
    assert_rows_match(result["final"], np.load(folder / "final.npy"))


@pytest.mark.parametrize("preset", ["W4A16_ASYM", "W8A8", "FP8_BLOCK"])
def test_frozen_floats_are_rounded_as_their_library_rounds_them(preset, tmp_path):
    folder = save_tiny_model("llama", tmp_path / "float", **WIDE, num_key_value_heads=4)
    expected = compress(folder, frozen := tmp_path / "frozen", preset, is_compressed=False)
    change_config(frozen, lambda settings: {"quantization_config": settings | {"quantization_status": "frozen"}})
    assert load_file(frozen / "model.safetensors")[min(expected)].dtype is torch.float32
    assert_weights_equal(frozen, expected)
    change_config(frozen, lambda settings: {"quantization_config": settings | {"quantization_status": "initialized"}})
    with pytest.raises(LaunchError, match="not compressed, but initialized"):
        load(frozen)


def assert_served_like(coded, floats):
    with serve_in_thread(model=str(coded), device="cpu", max_model_len=128) as client:
        assert client.info().implementation == "batched"
        results = list(client.map([PROMPT, PROMPT[:3]], max_tokens=4, ignore_eos=True, capture=Capture([1, "final"])))
    for result in results:
        assert_like_transformers(result, load_reference(floats))
    assert (
        open_model(coded, max_model_len=128).weights.nbytes < 0.7 * open_model(floats, max_model_len=128).weights.nbytes
    )


def test_fp8_experts_in_blocks_stay_coded_through_transformers_loader(tmp_path):
    folder = save_tiny_model("qwen3_moe", tmp_path / "float", moe_intermediate_size=64, num_hidden_layers=2)
    coded, floats = load_file(folder / "model.safetensors"), load_file(folder / "model.safetensors")
    for name in [name for name in coded if name.endswith("_proj.weight")]:
        scales = coded[name].view(-1, 32, coded[name].shape[1] // 32, 32).abs().amax((1, 3)) / 448
        coded[name] = (coded[name] / scales.repeat_interleave(32, 0).repeat_interleave(32, 1)).to(torch.float8_e4m3fn)
        coded[name + "_scale_inv"], floats[name] = scales, Fp8Dequantize(None)._dequantize_one(coded[name], scales)
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32], "activation_scheme": "dynamic"}
    assert_served_like(rewrite(folder, tmp_path / "a", coded, settings), rewrite(folder, tmp_path / "b", floats, None))


def test_mxfp4_experts_equal_transformers(tmp_path):
    folder = save_tiny_type("gpt_oss", tmp_path / "float", intermediate_size=128)
    coded, floats = load_file(folder / "model.safetensors"), load_file(folder / "model.safetensors")
    for name in [name for name in coded if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = coded.pop(name).shape
        blocks = coded[name + "_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = coded[name + "_scales"] = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32) * (1 + 2**-20)  # not bfloat16
    coded = rewrite(folder, tmp_path / "a", coded, {"quant_method": "mxfp4"})
    assert_served_like(coded, rewrite(folder, tmp_path / "b", floats, None))


@pytest.mark.parametrize(("bits", "implementation"), [(8, "tuned"), *((4, each) for each in IMPLEMENTATIONS)])
def test_quantize_gives_transformers_states_on_the_rounded_weights(bits, implementation, tmp_path):
    folder = save_tiny_model("llama", tmp_path, **WIDE | {"num_hidden_layers": 2})
    reference, rounding = Reference(folder), Rounding(bits)
    for name, weight in reference.model.named_parameters():
        if weight.ndim == 2:
            rounded = widened(rounding(weight.data, "table" if "embed" in name else "linear"))
            assert 0 < (rounded - weight).norm() < {8: 0.006, 4: 0.09}[8 if "embed" in name else bits] * weight.norm()
            weight.data = rounded
    model = open_model(folder, implementation=implementation, rounding=rounding)
    assert_matches_reference(model.decoder, reference, random_sequences(40, 3))
    assert model.weights.nbytes < (bits + 2.5) / 8 * reference.model.num_parameters()


def test_quantize_reaches_falcons_own_linear_layers(tmp_path):
    folder = save_tiny_type("falcon", tmp_path, hidden_size=128, ffn_hidden_size=512)
    assert open_model(folder, rounding=Rounding(8)).weights.nbytes < 1.4 * load_reference(folder).num_parameters()


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gptq-4", {"hyb_act": True, "pack_impl": "cpu", "v2_alpha": 0.25, "model_free": True}),
        ("fp8-inverse-row", {"ignore": ["lm_head"]}),
    ],
)
def test_keys_on_how_a_checkpoint_was_made_change_nothing(name, keys, tmp_path):
    folder = shutil.copytree(WRITTEN / name, tmp_path / name)
    change_config(folder, lambda settings: {"quantization_config": settings | keys})
    (result,), (expected,) = (run(load(each), [PROMPT]) for each in (folder, WRITTEN / name))
    assert_rows_match(result["final"], expected["final"])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ in the layout gemv"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "layout marlin"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "marlin-24"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "transform_config"),
        ({"quant_method": "compressed-tensors", "moe_sparsity_config": {"method": "novice"}}, "moe_sparsity_config"),
        ({"config_groups": {"all": {"weights": {"type": "codebook"}}}}, "codebook at 8 bits"),
        ({"config_groups": {"all": {"weights": {"dynamic": True}}}}, "weights has dynamic=True"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "has rotation='hadamard'"),
        ({"quant_method": "awq", "next_years": 2}, "has next_years=2"),
        ({"quant_method": "mxfp4", "next_years": 2}, "has next_years=2"),
        ({"quant_method": "fp8", "format": "float8_e4m3fnuz"}, "format is float8_e4m3fnuz"),
        ({"quant_method": "fp8", "weight_scale_semantics": "other"}, "weight_scale_semantics is 'other'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype is fp4"),
        ({"quant_method": "gptq"}, "lacks the tensor .*scales"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(settings, words, tmp_path):
    tensors = {
        name: each for name, each in load_file(WRITTEN / "gptq-4/model.safetensors").items() if "scales" not in name
    }
    with pytest.raises(LaunchError, match=words):
        load(rewrite(WRITTEN / "gptq-4", tmp_path, tensors, settings))


def test_a_gguf_file_that_cannot_be_served_is_refused_by_name(tmp_path):
    whole = (WRITTEN / "Q8_0.gguf").read_bytes()
    for index, (data, words) in enumerate([(whole.replace(b"llama", b"mamba"), "mamba"), (whole[:-9999], "GGUF file")]):
        (tmp_path / f"{index}.gguf").write_bytes(data)
        with pytest.raises(LaunchError, match=words):
            Checkpoint.open(tmp_path / f"{index}.gguf")
    with pytest.raises(LaunchError, match="holds 2 GGUF files"):
        Checkpoint.open(tmp_path)
    with pytest.raises(LaunchError, match="no file"):
        Checkpoint.open(tmp_path / "missing.gguf")


def test_quantize_is_refused_where_it_would_round_nothing(tmp_path):
    save_tiny_model("llama", tmp_path, hidden_size=48, intermediate_size=80, head_dim=12)
    with pytest.raises(LaunchError, match="groups of 32"), serve_in_thread(model=str(tmp_path), quantize="int4"):
        pass
