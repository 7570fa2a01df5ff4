"""What `LiveWeights` must know about one of transformers' models, so that adapters and updates can change it."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from omni.kernels.quantized import QuantizedWeight
from omni.models.adapters import InputTable, Norm
from omni.models.config import UnsupportedError
from omni.models.live_weights import LiveWeights
from omni.models.transformers.pretrained import quiet

_SAMPLE = 256  # values of each weight, since a copy of them all would double the model


def note_adaptable(model: Any, body: nn.Module, live: LiveWeights) -> None:
    """What an adapter can change beside linear layers. Call it while the model still holds its own weights."""
    paths = {module: path for path, module in model.named_modules()}
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    if (scale := _scale_of(table)) is not None:
        live.input_table = InputTable(f"{paths[table]}.weight", scale)
    if head is not None:
        live.head_name = f"{paths[head]}.weight"
    for module in body.modules():
        path = paths[module]
        if "Norm" in type(module).__name__ and "experts" not in path:  # an expert's rows come sorted
            live.norms[module] = Norm([name for name, _ in module.named_parameters(path, recurse=False)], module)


def _scale_of(table: Any) -> float | None:
    """None if the module does more than scale its weight's rows."""
    token_ids = torch.arange(min(8, len(table.weight)), device=table.weight.device)
    scale = torch.as_tensor(getattr(table, "embed_scale", 1.0)).to(table.weight.dtype).item()
    rows, expected = table(token_ids), nn.functional.embedding(token_ids, table.weight) * scale
    return scale if rows.shape == expected.shape and torch.allclose(rows.float(), expected.float(), 1e-2) else None


@contextlib.contextmanager
def noting_factors(model: nn.Module) -> Iterator[dict[str, float]]:
    """Around a model's first run, in which RWKV's code multiplies some weights. The dict gets each factor."""
    before, factors = _samples(model), dict[str, float]()
    yield factors
    for name, after in _samples(model).items():
        if name in before and not after.equal(before[name]):
            largest = before[name].abs().argmax()  # which rounding has harmed least
            factors[name] = float(after[largest] / before[name][largest])
            if not torch.allclose(after, factors[name] * before[name], rtol=1e-2, atol=1e-6):
                raise UnsupportedError(f"its first run changes the weight {name} by more than a factor")


def _samples(model: nn.Module) -> dict[str, Tensor]:
    """A quantised weight can't be changed in place."""
    weights = ((name, each) for name, each in model.named_parameters() if not isinstance(each, QuantizedWeight))
    return {name: _sample(each) for name, each in weights}


def _sample(weight: Tensor) -> Tensor:
    return weight.flatten()[:: 1 + weight.numel() // _SAMPLE].to("cpu", torch.float32, copy=True).nan_to_num()


def name_converter(model: PreTrainedModel) -> Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]:
    """For `LiveWeights.convert`: transformers' own loader, into a model without memory."""
    kind, config, dtype = type(model), copy.deepcopy(model.config), model.dtype

    def convert(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        with torch.device("meta"):
            empty = kind._from_config(config, dtype=dtype)
        mapping: Any = get_model_conversion_mapping(empty)
        settings = LoadStateDictConfig(dtype=dtype, weight_mapping=mapping)
        with quiet():
            report, _ = convert_and_load_state_dict_in_model(empty, dict(tensors), settings, None)
        for name in sorted({*report.unexpected_keys, *report.conversion_errors}):
            raise ValueError(f"this model has no weight named {name!r:.200}, or it comes without those that it joins")
        for name, given, expected in report.mismatched_keys:
            raise ValueError(f"{name} has the shape {list(given)}, and this model's has {list(expected)}")
        return {name: each for name, each in empty.state_dict().items() if not each.is_meta}

    return convert
