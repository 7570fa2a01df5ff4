"""GPTQ and AWQ: integer codes packed into words, with a scale and a zero for each group."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from omni.kernels.quantized import from_codes
from omni.kernels.schemes import Scheme
from omni.models.formats.stored import HARMLESS_KEYS, StoredTensors, bit_fields, check_keys

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of each of its eight outputs


class _Packed:
    _SIDES: tuple[str, ...]

    def weight_named_by(self, key: str, stored: StoredTensors) -> str | None:
        return key.removesuffix("qweight") + "weight" if key.endswith(".qweight") else None

    def side_tensors(self, key: str, stored: StoredTensors) -> list[str]:
        return [key.removesuffix("qweight") + side for side in self._SIDES]


def _words(key: str, stored: StoredTensors) -> Tensor:
    if stored.dtypes[key] != "I32":
        raise ValueError(f"its pack_dtype is {stored.dtypes[key]}, and only int32 loads")
    return stored[key]


class Gptq(_Packed):
    _SIDES = "scales", "qzeros", "g_idx"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        variant = "marlin" if settings.get("is_marlin_format") else settings.get("checkpoint_format") or "gptq"
        if (variant := settings.get("format") or variant) not in ("gptq", "gptq_v2"):
            raise ValueError(f"it is quantized with GPTQ in the layout {variant}, and only gptq and gptq_v2 load")
        check_keys(settings, {"format", "checkpoint_format", *HARMLESS_KEYS})
        self._stores_zeros_less_one = variant == "gptq"
        self._group_size, self._is_reordered = settings.get("group_size", -1), settings.get("desc_act")

    def read(self, key: str, stored: StoredTensors) -> Tensor:
        stem, words = key.removesuffix("qweight"), _words(key, stored)
        scales, groups = stored[f"{stem}scales"].T, stored.get(f"{stem}g_idx")
        zeros = stored[f"{stem}qzeros"]
        # A module may have its own bits and groups.
        bits = zeros.shape[1] * 32 // len(scales) if groups is None else len(words) * 32 // len(groups)
        if bits not in (2, 3, 4, 8):
            raise ValueError(f"it has {bits} bits, and GPTQ loads at 2, 3, 4 and 8")
        if self._stores_zeros_less_one and bits != 3:  # the ones were taken from whole words, with borrows
            zeros = zeros + (2**32 - 1) // (2**bits - 1)
        zeros = bit_fields(zeros, bits, len(scales))
        if self._stores_zeros_less_one and bits == 3:
            zeros = (zeros + 1) % 8
        codes = bit_fields(words.T, bits, None if groups is None else len(groups))
        if groups is None:
            if self._is_reordered and scales.shape[1] > 1:
                raise KeyError(f"{stem}g_idx")
            inputs, count = codes.shape[1], scales.shape[1]
            is_as_declared = self._group_size > 0 and -(-inputs // self._group_size) == count
            groups = torch.arange(inputs) // (self._group_size if is_as_declared else inputs // count)
        return integer_weight(bits, codes, scales, zeros.T, groups=groups)


class Awq(_Packed):
    """An activation's `scales` are a module of their own: see `transformers/pretrained.py`."""

    _SIDES = "scales", "qzeros"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        layout_keys, bits = ("format", "checkpoint_format", "version"), settings.get("bits") or settings.get("w_bit", 4)
        variants = [str(settings.get(key) or "gemm").lower() for key in layout_keys]
        variants += ["llm-awq"] if settings.get("backend") == "llm-awq" else []
        if (variant := next((each for each in variants if each != "gemm"), "gemm"), bits) != ("gemm", 4):
            raise ValueError(
                f"it is quantized with AWQ in the layout {variant} at {bits} bits, and only gemm at 4 loads"
            )
        check_keys(settings, {*layout_keys, "zero_point", "w_bit", "q_group_size", *HARMLESS_KEYS})
        self._has_zeros = settings.get("zero_point", True)

    def read(self, key: str, stored: StoredTensors) -> Tensor:
        def by_output(words: Tensor) -> Tensor:
            return bit_fields(words, 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T

        stem = key.removesuffix("qweight")
        codes, scales = by_output(_words(key, stored)), stored[f"{stem}scales"].T
        zeros = stored[f"{stem}qzeros"] if self._has_zeros else stored.get(f"{stem}qzeros")
        size = codes.shape[1] // scales.shape[1]
        return integer_weight(4, codes, scales, None if zeros is None else by_output(zeros), size)


def integer_weight(
    bits: int, codes: Tensor, scales: Tensor, zeros: Tensor | None, size: int = 0, groups: Tensor | None = None
) -> Tensor:
    """Codes and zeros are unsigned. An input's group is given in `groups`, or else follows from the groups' `size`."""
    order = None
    if groups is not None:
        size, inputs = int((groups == 0).sum()), torch.arange(len(groups))
        in_order, order = groups.long().sort(stable=True)
        if not in_order.equal(inputs // size):
            raise ValueError("its groups are of unequal sizes")
        order, codes = (None, codes) if order.equal(inputs) else (order, codes[..., order])
    if zeros is None or bool((zeros == 1 << (bits - 1)).all()):
        return from_codes(Scheme(bits, size, scales.dtype), codes, scales[..., None], order=order)
    factors = torch.stack([scales, zeros.to(scales.dtype)], dim=-1)
    return from_codes(Scheme(bits, size, scales.dtype, "zeros"), codes, factors, order=order)
