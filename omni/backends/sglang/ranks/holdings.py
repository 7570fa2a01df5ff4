"""What the server has every rank keep: the matrices of loaded things, adapters, and new weights."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.model_executor.model_runner_components.weight_updater import _unsupported_derived_weight_cache_error
from torch import Tensor

from omni.backends.sglang.ranks.parts import num_padding
from omni.backends.sglang.relay_messages import Adapter, Hold, Matrix, Release, Weights
from omni.program.operations import Constant
from omni.runner.torch_device import TorchDevice
from omni.runtime.tensors import as_tensor

_IN_BLOCK = re.compile(r"(?:^|\.)(layers\.\d+\..+)")  # SGLang and transformers differ in what comes before
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_OF_MLP = ("gate_proj", "up_proj", "gate_up_proj", "down_proj")
_LAST = ("o_proj", "down_proj")  # of their branches

Factors = Mapping[str, tuple[np.ndarray, np.ndarray]]


class Holdings:
    def __init__(self, runner: Any, device: TorchDevice) -> None:
        self.matrices: dict[int, Constant] = {}
        self._runner, self._device = runner, device
        self._adapters: dict[int, LoRARef] = {}

    def take(self, command: Hold | Release) -> None:
        """Between steps."""
        match command:
            case Hold(number, Matrix(values)):
                self.matrices[number] = Constant((), values)
                try:
                    self._device.hold(self.matrices[number])
                except torch.OutOfMemoryError:
                    raise ValueError("the device has no room for it: lower --gpu-memory-utilization") from None
            case Hold(number, Adapter(factors)):
                self._load_adapter(number, factors)
            case Hold(_, Weights(arrays)):
                self._update(arrays)
            case Release(number):
                self.matrices.pop(number, None)
                if number in self._adapters:
                    self._runner.unload_lora_adapter(self._adapters.pop(number))

    def _update(self, arrays: Mapping[str, np.ndarray]) -> None:
        """In one call, as at launch, since a loader may fuse tensors. They stay on the host until it has cut them."""
        updater, model = self._runner.weight_updater, self._runner.model
        if (error := _unsupported_derived_weight_cache_error(model)) is not None:
            raise ValueError(error)
        updater.begin_weight_update()
        model.load_weights([(name, as_tensor(array)) for name, array in arrays.items()])
        if (error := updater.end_weight_update(run_post_load=False)) is not None:
            raise ValueError(error)
        for module in (each for each in model.modules() if hasattr(each, "fuse_scale")):
            module.fuse_scale()  # Gemma 4's router would keep the scale that it folded in at its first step

    def _load_adapter(self, number: int, factors: Factors) -> None:
        rank = max(len(down) for down, _ in factors.values())
        tensors = dict(self._padded(factors, rank))
        modules = sorted({name.split(".")[-3] for name in tensors})
        settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": modules}
        reference = LoRARef(lora_id=str(number), lora_name=str(number), lora_path=str(number), pinned=False)
        if not (result := self._runner.load_lora_adapter_from_tensors(reference, tensors, settings)).success:
            raise ValueError(f"SGLang refused the adapter: {result.error_message}")
        self._adapters[number] = reference

    def _padded(self, factors: Factors, rank: int) -> Iterator[tuple[str, Tensor]]:
        """As SGLang needs them: of one rank, and for all the parts of a fused product or for none.

        It would pass over a module that it lacks, and meet a wrong size only in a step.
        """
        unused = {found[1] if (found := _IN_BLOCK.search(name)) else name: name for name in factors}
        for path, module in (each for block in self._runner.lora_manager.lora_modules for each in block.items()):
            if (found := _IN_BLOCK.search(path)) is None or not hasattr(base := module.base_layer, "input_size"):
                continue
            owner, _, last = found[1].rpartition(".")
            parts = dict(zip(_FUSED.get(last, [last]), _outputs_of(base), strict=False))
            parts = {last: sum(parts.values())} if found[1] in unused else parts  # the checkpoint fuses them too
            for part, outputs in parts.items() if any(f"{owner}.{each}" in unused for each in parts) else ():
                down, up = torch.zeros(rank, base.input_size), torch.zeros(outputs, rank)
                if (name := unused.pop(f"{owner}.{part}", None)) is not None:
                    own_down, own_up = map(torch.from_numpy, factors[name])
                    sizes = self._unpadded(part, base.input_size, outputs)
                    if (own_down.shape[1], len(own_up)) != sizes:
                        raise ValueError(
                            f"the adapter of {name} goes from {own_down.shape[1]} to {len(own_up)} values, and this "
                            f"model's from {sizes[0]} to {sizes[1]}: is it for another model?"
                        )
                    down[: len(own_down), : sizes[0]], up[: sizes[1], : len(own_down)] = own_down, own_up
                prefix = f"base_model.model.{path.removesuffix(last)}{part}"
                yield from ((f"{prefix}.lora_A.weight", down), (f"{prefix}.lora_B.weight", up))
        if unused:
            raise ValueError(
                f"the adapter changes {min(unused.values())!r:.200}, and SGLang adapts only the projections of this "
                "model's attention and dense MLPs: merge it into the model, or use --backend native"
            )

    def _unpadded(self, part: str, inputs: int, outputs: int) -> tuple[int, int]:
        """A product's sizes in the checkpoint. SGLang may widen them, so that they divide among a CPU's ranks."""
        padding = partial(num_padding, self._runner.model_config.hf_text_config, "mlp_act" if part in _OF_MLP else "z")
        return (inputs - padding(inputs), outputs) if part in _LAST else (inputs, outputs - padding(outputs))


def _outputs_of(product: Any) -> list[int]:
    """Of each of its parts, over all the ranks."""
    if hasattr(product, "total_num_kv_heads"):
        keys = product.total_num_kv_heads
        return [product.total_num_heads * product.head_size, keys * product.head_size, keys * product.v_head_size]
    return list(getattr(product, "output_sizes", None) or [product.output_size])
