"""TransformerLens's file of a Jacobian lens, which is a dict that torch saved."""

import io
import pickle
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from omni.errors import reraising

# The matrices mean what we take them for only under these.
CONVENTIONS = {
    "estimator": "jacobian_lens",
    "hook_convention": "blocks.{layer}.hook_out",
    "processing": {"compatibility_mode": False, "weight_basis": "raw_huggingface"},
}
_CHECKED_AGAINST_THE_MODEL = {"model_name": str | None, "model_revision": str | None, "target_layer": int}
_HARMLESS = (  # they say how the fit went, and not how to use it
    *("corpus", "n_prompts", "fit_dtype", "dim_batch", "max_seq_len", "skip_first_positions", "model_system"),
    *("transformer_lens_version", "transformer_lens_fit", "converted_from", "dropped_fields"),
)
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


class Contents(NamedTuple):
    jacobians: dict[int, np.ndarray]
    num_prompts: int
    metadata: dict[str, Any]


class _Stored(msgspec.Struct, forbid_unknown_fields=True):
    matrices: dict[int, Any] = msgspec.field(name="J")
    d_model: int
    n_prompts: int = 0
    source_layers: list[int] | None = None
    metadata: dict[str, Any] | None = None


def read(path: Path, harmless: Collection[str]) -> Contents:
    with reraising(ValueError, ValueError, f"can't read the Jacobian lens {path}"):
        stored = msgspec.convert(_unpickled(path), _Stored)
        if stored.source_layers not in (None, sorted(stored.matrices)):
            raise ValueError(f"its source_layers are {stored.source_layers}, and its J has {sorted(stored.matrices)}")
        for block, matrix in stored.matrices.items():
            is_floats = isinstance(matrix, torch.Tensor) and matrix.is_floating_point()
            if not is_floats or matrix.shape != (stored.d_model,) * 2:
                raise ValueError(f"its J[{block}] must be a tensor of floats, {stored.d_model} by {stored.d_model}")
        _check_metadata(stored.metadata or {}, harmless)
    jacobians = {block: matrix.detach().float().numpy() for block, matrix in stored.matrices.items()}
    return Contents(jacobians, stored.n_prompts, stored.metadata or {})


def write(path: Path, contents: Contents, dtype: str) -> None:
    if dtype not in _DTYPES:
        raise ValueError(f"dtype {dtype!r} is unknown: use one of {list(_DTYPES)}")
    matrices = {block: torch.tensor(matrix, dtype=_DTYPES[dtype]) for block, matrix in contents.jacobians.items()}
    if overflowed := [block for block, matrix in matrices.items() if not matrix.isfinite().all()]:
        raise ValueError(f'the Jacobian of block {overflowed[0]} is too large for {dtype}: use dtype="float32"')
    with reraising(TypeError, ValueError, "metadata must be plain data, or the file couldn't be read safely"):
        metadata = msgspec.to_builtins(contents.metadata)
    width = len(next(iter(matrices.values())))
    stored = _Stored(matrices, width, int(contents.num_prompts), sorted(matrices), metadata)
    torch.save({field.encode_name: getattr(stored, field.name) for field in msgspec.structs.fields(stored)}, path)


def _unpickled(path: Path) -> Any:
    data = io.BytesIO(path.read_bytes())
    try:
        loaded = torch.load(data, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it holds more than tensors and plain data, and pickled code is never run") from None
    except Exception as error:  # a damaged file raises whatever its bytes lead to
        raise ValueError(f"it is damaged, or torch didn't write it ({type(error).__name__})") from None
    if isinstance(loaded, dict) and "jacobian_sum" in loaded:
        raise ValueError("it is a fit's checkpoint, with jacobian_sum: load and save it with TransformerLens first")
    return loaded


def _check_metadata(metadata: Mapping[str, Any], harmless: Collection[str]) -> None:
    for key, value in metadata.items():
        if key in CONVENTIONS:
            if value != CONVENTIONS[key]:
                raise ValueError(f"its {key} is {value!r:.100}, and only {CONVENTIONS[key]!r} is followed here")
        elif key in _CHECKED_AGAINST_THE_MODEL:
            with reraising(ValueError, ValueError, f"its {key}"):
                msgspec.convert(value, _CHECKED_AGAINST_THE_MODEL[key])
        elif key not in _HARMLESS and key not in harmless:
            raise ValueError(f"its metadata has {key!r}, which isn't followed here: if it is a note, list it in notes")
