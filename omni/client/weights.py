"""Cuts an update of the weights into messages that a server takes."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from omni.errors import RequestError
from omni.loadables.dense import dense_files
from omni.program.device import DTYPES
from omni.transport.messages import WeightPiece
from scheduling.capture import as_floats

NewWeights = Mapping[str, Any] | Iterable[tuple[str, Any]] | str | os.PathLike[str]

_PIECE_OVERHEAD = 1024  # bytes for a name and a shape
_MAX_BYTES = 64 << 20


def update_messages(weights: NewWeights, max_message_bytes: int) -> Iterator[dict[str, Any]]:
    """The fields of each `UpdateWeights`. The last is empty, so that every replica has all before any commits."""
    update_id, limit = uuid.uuid4().hex, min(max_message_bytes // 2, _MAX_BYTES)
    pieces: list[WeightPiece] = []
    index = size = 0
    for name, array in _named_arrays(weights):
        flat, count = array.reshape(-1), max(1, limit // array.itemsize)
        for values in (flat[start : start + count] for start in range(0, max(1, flat.size), count)):
            if pieces and size + values.nbytes > limit:
                yield {"update_id": update_id, "index": index, "pieces": pieces}
                pieces, index, size = [], index + 1, 0
            pieces.append(WeightPiece(name, list(array.shape), values))
            size += values.nbytes + _PIECE_OVERHEAD
    yield {"update_id": update_id, "index": index, "pieces": pieces}
    yield {"update_id": update_id, "index": index + 1, "is_last": True}


def _named_arrays(weights: NewWeights) -> Iterator[tuple[str, np.ndarray]]:
    try:
        if isinstance(weights, str | os.PathLike):
            weights = _stored(Path(weights).expanduser())
        for name, values in weights.items() if isinstance(weights, Mapping) else weights:
            dtype = str(getattr(values, "dtype", "float32")).removeprefix("torch.")
            if not dtype.startswith(("float", "bfloat")) or dtype.startswith("float8"):
                raise ValueError(f"{name} has the dtype {dtype}, and an update holds plain floats")
            yield name, as_floats(values).astype(DTYPES[dtype if dtype.endswith("16") else "float32"], copy=False)
    except (KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
        raise RequestError(f"update_weights takes arrays by name, or a checkpoint's folder: {error}") from None


def _stored(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    import_module("ml_dtypes")  # it teaches numpy bfloat16
    files = [path] if path.is_file() else sorted(path.glob("*.safetensors"))
    config = dict(json.loads(file.read_bytes())) if (file := path / "config.json").is_file() else {}
    usual = (name for name in ("model.safetensors", "model.safetensors.index.json") if (path / name).is_file())
    if entry := config.get("transformers_weights") or next(usual, None):
        files = [named := path / entry]
        if named.suffix == ".json":  # an index says whether a shard is missing
            files = [path / name for name in sorted(set(dict(json.loads(named.read_bytes())["weight_map"]).values()))]
        if any(file.parent != path for file in files):
            raise ValueError(f"{named} names a file in another folder")
    if not files:
        raise ValueError(f"{path} has no safetensors file")
    for prefix, file in [*(("", file) for file in files), *dense_files(path).items()]:
        with safe_open(file, framework="numpy") as opened:
            yield from ((prefix + name, opened.get_tensor(name)) for name in opened.offset_keys())
