"""Undoes what llama.cpp's converter does to a checkpoint's weights. Quantised ones stay coded."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from omni.gguf.names import parts_of
from omni.gguf.tensors import Location, read_tensor
from omni.kernels.quantized import QuantizedWeight

Config = Mapping[str, Any]


def _transposed_order(*sides: int) -> Tensor:
    """The indexes that swap the first two axes of a run of rows with these sides."""
    return torch.arange(torch.Size(sides).numel()).view(sides).transpose(0, 1).flatten()


def _halves_of_heads(weight: Tensor, config: Config) -> Tensor:
    """llama.cpp rotates neighbours in a head, and transformers its two halves."""
    starts = torch.arange(0, len(weight), config["head_dim"])
    return weight.index_select(0, (starts[:, None] + _transposed_order(config["head_dim"] // 2, 2)).flatten())


def _value_order(config: Config, head_dim: int) -> Tensor:
    """llama.cpp deals value heads out to the key heads in turn, and transformers keeps each key head's together."""
    num_keys = config["linear_num_key_heads"]
    return _transposed_order(config["linear_num_value_heads"] // num_keys, num_keys, head_dim)


def _grouped_values(weight: Tensor, config: Config) -> Tensor:
    """Any rows for queries and keys come first."""
    order = _value_order(config, config["linear_value_head_dim"])
    start = len(weight) - len(order)
    return weight.index_select(0, torch.cat([torch.arange(start), start + order]))


def _grouped_inputs(weight: Tensor, config: Config) -> Tensor:
    order = _value_order(config, config["linear_value_head_dim"])
    if config["linear_num_value_heads"] == config["linear_num_key_heads"]:
        return weight
    if isinstance(weight, QuantizedWeight):  # a block of codes may span two heads, so the codes stay where they are
        return weight.like(weight.coded._replace(order=order.argsort()))
    return weight[:, order]


CHANGES: dict[str, Callable[[Tensor, Config], Tensor]] = {
    "halves_of_heads": _halves_of_heads,
    "less_one": lambda weight, _: weight.float() - 1,  # these norms add the 1 themselves
    "log_of_negative": lambda weight, _: weight.neg().log(),
    "grouped_heads": lambda weight, config: weight.index_select(0, _value_order(config, 1)),
    "grouped_values": _grouped_values,
    "grouped_inputs": _grouped_inputs,
    "interleaved": lambda weight, _: weight.index_select(1, _transposed_order(2, weight.shape[1] // 2)),
    "transposed": lambda weight, _: weight.mT,
}


def read_weight(
    path: Path, config: Config, locations: Sequence[Sequence[Any]], changes: Sequence[str], shape: list[int]
) -> Tensor:
    """The arguments after `config` are an entry of the index."""
    pieces = [read_tensor(parts_of(path), Location(*each)) for each in locations]
    weight = torch.cat(pieces, dim=1) if len(pieces) > 1 else pieces[0]  # the experts' gates, and their `up`s
    for change in changes:
        weight = CHANGES[change](weight, config)
    return weight if weight.ndim == len(shape) else weight.reshape(shape)  # the converter drops axes of length 1
