"""What the formats that live in safetensors files share: their tensors, and the keys of their configs."""

from collections import UserDict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

# Which modules were quantised, and how finely. Each module's own tensors show that too.
_LAYOUT = {
    *("quant_method", "method", "provider", "autoround_version", "meta", "lm_head", "dynamic", "extra_config"),
    *("modules_to_not_convert", "modules_to_convert", "ignore", "ignored_layers", "modules_in_block_to_quantize"),
    *("block_name_to_quantize", "to_quant_block_names", "quant_block_list", "regex_config", "supported_types"),
    *("bits", "group_size", "sym", "desc_act", "data_type", "scale_dtype", "pack_dtype"),
}
# How the codes were found: by AutoGPTQ, Optimum or transformers, by GPTQModel, and by auto-round.
_CALIBRATION = {
    *("damp_percent", "damp_auto_increment", "static_groups", "true_sequential", "act_group_aware", "mse"),
    *("dataset", "tokenizer", "batch_size", "pad_token_id", "model_seqlen", "cache_block_outputs"),
    *("module_name_preceding_first_block", "model_name_or_path", "model_file_base_name"),
    *("hyb_act", "v2", "v2_alpha", "gptaq", "gptaq_alpha", "pack_impl", "offload_to_disk", "offload_to_disk_path"),
    *("amp", "iters", "lr", "minmax_lr", "nsamples", "seqlen", "gradient_accumulate_steps", "low_gpu_mem_usage"),
    *("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "train_bs", "model_free"),
}
# Which of another library's kernels run it.
_KERNELS = {
    *("backend", "use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config", "max_input_length"),
    *("do_fuse", "fuse_max_seq_len", "modules_to_fuse", "dequantize", "run_compressed", "use_optimized_inference"),
}
# How activations and the KV cache may be rounded too. Here they keep the server's dtype.
_ACTIVATIONS = {
    *("activation", "activation_scheme", "activation_scale_ub", "act_per_tensor", "kv_cache_scheme"),
    *("act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_sym", "attention_input_activations"),
    *("static_attention_dtype", "static_attention_granularity", "static_kv_dtype", "static_kv_granularity"),
}
# The keys of a `quantization_config` that change nothing in how its tensors are read.
HARMLESS_KEYS = _LAYOUT | _CALIBRATION | _KERNELS | _ACTIVATIONS


def check_keys(settings: Mapping[str, Any], known: Collection[str], where: str = "quantization_config") -> None:
    """Writers list each feature that they have, so a key that is null, false or empty may be unknown."""
    for key, value in settings.items():
        if value and key not in known:
            raise ValueError(
                f"its {where} has {key}={value!r:.100}, which isn't applied here: use a checkpoint made without it"
            )


class StoredTensors(UserDict[str, Any]):
    """No file is mapped: a tensor on a mapping would change with its file, or crash the process if that shrank."""

    def __init__(self, paths: Sequence[Path]) -> None:
        files = [safe_open(path, "pt", backend="pread") for path in paths]
        self.data = {name: file for file in files for name in file.offset_keys()}  # what holds each tensor
        self.dtypes = {name: file.get_slice(name).get_dtype() for name, file in self.data.items()}  # such as "F32"

    def __getitem__(self, name: str) -> Tensor:
        return self.data[name].get_tensor(name)


class Format(Protocol):
    """Made from a config's `quantization_config`. A variant that it can't read raises a `ValueError` then."""

    def weight_named_by(self, key: str, stored: StoredTensors) -> str | None:
        """If this tensor holds a weight's codes: the name that the weight would have as floats."""

    def side_tensors(self, key: str, stored: StoredTensors) -> Sequence[str]:
        """The names of what `read` takes beside the codes, if it is there."""

    def read(self, key: str, stored: StoredTensors) -> Tensor: ...


def bit_fields(packed: Tensor, bits: int, count: int | None = None) -> Tensor:
    """The first `count` fields of each row, as uint8. A row is one stream of bits, lowest first."""
    stream = packed.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        fields = torch.stack([stream >> shift for shift in range(0, 8, bits)], dim=-1).flatten(-2)
    else:
        starts = torch.arange(0, stream.shape[-1] * 8 - bits + 1, bits)
        low, high = (stream[..., (starts // 8 + step).clamp(max=stream.shape[-1] - 1)].short() for step in (0, 1))
        fields = ((low | high << 8) >> (starts % 8).short()).to(torch.uint8)
    return (fields & ((1 << bits) - 1))[..., :count]


def grid_of(values: Tensor, codes: Tensor, block: Sequence[int] | None = None) -> tuple[Tensor, int]:
    """From values by tensor, output, group or block, to `[..., outputs, groups]` and a group's size."""
    *leading, outputs, inputs = codes.shape
    values = values.reshape(*leading, -1, 1) if values.ndim < codes.ndim else values
    height, width = block or (-(-outputs // values.shape[-2]), -(-inputs // values.shape[-1]))
    is_even = outputs % values.shape[-2] == inputs % values.shape[-1] == 0  # else only `block` tells the sizes
    if values.shape[-2] != -(-outputs // height) or not (block or is_even):
        raise ValueError(f"{list(values.shape)} scales don't fit {list(codes.shape)} weights")
    return values.repeat_interleave(height, dim=-2)[..., :outputs, :], width


def powers_of_two(exponents: Tensor) -> Tensor:
    """From the E8M0 bytes of the microscaling formats."""
    return torch.exp2(exponents.view(torch.uint8).float() - 127).bfloat16()
