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

from omni.options.tensor_files import read_floats
from scheduling.capture import as_floats

_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.\w+)?\.weight")
# PEFT's settings that, when on, make an adapter more than a sum of low-rank products.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
)
_BASE_CHANGING = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Lora(msgspec.Struct, forbid_unknown_fields=True):
    """A LoRA adapter, to give to `Client.load`.

    `down` and `up` map each module's name to an array, `[rank, inputs]` and `[outputs, rank]` respectively. The adapter
    adds `rows @ down.T @ up.T` to that module's output.
    """

    down: dict[str, np.ndarray]
    up: dict[str, np.ndarray]

    def __post_init__(self) -> None:
        self.down, self.up = ({name: as_floats(each) for name, each in own.items()} for own in (self.down, self.up))

    @classmethod
    def from_peft(cls, folder: str | os.PathLike[str]) -> Self:
        """Read an adapter from a folder that PEFT's `save_pretrained` wrote. Raises `ValueError` if it can't be served.

        Each module's scaling is folded into `up`.
        """
        path = Path(folder).expanduser()
        try:
            settings = json.loads((path / "adapter_config.json").read_bytes())
            _check_settings(settings)
            tensors = read_floats(path / "adapter_model.safetensors")
        except (OSError, ValueError, SafetensorError, AttributeError) as error:
            raise ValueError(f"{path} is no LoRA adapter that can be served, in safetensors: {error}") from None
        down, up = {}, {}
        for key, values in tensors.items():
            if (parts := _KEY.fullmatch(key)) is None:
                raise ValueError(f"{path} holds {key}, and only lora_A and lora_B can be served: merge this adapter")
            if parts[2] == "A":
                down[parts[1]] = values
            else:
                up[parts[1]] = values * _scaling(settings, parts[1], values.shape[-1])
        lora = cls(down, up)
        lora.check()
        return lora

    def check(self) -> None:
        if not self.down or self.down.keys() != self.up.keys():
            odd = min(self.down.keys() ^ self.up.keys(), default="any module")
            raise ValueError(f"an adapter needs both `down` and `up` for each module, and lacks one for {odd:.200}")
        for name, down in self.down.items():
            up = self.up[name]
            if down.ndim != 2 or up.ndim != 2 or not 0 < len(down) == up.shape[1]:
                shapes = f"{list(down.shape)} and {list(up.shape)}"
                raise ValueError(
                    f"{name:.200} has the shapes {shapes}: they must be [rank, inputs] and [outputs, rank]"
                )
            if not (np.isfinite(down).all() and np.isfinite(up).all()):
                raise ValueError(f"the adapter of {name:.200} holds NaN or infinity")


def _check_settings(settings: Mapping[str, Any]) -> None:
    if (kind := settings.get("peft_type")) != "LORA":
        raise ValueError(f"its peft_type is {kind}")
    if variant := next((name for name in _VARIANTS if settings.get(name)), None):
        raise ValueError(f"it has {variant}, so merge it into its model instead")
    if (start := str(settings.get("init_lora_weights")).lower()).startswith(_BASE_CHANGING):
        raise ValueError(f"it began from {start}, which changes the base weights: have PEFT convert it to plain LoRA")


def _scaling(settings: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return float(next(own, settings.get("lora_alpha", 8)) / (rank**0.5 if settings.get("use_rslora") else rank))
