"""compressed-tensors, which llm-compressor writes. Its schemes for activations and for the KV cache don't apply."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni.models.formats.integers import integer_weight
from omni.models.formats.minifloats import fp4_weight, fp8_weight
from omni.models.formats.stored import HARMLESS_KEYS, StoredTensors, bit_fields, check_keys, grid_of, powers_of_two

_VARIANTS = (
    *("dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
    *("mxfp4-pack-quantized", "mxfp8-quantized", "nvfp4-pack-quantized", "mixed-precision"),
)
_KEYS = {"config_groups", "format", "quantization_status", "sparsity_config", "version", "global_compression_ratio"}
_GROUP_KEYS = {"targets", "weights", "input_activations", "output_activations", "format"}
_WEIGHT_KEYS = {"num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder"}
_WEIGHT_KEYS |= {"scale_dtype", "zp_dtype", "observer", "observer_kwargs"}
_SIDES = "scale", "global_scale", "zero_point", "shape", "g_idx"
_FP8_LIMIT = torch.finfo(torch.float8_e4m3fn).max


class _Coding(NamedTuple):
    is_integer: bool
    bits: int
    is_symmetric: bool
    block: tuple[int, ...] | None  # the outputs and inputs that share a scale, unless whole rows do

    def has_scales(self, scales: Tensor, outputs: int, inputs: int) -> bool:
        if self.block is None:
            return scales.ndim < 2 or (scales.shape[-1] == 1 and scales.shape[-2] in (1, outputs))
        return scales.shape[-2:] == (-(-outputs // self.block[0]), -(-inputs // self.block[1]))


class CompressedTensors:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        groups = list((settings.get("config_groups") or {}).values())
        if not all(isinstance(each, dict) for each in groups):
            raise ValueError("its config_groups name presets: save it with compressed-tensors, which spells them out")
        for variant in (each.get("format") for each in (settings, settings.get("sparsity_config") or {}, *groups)):
            if variant not in (None, *_VARIANTS):
                raise ValueError(f"it is compressed as {variant}, and what loads is {', '.join(_VARIANTS[1:-1])}")
        check_keys(settings, _KEYS | HARMLESS_KEYS)
        for group in groups:
            check_keys(group, _GROUP_KEYS, "config_groups")
        self._groups = [
            (each.get("targets") or (), _coding_of(each["weights"])) for each in groups if each.get("weights")
        ]
        self._status = settings.get("quantization_status")

    def weight_named_by(self, key: str, stored: StoredTensors) -> str | None:
        name = key.removesuffix("_packed")
        return name if name.endswith(".weight") and (name != key or f"{name}_scale" in stored) else None

    def side_tensors(self, key: str, stored: StoredTensors) -> list[str]:
        return [f"{key.removesuffix('_packed')}_{side}" for side in _SIDES]

    def read(self, key: str, stored: StoredTensors) -> Tensor:
        name, values = key.removesuffix("_packed"), stored[key]
        if _is_uncoded(values) and self._status in ("compressed", "decompressed"):
            return values  # the library too takes these as they are
        scales = stored[f"{name}_scale"]
        scales = powers_of_two(scales) if scales.dtype is torch.uint8 else scales
        overall, zeros, groups = (stored.get(f"{name}_{side}") for side in ("global_scale", "zero_point", "g_idx"))
        groups = None if groups is None or groups.min() < 0 else groups
        is_packed = values.dtype is torch.int32
        inputs = int(stored[f"{name}_shape"][-1]) if is_packed else values.shape[-1] * (1 + (name != key))
        coding = self._coding_for(name, lambda each: _fits(each, values, scales, inputs))
        if not coding.is_integer and (groups is not None or (zeros is not None and zeros.float().any())):
            raise ValueError("floats can have no zero point or g_idx")
        if overall is None and scales.dtype is torch.float8_e4m3fn:
            raise KeyError(f"{name}_global_scale")
        if values.dtype is torch.uint8:
            return fp4_weight(values, scales, None if overall is None else 1 / overall)
        scales = scales if overall is None else scales.float() / overall
        if _is_uncoded(values):
            values = self._rounded(values, scales, zeros, groups, coding)
        if not coding.is_integer:
            return fp8_weight(values, scales, coding.block)
        if zeros is None and not coding.is_symmetric:
            raise KeyError(f"{name}_zero_point")
        return _integer_weight(values, scales, zeros, groups, coding, inputs)

    def _coding_for(self, name: str, fits: Callable[[_Coding], bool]) -> _Coding:
        """By its tensors where they tell, since a target may use a name that only the loaded model has."""
        fitting = [(targets, coding) for targets, coding in self._groups if fits(coding)]
        if len({coding for _, coding in fitting}) > 1:
            module = name.removesuffix(".weight")
            ranked = [(_rank_of(targets, module), targets, coding) for targets, coding in fitting]
            best = min((rank for rank, *_ in ranked if rank is not None), default=-1)
            fitting = [(targets, coding) for rank, targets, coding in ranked if rank == best]
        if len(codings := {coding for _, coding in fitting}) != 1:
            raise ValueError(f"{len(codings)} of its config_groups describe it, and one must")
        return codings.pop()

    def _rounded(
        self, weight: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None, coding: _Coding
    ) -> Tensor:
        """A model that was calibrated, and saved without compression, rounds its weights in each forward pass."""
        if self._status not in ("calibration", "frozen") or not (coding.is_integer or coding.bits == 8):
            raise ValueError(f"it is not compressed, but {self._status}: save it with save_compressed=True")

        def spread(values: Tensor) -> Tensor:
            grid, size = grid_of(values, weight, coding.block)
            return grid[..., torch.arange(weight.shape[-1]) // size if groups is None else groups.long()]

        levels = weight / spread(scales)
        if not coding.is_integer:
            return levels.clamp(-_FP8_LIMIT, _FP8_LIMIT).to(torch.float8_e4m3fn)
        levels, half = levels if zeros is None else levels + spread(zeros).to(levels.dtype), 1 << (coding.bits - 1)
        return levels.clamp(-half, half - 1).round().to(torch.int8)


def _coding_of(weights: Mapping[str, Any]) -> _Coding:
    check_keys(weights, _WEIGHT_KEYS, "scheme for weights")
    kind, bits = str(weights.get("type", "int")).lower(), weights.get("num_bits", 8)
    if bits not in {"int": range(2, 9), "float": (4, 8)}.get(kind, ()):
        raise ValueError(f"its weights are {kind} at {bits} bits, and what loads is int at 2 to 8, and float at 4 or 8")
    group_size, block = weights.get("group_size") or -1, weights.get("block_structure")
    block = block.split("x") if isinstance(block, str) else block or ((1, group_size) if group_size > 0 else None)
    return _Coding(kind == "int", bits, weights.get("symmetric", True), tuple(map(int, block)) if block else None)


def _is_uncoded(values: Tensor) -> bool:
    return values.is_floating_point() and values.itemsize > 1


def _fits(coding: _Coding, values: Tensor, scales: Tensor, inputs: int) -> bool:
    stored_as = {
        torch.int32: coding.is_integer and values.shape[-1] in _words_for(inputs, coding.bits),
        torch.int8: coding.is_integer,
        torch.uint8: not coding.is_integer and coding.bits == 4,
        torch.float8_e4m3fn: not coding.is_integer and coding.bits == 8,
    }
    return stored_as.get(values.dtype, _is_uncoded(values)) and coding.has_scales(scales, values.shape[-2], inputs)


def _rank_of(targets: Sequence[str], module: str) -> int | None:
    """As the library chooses among groups: by a module's name, then by a pattern, and last by its class."""
    by_pattern = any(each.startswith("re:") and re.match(each[3:], module) for each in targets)
    by_class = ("Embedding" if "embed" in module else "Linear") in targets
    return next((rank for rank, holds in enumerate((module in targets, by_pattern, by_class)) if holds), None)


def _words_for(count: int, bits: int) -> tuple[int, int]:
    """If codes run on from word to word; and if each word's spare bits stay empty, as older releases left them."""
    return -(-count * bits // 32), -(-count // (32 // bits))


def _integer_weight(
    values: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None, coding: _Coding, inputs: int
) -> Tensor:
    bits, half = coding.bits, 1 << (coding.bits - 1)
    running_on, word_by_word = _words_for(inputs, bits)
    if values.dtype is torch.int32 and 32 % bits and running_on == word_by_word:
        raise ValueError(f"with only {inputs} inputs, its size doesn't tell which of two ways packed it")

    def unpacked(signed: Tensor, count: int) -> Tensor:
        if signed.dtype is not torch.int32:
            return (signed.short() + half).to(torch.uint8)
        if values.shape[-1] == running_on:
            return bit_fields(signed, bits, count)
        return bit_fields(signed[..., None], bits).flatten(-2)[..., :count]

    codes = unpacked(values, inputs)
    if zeros is not None:
        zeros = unpacked(zeros.mT, codes.shape[-2]).mT if zeros.dtype is torch.int32 else unpacked(zeros, 0)
        zeros, _ = grid_of(zeros, codes, coding.block)
    scales, size = grid_of(scales, codes, coding.block)
    return integer_weight(bits, codes, scales, zeros, size, groups)
