"""A checkpoint's tensors by transformers' names, whatever format stores them. Quantised ones stay coded."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from omni.checkpoint import Checkpoint
from omni.errors import LaunchError
from omni.gguf import TENSOR_INDEX
from omni.gguf.layouts import read_weight
from omni.models.formats import compressed, integers, minifloats
from omni.models.formats.stored import Format, StoredTensors

Readers = Mapping[str, Callable[[], Tensor]]

_FORMATS: dict[str, Callable[[Mapping[str, Any]], Format]] = {
    "awq": integers.Awq,
    "compressed-tensors": compressed.CompressedTensors,
    "fbgemm_fp8": minifloats.Fp8,
    "fp8": minifloats.Fp8,
    "gptq": integers.Gptq,
    "mxfp4": minifloats.Mxfp4,
}
_FLOATS = {"F64", "F32", "F16", "BF16"}


def format_of(checkpoint: Checkpoint) -> Format | None:
    """Raises a `ValueError`, as a clause about the model, for a format or a variant that can't be read."""
    if (settings := checkpoint.quantization_config) is None or checkpoint.gguf is not None:
        return None
    if (method := str(settings.get("quant_method", "an unnamed method")).lower()) not in _FORMATS:
        raise ValueError(f"it is quantized with {method}, and the formats that load are gguf, {', '.join(_FORMATS)}")
    return _FORMATS[method](settings)


def tensor_readers(checkpoint: Checkpoint) -> Readers:
    """Fetches and checks the files."""
    if checkpoint.gguf is not None:
        read, index = partial(read_weight, checkpoint.gguf, checkpoint.config), checkpoint.read_json(TENSOR_INDEX, dict)
        return {name: partial(read, **entry) for name, entry in index.items()}
    if all((checkpoint.folder / name).is_file() for name in ("adapter_config.json", "adapter_model.safetensors")):
        raise LaunchError(
            f"model {checkpoint.name!r} holds an adapter beside its weights, which may or may not include it: "
            "move the adapter's two files to a folder of their own, and give that to --lora if it is not merged"
        )
    stored, chosen = StoredTensors(checkpoint.weight_files()), format_of(checkpoint)
    readers: dict[str, Callable[[], Tensor]] = {}
    taken: set[str] = set()
    for key in stored:
        if chosen is not None and (name := chosen.weight_named_by(key, stored)):
            readers[name] = partial(_decoded, checkpoint.name, chosen, key, stored)
            taken.update([key], chosen.side_tensors(key, stored))
    for key in (each for each in stored if each not in taken):
        if key in readers:
            raise LaunchError(f"model {checkpoint.name!r} stores {key} both quantized and not: delete one of the two")
        dtype = stored.dtypes[key]
        if dtype not in _FLOATS and key.endswith(("weight", "_proj")):  # a plain cast would give noise
            raise LaunchError(
                f"model {checkpoint.name!r} stores {key} quantized, as {dtype}, and its config.json has no "
                "quantization_config that says how"
            )
        readers[key] = partial(stored.__getitem__, key)
    return readers


def _decoded(model: str, chosen: Format, key: str, stored: StoredTensors) -> Tensor:
    try:
        return chosen.read(key, stored)
    except KeyError as error:
        raise LaunchError(f"model {model!r} lacks the tensor {error.args[0]}, which {key} needs") from None
    except (ValueError, RuntimeError, IndexError) as error:
        raise LaunchError(f"model {model!r} stores {key} in a way that its format doesn't allow: {error}") from None
