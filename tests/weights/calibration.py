"""What llm-compressor does to a model, for any release of compressed-tensors."""

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests.tiny_models import Reference


def _group(bits, target, **weights):
    return {"targets": [target], "weights": {"num_bits": bits, "strategy": "group", "group_size": 32} | weights}


MIXED_BITS = {
    "three": _group(3, "re:.*[qk]_proj"),
    "five": _group(5, "re:.*v_proj", symmetric=False),
    "six": _group(6, "re:.*o_proj", strategy="channel", group_size=None),
    "seven": _group(7, "model.layers.0.mlp.up_proj"),
    "eight": _group(8, "Linear"),
}


@torch.no_grad()
def calibrate(model):
    """Gives the weights that the library's own quantiser says the result stands for."""
    rounded = {}
    for path, module in ((path, each) for path, each in model.named_modules() if hasattr(each, "weight_scale")):
        (rows, columns), weight = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1), module.weight
        blocks, args = weight.view(rows, len(weight) // rows, columns, -1), module.quantization_scheme.weights
        least, most, overall = blocks.amin((1, 3)), blocks.amax((1, 3)), None
        if hasattr(module, "weight_global_scale"):
            overall = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
        scales, zeros = calculate_qparams(least, most, args, overall)
        module.weight_scale.copy_(scales.view(module.weight_scale.shape))
        module.weight_zero_point.copy_(zeros.view(module.weight_scale.shape))
        rounded[f"{path}.weight"] = fake_quantize(
            weight, module.weight_scale, module.weight_zero_point, args, global_scale=overall
        )
    return rounded


def compress(folder, target, groups, *, is_compressed=True):
    """As llm-compressor does. `groups` may be a preset's name. Gives the weights that the result stands for."""
    model = Reference(folder).model
    groups = {"all": preset_name_to_scheme(groups, ["Linear"])} if isinstance(groups, str) else groups
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    expected, compressor = calibrate(model), ModelCompressor.from_pretrained_model(model)
    if is_compressed:
        compressor.compress_model(model)
    model.save_pretrained(target)
    compressor.update_config(target)
    return expected
