"""Writes more of `written/`, with libraries that can't be installed beside ours. Put one of them on PYTHONPATH.

python -m tests.weights.write_variants autoawq             # 0.2.9
python -m tests.weights.write_variants gptqmodel           # 7.7.0
python -m tests.weights.write_variants compressed-tensors  # 0.13.0
"""

import importlib.util
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from tests.model_types import load_reference, save_tiny_type
from tests.weights.write_checkpoints import PROMPT, WRITTEN

SHAPE = {"num_hidden_layers": 1, "hidden_size": 64, "tie_word_embeddings": True}
# The activation that AutoAWQ scales, and the layer after it.
SCALED = {"starcoder2": ("mlp.act", "mlp.c_proj"), "falcon": ("mlp.act", "mlp.dense_4h_to_h")}
SCALED["bloom"] = "mlp.gelu_impl", "mlp.dense_4h_to_h"
FP8_SCALES = {"row": None, "tensor": None, "block": [32, 32]}


def tiny(model_type, scratch):
    folder = save_tiny_type(model_type, scratch / model_type, **SHAPE)
    return load_reference(folder).half().float(), json.loads((folder / "config.json").read_text())


def linears_of(model):
    return {path: each for path, each in model.named_modules() if isinstance(each, torch.nn.Linear) and "." in path}


def save(name, model, config, settings, coded):
    """`model` computes what the result stands for. `coded` has each quantised module's tensors."""
    tensors = {key: each.half() for key, each in model.named_parameters() if key.rpartition(".")[0] not in coded}
    tensors |= {f"{path}.{key}": each.contiguous() for path, own in coded.items() for key, each in own.items()}
    (target := WRITTEN / name).mkdir(exist_ok=True)
    save_file(tensors, target / "model.safetensors")
    (target / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    np.save(target / "final.npy", model.base_model(torch.tensor([PROMPT])).last_hidden_state[0])


def import_without_running(*names):
    """Their `__init__` imports every model that they know, and those need other releases of what we install."""
    for name in names:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def write_autoawq(scratch):
    import_without_running("awq", "awq.modules.linear", "awq.models")
    from awq.models._config import AwqConfig
    from awq.modules.act import ScaledActivation
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    for model_type, (activation, following) in SCALED.items():
        model, config = tiny(model_type, scratch)
        linears, coded = linears_of(model), {}
        path = next(each for each in linears if each.endswith(following))
        scales = torch.randn(linears[path].in_features).mul(0.5).exp().half().float()
        linears[path].weight *= scales
        path = path.removesuffix(following) + activation
        model.set_submodule(path, ScaledActivation(model.get_submodule(path), scales))
        for path, linear in linears.items():
            groups = linear.weight.view(linear.out_features, -1, 32)
            steps = ((groups.amax(2) - groups.amin(2)) / 15).half().float()
            zeros = (-groups.amin(2) / steps).round().clamp(0, 15)
            groups.copy_(groups.clamp((-zeros * steps)[..., None], ((15 - zeros) * steps)[..., None]))
            packed = WQLinear_GEMM.from_linear(linear, 4, 32, scales=steps.T, zeros=zeros.T)
            linear.weight.copy_(dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T)
            coded[path] = packed.state_dict()
        save(f"awq-{model_type}", model, config, AwqConfig(q_group_size=32).to_transformers_dict(), coded)


def write_gptqmodel(scratch):
    import_without_running("gptqmodel", "gptqmodel.models")
    sys.modules["gptqmodel"].DEBUG_ON = False
    from gptqmodel.nn_modules.qlinear.fp8 import TorchFP8Linear
    from gptqmodel.quantization.config import FP8Config

    for method, block in FP8_SCALES.items():
        model, config = tiny("llama", scratch)
        settings, coded = FP8Config(weight_scale_method=method, weight_block_size=block, offload_to_disk=False), {}
        for path, linear in linears_of(model).items():
            sizes = linear.in_features, linear.out_features
            packed = TorchFP8Linear(8, -1, True, False, *sizes, **settings.quant_linear_init_kwargs())
            packed.pack(linear, None, None)
            linear.weight.copy_(packed.dequantize_weight().T)
            coded[path] = packed.state_dict()
        save(f"fp8-inverse-{method}", model, config, settings.to_dict(), coded)


def write_compressed_tensors(scratch):
    """Seven bits take as many words as eight there, so only the targets tell those two apart."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    from tests.weights.calibration import MIXED_BITS, calibrate

    model, config = tiny("llama", scratch)
    apply_quantization_config(model, QuantizationConfig(config_groups=MIXED_BITS, ignore=["lm_head"]))
    rounded = calibrate(model)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    tensors = compressor.compress(model)
    compressor.update_config(scratch / "llama")
    settings = json.loads((scratch / "llama/config.json").read_text())["quantization_config"]
    model, _ = tiny("llama", scratch)
    model.load_state_dict(rounded, strict=False)
    coded = {
        path: {key.removeprefix(f"{path}."): each for key, each in tensors.items() if key.startswith(f"{path}.")}
        for path in linears_of(model)
    }
    save("compressed-0.13", model, config, settings, coded)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        globals()[f"write_{sys.argv[1].replace('-', '_')}"](Path(scratch))
