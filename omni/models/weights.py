"""Tensors by checkpoint name, one at a time, so that loading never holds a second copy of the model."""

import re
import zlib
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from omni.checkpoint import Checkpoint
from omni.errors import LaunchError
from omni.models.deferred import stored
from omni.models.formats import tensor_readers

# What older releases of transformers saved, and a model now derives from its config.
_DERIVED = re.compile(
    r"(inv_freq|(cos|sin)_cached|position_ids|token_type_ids|embed_positions(\.weights)?|causal_mask|_extra_state"
    r"|masked_bias|(^|\.)(self_)?(attn|attention)\.bias)$"
)
# Heads that only read the states: for values, labels or tokens further ahead.
_OTHER_HEADS = re.compile(
    r"^(v_head|value_head|score|classifier|qa_outputs|multiple_choice_head|medusa_head)\.|(^|\.)mtp(_\w+)?\."
)
# For rounding activations and the KV cache, which keep the server's dtype.
_ACTIVATION_SCALES = re.compile(
    r"[._](input|output|activation|act|q|k|v|kv|prob)_(global_)?(scale(_inv|_ub)?|zero_point)$"
)
_BLOCK = re.compile(r"^(?:model\.|language_model\.)*layers\.(\d+)\.")


class Weights(Protocol):
    def __contains__(self, name: str) -> bool:
        """Whether the checkpoint stores this tensor."""

    def read(self, name: str, *shape: int) -> Tensor:
        """A new tensor on the device, in the checkpoint's dtype."""


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self._readers = tensor_readers(checkpoint)
        self.unread = set(self._readers)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def tensor(self, name: str) -> Tensor:
        """In new memory on the host."""
        self.unread.discard(name)
        return self._readers[name]()

    def read(self, name: str, *shape: int) -> Tensor:
        key = name if name in self else name.removeprefix("model.")  # as saved from a model without its head
        if key not in self:
            raise missing_tensor(self._checkpoint.name, name)
        tensor = self.tensor(key)
        if tensor.shape != shape:
            raise misshapen_tensor(self._checkpoint.name, name, tensor.shape, shape)
        return tensor.to(self._device)

    def check_all_read(self, is_expected: Callable[[str], object]) -> None:
        """Once a model is built. A tensor that it passed over was probably meant to change its results."""
        unknown = [name for name in self.unread if not (is_expected(name) or self._may_go_unread(name))]
        if unknown:
            others = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            raise LaunchError(
                f"model {self._checkpoint.name!r} holds the tensor {min(unknown)}{others}, which its config.json has "
                "no use for: mend the config, or save the model again without what it doesn't need"
            )

    def _may_go_unread(self, name: str) -> bool:
        """Whether a checkpoint may hold this tensor although its model never reads it."""
        if shapes_no_state(name) or _predicts_further_ahead(self._checkpoint, name):
            return True
        if self._checkpoint.quantization_config is not None and _ACTIVATION_SCALES.search(name):
            return True
        return name.endswith(".bias") and not self._readers[name]().any()  # AutoGPTQ gives every layer one


class ModuleWeights:
    """Takes each tensor out of a loaded module as it is read, so that a model is never in memory twice."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = {name for name, _ in model.named_parameters()}  # a tied weight's first only

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def read(self, name: str, *shape: int) -> Tensor:
        path, _, own = name.rpartition(".")
        tensor = stored(self._model.get_parameter(name).detach())
        setattr(self._model.get_submodule(path), own, None)
        return tensor


class DummyWeights:
    """Seeded random weights. A tensor depends only on its name, shape and dtype, and on the type of device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._generator = torch.Generator(device)
        self._dtype = dtype

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int) -> Tensor:
        if len(shape) > 1:
            mean, std = 0.0, shape[-1] ** -0.5  # a product keeps the scale of its input
        else:
            mean, std = (0.0 if name.endswith("bias") else 1.0), 0.1
        self._generator.manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, dtype=self._dtype, device=self._generator.device)
        return tensor.normal_(mean, std, generator=self._generator)

    @torch.no_grad()
    def fill(self, model: nn.Module) -> None:
        """Give a transformers model the weights that `load_model` draws for the same config."""
        for name, parameter in model.named_parameters():
            parameter.copy_(self.read(name, *parameter.shape))


def missing_tensor(model: str, name: str) -> LaunchError:
    return LaunchError(f"model {model!r} lacks the tensor {name}, which its config.json calls for")


def misshapen_tensor(model: str, name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> LaunchError:
    return LaunchError(f"model {model!r} stores {name} as {list(shape)}, but its config.json implies {list(expected)}")


def shapes_no_state(name: str) -> bool:
    """For a tensor that the model has no place for: whether its name alone shows that."""
    return bool(_DERIVED.search(name) or _OTHER_HEADS.search(name))


def _predicts_further_ahead(checkpoint: Checkpoint, name: str) -> bool:
    """DeepSeek and its like number those blocks on from the model's own."""
    config, block = checkpoint.config.get("text_config") or checkpoint.config, _BLOCK.match(name)
    depth, count = config.get("num_hidden_layers") or 0, config.get("num_nextn_predict_layers") or 0
    return block is not None and depth <= int(block[1]) < depth + count
