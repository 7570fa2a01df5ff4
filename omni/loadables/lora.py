"""A LoRA adapter, as the arrays that a server needs."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from safetensors import SafetensorError

from omni.loadables import read_floats
from scheduling.capture import as_floats

# The last part of each pattern is the adapter's own name in PEFT, which some trainers leave in.
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])(?:\.\w+)?\.weight|embedding_([AB])(?:\.\w+)?)")
_COPY = re.compile(r"\.modules_to_save(\.\w+)?(?=\.\w+$)")
_ORIGINAL = re.compile(r"\.(base_layer|original_module)(?=\.\w+$)")

_READ_FIELDS = {"peft_type", "init_lora_weights", "lora_alpha", "alpha_pattern", "use_rslora", "modules_to_save"}
_HARMLESS_FIELDS = {
    # What the tensors show too.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("fan_in_fan_out", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    # Where it came from.
    *("base_model_name_or_path", "revision", "auto_mapping", "task_type", "peft_version"),
    # How it was trained, by PEFT, and then by ms-swift or Unsloth.
    *("inference_mode", "lora_dropout", "merge_weights", "runtime_config", "megatron_config", "megatron_core"),
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "unsloth_training_method", "unsloth_load_in_4bit"),
    # What applies only under an `init_lora_weights` or a variant that is checked by itself.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "qalora_group_size"),
}
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


class Lora(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A LoRA adapter, to give to `Client.load`.

    `down` and `up` map each module's name to an array, `[rank, inputs]` and `[outputs, rank]` respectively. The adapter
    adds `rows @ down.T @ up.T` to that module's output. The inputs of an embedding are its tokens.

    `weights` and `base_weights` map a tensor's name to a whole array, which takes its place for the adapter's requests.
    They differ only where two modules share a tensor: `weights` changes the named module, and `base_weights` both.
    """

    down: dict[str, np.ndarray]
    up: dict[str, np.ndarray]
    weights: dict[str, np.ndarray] = {}
    base_weights: dict[str, np.ndarray] = {}

    def __post_init__(self) -> None:
        for field in self.__struct_fields__:
            setattr(self, field, {name: as_floats(each) for name, each in getattr(self, field).items()})

    @classmethod
    def from_peft(cls, folder: str | os.PathLike[str]) -> Self:
        """Read an adapter from a folder that PEFT's `save_pretrained` wrote. Raises `ValueError` if it can't be served.

        Each module's scaling is folded into `up`.
        """
        path = Path(folder).expanduser()
        lora = cls({}, {})
        try:
            settings = json.loads((path / "adapter_config.json").read_bytes())
            _check_settings(settings)
            for key, values in read_floats(path / "adapter_model.safetensors").items():
                lora._add(key.removeprefix("base_model.model."), values, settings)
        except (OSError, ValueError, SafetensorError, AttributeError, TypeError, ArithmeticError, re.error) as error:
            raise ValueError(f"{path} is no LoRA adapter that can be served, in safetensors: {error}") from None
        lora.check()
        return lora

    def check(self) -> None:
        if not (self.down or self.weights) or self.down.keys() != self.up.keys():
            odd = min(self.down.keys() ^ self.up.keys(), default="any module")
            raise ValueError(f"an adapter needs both `down` and `up` for each module, and lacks one for {odd:.200}")
        for name, down in self.down.items():
            up = self.up[name]
            if down.ndim != 2 or up.ndim != 2 or not 0 < len(down) == up.shape[1]:
                shapes = f"{list(down.shape)} and {list(up.shape)}"
                raise ValueError(
                    f"{name:.200} has the shapes {shapes}: they must be [rank, inputs] and [outputs, rank]"
                )
        for arrays in self.down, self.up, self.weights, self.base_weights:
            for name, values in arrays.items():
                if not np.isfinite(values).all():
                    raise ValueError(f"the adapter of {name:.200} holds NaN or infinity")

    def _add(self, key: str, values: np.ndarray, settings: Mapping[str, Any]) -> None:
        if factor := _FACTOR.fullmatch(key):
            name, is_down = factor[1], "A" in factor.groups()[1:]
            arrays = self.down if is_down else self.up
            values = values if is_down else values * _scaling(settings, name, values.shape[-1])
        elif ".lora_" in key:
            raise ValueError(f"it holds {key}, which plain LoRA doesn't have: merge it into its model instead")
        elif _ORIGINAL.search(key):
            name, arrays = _ORIGINAL.sub("", key), self.base_weights
        else:
            name = _COPY.sub("", key)
            arrays = self.weights if _is_in_saved_module(settings, name) else self.base_weights
        if not np.array_equal(arrays.setdefault(name, values), values, equal_nan=True):
            raise ValueError(f"it holds {key} twice, with different values: save one adapter to a folder")


def _check_settings(settings: Mapping[str, Any]) -> None:
    if (kind := settings.get("peft_type")) != "LORA":
        raise ValueError(f"its peft_type is {kind}")
    for field, value in settings.items():
        if value and field not in _READ_FIELDS | _HARMLESS_FIELDS:  # PEFT writes every variant's field, on or off
            raise ValueError(f"it has {field}, which isn't applied here: merge it into its model instead")
    if str(start := settings.get("init_lora_weights") or False).lower() not in _STARTS_THAT_KEEP_THE_BASE:
        raise ValueError(
            f"its init_lora_weights is {start}, and only {', '.join(_STARTS_THAT_KEEP_THE_BASE)} are known to leave "
            "the base weights alone: have PEFT convert it to plain LoRA, or merge it into its model"
        )


def _is_in_saved_module(settings: Mapping[str, Any], name: str) -> bool:
    """PEFT saves each module whose path ends with one that is listed."""
    return any(f"{listed}." in name for listed in settings.get("modules_to_save") or ())


def _scaling(settings: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return float(next(own, settings.get("lora_alpha", 8)) / (rank**0.5 if settings.get("use_rslora") else rank))
