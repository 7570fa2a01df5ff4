"""A digest of a model's weights that depends on their names and values alone.

It is the same however the tensors are sharded, in whatever type of float they are stored or sent, and whether they came
at launch or in updates. It leaves out what shapes no state, such as a value head. Harvests store it, so a change to how
it is computed stops them from resuming.
"""

import re
from collections.abc import Callable, Container, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import msgspec
import torch
from safetensors import safe_open
from torch import Tensor
from xxhash import xxh3_128

from omni.checkpoint import Checkpoint
from omni.errors import LaunchError
from omni.gguf.names import parts_of
from omni.loadables.dense import dense_files
from omni.models.weights import shapes_no_state

_PIECE_VALUES = 1 << 20
_TRIAL_VALUES = 64
_MAX_THREADS = 8
_HISTORY = "history"  # among the digests of tensors, the id from before an update
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_BODY = re.compile(r"^(model|transformer|bert|roberta)\.")  # a model that is saved without its head lacks this prefix
_CONFIG_FILES = (
    *("config.json", "generation_config.json", "*processor_config.json", "chat_template.*"),
    *("sentence_*_config.json", "modules.json", "*Pooling/config.json", "*Dense/*", "*.py"),
    "config_sentence_transformers.json",
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
)


@dataclass(frozen=True)
class WeightDigests:
    """A digest of each tensor, by its name in the checkpoint."""

    stored: Mapping[str, str]
    dtype: torch.dtype = torch.float32  # what the server rounds matrices to
    quantize: str | None = None
    overlaid: Mapping[str, str] = field(default_factory=dict)  # updates of tensors that it lacks, or has quantised

    @classmethod
    def read(
        cls, checkpoint: Checkpoint, dtype: torch.dtype, quantize: str | None = None, head_names: Container[str] = ()
    ) -> Self:
        """`head_names` are those of a pooled head that is served."""
        if checkpoint.gguf is not None:
            return cls({"gguf": _digest_of_files(parts_of(checkpoint.gguf))}, dtype, quantize)
        paths = [*(("", path) for path in checkpoint.weight_files()), *dense_files(checkpoint.folder).items()]
        places = {prefix + name: (path, name) for prefix, path in paths for name in safe_open(path, "pt").offset_keys()}
        places = {name: place for name, place in places.items() if name in head_names or not shapes_no_state(name)}
        rounded_to = torch.float32 if checkpoint.quantization_config else dtype  # its scales are used as they are
        with ThreadPoolExecutor(min(_MAX_THREADS, torch.get_num_threads())) as pool:
            digests = pool.map(lambda place: _digest_of_stored(place[0], place[1], rounded_to), places.values())
            stored = dict(zip(map(short_name, places), digests, strict=True))
        if settings := checkpoint.quantization_config:  # they say what the codes mean
            stored["quantization_config"] = msgspec.json.encode(settings, order="sorted").decode()
        is_tied = checkpoint.config.get("tie_word_embeddings", True)
        return cls(_without_tied_head(stored) if is_tied else stored, dtype, quantize)

    @classmethod
    def of_dummy(cls, checkpoint: Checkpoint, drawn_by: str, dtype: torch.dtype, quantize: str | None = None) -> Self:
        """Random weights follow from the config, and from the generator that draws them."""
        return cls({"dummy": f"{drawn_by} {dtype} {config_id(checkpoint)}"}, dtype, quantize)

    @cached_property
    def weights_id(self) -> str:
        return xxh3_128(msgspec.json.encode((self.stored, self.overlaid, self.quantize), order="sorted")).hexdigest()

    def digests_of(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        return {name: _digest_of(tensor, self.dtype) for name, tensor in tensors.items()}

    def updated(self, stored: Mapping[str, str], overlaid: Mapping[str, str]) -> Self:
        if self.overlaid.keys() - {_HISTORY} - overlaid.keys():
            # Under other names, this update may have replaced some of those, so the order of the two must count.
            overlaid = {**self.overlaid, **overlaid, _HISTORY: self.weights_id}
        return replace(self, stored={**self.stored, **stored}, overlaid=overlaid)


def short_name(name: str) -> str:
    return _BODY.sub("", name)


def config_id(checkpoint: Checkpoint) -> str:
    """A digest of the files besides the weights that decide a prompt's tokens and states."""
    if checkpoint.revision and checkpoint.gguf is None:  # the cache may gain more of that commit's files at any time
        return checkpoint.revision[:32]
    paths = {path for pattern in _CONFIG_FILES for path in checkpoint.folder.glob(pattern) if path.is_file()}
    return _digest_of_files(sorted(paths))


def watch_weight_files(model: str) -> Callable[[], None]:
    """The result raises if a local file has changed since, as the digest might then be of other weights."""
    path = Path(model).expanduser()

    def stamps() -> dict[Path, tuple[int, int, int]]:
        files = parts_of(path) if path.is_file() else [*path.glob("*.safetensors"), *path.glob("*.gguf")]
        statuses = {file: file.stat() for file in files if file.is_file()}
        return {file: (status.st_ino, status.st_size, status.st_mtime_ns) for file, status in statuses.items()}

    def check() -> None:
        after = stamps()
        if changed := [file for file in before if after.get(file) != before[file]]:
            raise LaunchError(f"{changed[0]} changed while the model was loading: launch again once it is written")

    before = stamps()
    return check


def _without_tied_head(digests: Mapping[str, str]) -> dict[str, str]:
    """Some checkpoints store a tied weight twice."""
    others = {name: digest for name, digest in digests.items() if not name.endswith("lm_head.weight")}
    seen = set(others.values())
    return others | {name: digest for name, digest in digests.items() if digest not in seen}


def _digest_of_files(paths: Iterable[Path]) -> str:
    digest = xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            for piece in iter(partial(file.read, _PIECE_VALUES), b""):
                digest.update(piece)
    return digest.hexdigest()


def _digest_of_stored(path: Path, name: str, dtype: torch.dtype) -> str:
    with safe_open(path, "pt") as file:  # mapped anew for each tensor, so that its pages don't stay resident
        return _digest_of(file.get_tensor(name), dtype)


def _digest_of(tensor: Tensor, dtype: torch.dtype) -> str:
    digest = xxh3_128(repr(tuple(tensor.shape)).encode())
    dtype = dtype if tensor.ndim > 1 else torch.float32
    for piece in tensor.contiguous().view(-1).split(_PIECE_VALUES):
        if piece.dtype in _FLOATS:
            is_exact = dtype is torch.float32 and piece.itemsize == 2
            piece = _narrowest(piece if is_exact else piece.to(dtype))
        digest.update(str(piece.dtype).encode())
        digest.update(piece.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _narrowest(values: Tensor) -> Tensor:
    """In the first type that holds them exactly. A few values usually show that this is the type that they have."""
    for dtype in _FLOATS[: _FLOATS.index(values.dtype)]:
        if all(each.to(dtype).to(values.dtype).equal(each) for each in (values[:_TRIAL_VALUES], values)):
            return values.to(dtype)
    return values
