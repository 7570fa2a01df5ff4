"""FP8 and MXFP4, as transformers and GPTQModel save them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from omni.kernels.quantized import from_codes
from omni.kernels.schemes import FP4_LEVELS, Scheme
from omni.models.formats.stored import HARMLESS_KEYS, StoredTensors, bit_fields, check_keys, grid_of, powers_of_two

_KIND_KEYS = "fmt", "format", "checkpoint_format", "expert_dtype", "store_dtype"
_SCALE_KEYS = "weight_block_size", "weight_scale_semantics", "weight_scale_method", "weight_per_tensor", "scale_fmt"


class Fp8:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        for key in _KIND_KEYS:
            if (kind := settings.get(key)) not in (None, "fp8", "e4m3", "float8_e4m3fn"):
                raise ValueError(f"it is quantized with FP8 whose {key} is {kind}, and only e4m3 loads")
        if (semantics := settings.get("weight_scale_semantics")) not in (None, "inverse"):
            raise ValueError(f'its weight_scale_semantics is {semantics!r}, and only "inverse" is known')
        check_keys(settings, {*_KIND_KEYS, *_SCALE_KEYS, "is_checkpoint_fp8_serialized", *HARMLESS_KEYS})
        # Only GPTQModel's scales divide. Its blocks may differ by module, but always tile a weight.
        self._divides = semantics == "inverse"
        self._block = None if self._divides else settings.get("weight_block_size")

    def weight_named_by(self, key: str, stored: StoredTensors) -> str | None:
        return key if stored.dtypes[key] == "F8_E4M3" else None

    def side_tensors(self, key: str, stored: StoredTensors) -> list[str]:
        return [f"{key}_scale" if f"{key}_scale" in stored and not self._divides else f"{key}_scale_inv"]

    def read(self, key: str, stored: StoredTensors) -> Tensor:
        values, scales = stored[key], stored[self.side_tensors(key, stored)[0]]
        scales = powers_of_two(scales) if scales.dtype in (torch.uint8, torch.float8_e8m0fnu) else scales
        scales = scales.float().reciprocal() if self._divides else scales
        return fp8_weight(values, scales, self._block if scales.ndim == values.ndim else None)


class Mxfp4:
    """Only experts are quantised, and their modules keep them transposed."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        check_keys(settings, HARMLESS_KEYS)

    def weight_named_by(self, key: str, stored: StoredTensors) -> str | None:
        return key.removesuffix("_blocks") if key.endswith("_blocks") else None

    def side_tensors(self, key: str, stored: StoredTensors) -> list[str]:
        return [key.removesuffix("blocks") + "scales"]

    def read(self, key: str, stored: StoredTensors) -> Tensor:
        return fp4_weight(stored[key].flatten(-2), powers_of_two(stored[self.side_tensors(key, stored)[0]])).mT


def fp8_weight(values: Tensor, scales: Tensor, block: Sequence[int] | None) -> Tensor:
    scales, size = grid_of(scales.float() if scales.itemsize == 1 else scales, values, block)
    return from_codes(Scheme(8, size, scales.dtype, is_fp8=True), values.view(torch.uint8), scales[..., None])


def fp4_weight(packed: Tensor, scales: Tensor, overall: Tensor | None = None) -> Tensor:
    """`overall` multiplies every scale."""
    codes = bit_fields(packed, 4)
    scales, size = grid_of(scales.float() / 2, codes)  # since the levels are doubled
    outer = None if overall is None else grid_of(overall, codes)[0][..., None]
    return from_codes(Scheme(4, size, torch.bfloat16, levels=FP4_LEVELS), codes, scales[..., None], outer)
