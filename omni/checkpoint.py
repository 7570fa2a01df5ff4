"""A model's files, in a folder or on the Hugging Face hub. Only a GGUF file makes it import torch."""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, Self, TypeVar

from huggingface_hub import cached_assets_path, get_cached_repo_tree, list_repo_files, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from safetensors import SafetensorError, safe_open

from omni.errors import LaunchError, reraising
from omni.gguf.names import models_among, parts_of, tagged
from omni.runtime import progress

Content = TypeVar("Content", dict[str, Any], list[Any])

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_WEIGHTS_NAME = re.compile(r"[\w.-]+\.safetensors(\.index\.json)?")
_GGUF_DESCRIPTION = 4  # raise it whenever what is written there changes
_TAGGED_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+):([\w.-]+)")
_COMPRESSED_TENSORS_KEYS = {"config_groups", "sparsity_config"}
_DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "audio_tokenizer_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*.py",  # fetched, but run only with --trust-remote-code
]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path  # holds the config, tokenizer and template files; the weights only after `weight_files`
    config: dict[str, Any]
    eos_token_ids: frozenset[int]
    revision: str | None  # the hub commit that `folder` mirrors; None for a local folder
    gguf: Path | None = None  # the model's file or its first part, which `folder` then describes

    @classmethod
    def open(cls, name_or_folder: str | Path) -> Self:
        """Find a model and read its description. A cached model is opened without asking the hub."""
        name = str(name_or_folder)
        folder = Path(name).expanduser()
        gguf, revision = _find_gguf(name, folder)
        if gguf is not None:
            folder = _described(gguf)
        elif not (name and folder.is_dir()):
            folder = _cached_description(name) or _download(name, _DESCRIPTION_FILES, ignored="*/*")
            revision = folder.name
        if not (folder / "config.json").is_file():
            raise LaunchError(
                f"model {name!r} has no config.json: give --model a checkpoint in transformers' format, "
                "or choose among GGUF files as in 'owner/model:Q4_K_M'"
            )
        config = _read_json(folder / "config.json", dict)
        return cls(name, folder, config, _eos_token_ids(folder, config), revision, gguf)

    @property
    def quantization_config(self) -> dict[str, Any] | None:
        """In one layout, although compressed-tensors has saved its own in three."""
        configs = self.config, self.config.get("text_config") or {}
        found = (each.get(key) for key in ("quantization_config", "compression_config") for each in configs)
        if (settings := next(filter(None, found), None)) is None:
            return None
        if not isinstance(settings, dict):
            raise LaunchError(
                f"the quantization_config of model {self.name!r} must be an object, not {settings!r:.100}"
            )
        flat = settings | (settings.get("quantization_config") or {})
        flat.pop("quantization_config", None)
        is_compressed = flat.get("quant_method") in (None, "sparseml") and flat.keys() & _COMPRESSED_TENSORS_KEYS
        return flat | {"quant_method": "compressed-tensors"} if is_compressed else flat

    @property
    def has_processor(self) -> bool:
        """Whether it says how to prepare images, video or sound."""
        return any((self.folder / name).exists() for name in ("processor_config.json", "preprocessor_config.json"))

    def weight_files(self) -> list[Path]:
        """The safetensors files that hold the weights, downloaded if need be."""
        is_listed = any((self.folder / file).is_file() for file in self._weight_entries)
        if self.revision and not (is_listed and all((self.folder / name).is_file() for name in self._weight_names())):
            progress.downloading(f"the weights of {self.name}")
            if not is_listed:
                self.fetch(self._weight_entries)
            self.fetch(self._weight_names())
        paths = [self.folder / name for name in self._weight_names()]
        for path in paths:
            if not path.is_file():
                raise LaunchError(f"model {self.name!r} lacks the shard {path.name}, which its index names")
            try:
                safe_open(path, framework="numpy")  # checks the header against the file's length
            except (SafetensorError, OSError) as error:
                raise LaunchError(f"{path} is not a valid safetensors file ({error}): fetch it again") from error
        return paths

    def read_json(self, name: str, expected: type[Content]) -> Content:
        """Empty if the folder lacks the file."""
        path = self.folder / name
        return _read_json(path, expected) if path.is_file() else expected()

    @property
    def _weight_entries(self) -> list[str]:
        """The files that may hold the weights or list their shards. The first that exists counts."""
        if (named := self.config.get("transformers_weights")) is None:
            return [_WEIGHTS, _INDEX]
        if not (isinstance(named, str) and _WEIGHTS_NAME.fullmatch(named)):
            raise LaunchError(
                f"transformers_weights in the config.json of model {self.name!r} is {named!r:.100}: "
                "it must name a safetensors file, or an index of them, in the same folder"
            )
        return [named]

    def _weight_names(self) -> list[str]:
        index = next(filter(Path.is_file, (self.folder / name for name in self._weight_entries)), None)
        if index is None:
            raise LaunchError(
                f"model {self.name!r} has no {' or '.join(self._weight_entries)}: "
                "convert its weights to safetensors, or pass --load-format dummy for random ones"
            )
        if index.suffix != ".json":
            return [index.name]
        shard_of = _read_json(index, dict).get("weight_map")
        if not (isinstance(shard_of, dict) and shard_of and all(isinstance(name, str) for name in shard_of.values())):
            raise LaunchError(f"{index} has no weight_map from tensor names to file names")
        return sorted(set(shard_of.values()))

    def files_in(self, folder: str, suffix: str) -> list[Path]:
        """Those of one of its folders, downloaded if need be."""
        if self.revision is not None and not (self.folder / folder).is_dir():
            _download(self.name, [f"{folder}/*{suffix}"], self.revision)
        return sorted((self.folder / folder).glob(f"*{suffix}"))

    def fetch(self, names: list[str]) -> None:
        """Download those of the files that the hub has and the folder lacks."""
        if self.revision is None or self.gguf is not None:
            return
        missing = {name for name in names if not (self.folder / name).is_file()}
        with suppress(CachedRepoTreeNotFoundError):  # a model that another program cached has no list of its files
            missing &= {file.path for file in get_cached_repo_tree(self.name, revision=self.revision)}
        if missing:
            _download(self.name, sorted(missing), self.revision)


def _find_gguf(name: str, path: Path) -> tuple[Path | None, str | None]:
    """The first part of a model in GGUF files, if the name is of one; and its commit, if it is on the hub."""
    if name and path.is_dir():
        models = [] if (path / "config.json").exists() else models_among(path.iterdir())
        if len(models) > 1:
            raise LaunchError(f"{name} holds {len(models)} GGUF files: give --model one of them, such as {models[0]}")
        return next(iter(models), None), None
    if path.suffix.lower() != ".gguf":
        with_tag = _TAGGED_NAME.fullmatch(name)
        return _fetch_gguf(with_tag[1], _tagged_file(*with_tag.groups())) if with_tag else (None, None)
    if path.is_file():
        return parts_of(path)[0], None
    owner, _, rest = name.partition("/")
    model, _, file = rest.partition("/")
    if not file or owner in ("", ".", "..", "~") or Path(owner).is_dir():
        raise LaunchError(f"there is no file {name}: on the hub, name one as 'owner/model/file.gguf'")
    return _fetch_gguf(f"{owner}/{model}", PurePosixPath(file))


def _tagged_file(repo: str, tag: str) -> PurePosixPath:
    with suppress(CachedRepoTreeNotFoundError, ValueError):  # the hub may have gained the file since
        return tagged((PurePosixPath(file.path) for file in get_cached_repo_tree(repo)), tag)
    with _asking_hub(repo):
        files = list_repo_files(repo)
    with reraising(ValueError, LaunchError, f"can't choose a GGUF file of {repo}"):
        return tagged(map(PurePosixPath, files), tag)


def _fetch_gguf(repo: str, file: PurePosixPath) -> tuple[Path, str]:
    parts = parts_of(file)
    patterns = [glob.escape(str(part)) for part in parts]
    snapshot = _cached(repo, patterns)
    if snapshot is None or not all((snapshot / part).is_file() for part in parts):
        progress.downloading(f"{repo}/{file}")
        snapshot = _download(repo, patterns)
    if missing := [part for part in parts if not (snapshot / part).is_file()]:
        raise LaunchError(f"{repo} has no file {missing[0]}")
    return snapshot / parts[0], snapshot.name


def _described(gguf: Path) -> Path:
    """Kept in the hub's cache, since reading a large vocabulary from the file takes seconds."""
    parts = parts_of(gguf)
    if missing := [part for part in parts if not part.is_file()]:
        raise LaunchError(f"there is no file {missing[0]}: keep all {len(parts)} parts of the model in one folder")
    stamps = [(part.resolve(), part.stat().st_size, part.stat().st_mtime_ns) for part in parts]
    key = sha256(repr((_GGUF_DESCRIPTION, stamps)).encode()).hexdigest()
    folder = cached_assets_path("omni-serve", "gguf") / key[:32]
    if not folder.is_dir():
        from omni.gguf.description import describe

        with TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            try:
                describe(gguf, draft)
            except Exception as error:  # a damaged file can raise anything
                raise LaunchError(f"can't serve the GGUF file {gguf}: {' '.join(str(error).split())}") from error
            with suppress(OSError):  # another launch was first
                draft.rename(folder)
    return folder


def _cached_description(name: str) -> Path | None:
    folder = _cached(name, _DESCRIPTION_FILES, ignored="*/*")
    # Another program may have cached the config alone.
    return folder if folder and (folder / "config.json").is_file() and any(folder.glob("tokenizer*")) else None


def _cached(name: str, patterns: list[str], ignored: str | None = None) -> Path | None:
    with suppress(LocalEntryNotFoundError, HFValidationError):
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=ignored, local_files_only=True))
    return None


def _download(name: str, patterns: list[str], revision: str | None = None, ignored: str | None = None) -> Path:
    with _asking_hub(name):
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored))


@contextmanager
def _asking_hub(name: str) -> Iterator[None]:
    try:
        yield
    except HFValidationError as error:
        raise LaunchError(f"model {name!r} is neither a folder nor a hub name such as 'owner/model'") from error
    except GatedRepoError as error:
        raise LaunchError(
            f"model {name!r} is gated: accept its terms on the hub, then set HF_TOKEN or run `hf auth login`"
        ) from error
    except RepositoryNotFoundError as error:
        raise LaunchError(
            f"model {name!r} is neither a folder nor on the hub: check the name, or set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # the HTTP client's errors share no base class with the hub's or the disk's
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise LaunchError(f"model {name!r} is not a folder, and fetching it from the hub failed: {reason}") from error


def _read_json(path: Path, expected: type[Content]) -> Content:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LaunchError(f"{path} can't be read as JSON: {error}") from error
    if not isinstance(content, expected):
        kind = "object" if expected is dict else "array"
        raise LaunchError(f"{path} must hold a JSON {kind}, not a {type(content).__name__}")
    return content


def _eos_token_ids(folder: Path, config: dict[str, Any]) -> frozenset[int]:
    path = folder / "generation_config.json"
    for source in (_read_json(path, dict) if path.is_file() else {}, config, config.get("text_config") or {}):
        if (value := source.get("eos_token_id")) is not None:
            ids = value if isinstance(value, list) else [value]
            if not all(isinstance(token_id, int) for token_id in ids):
                raise LaunchError(f"eos_token_id in {folder} must be a token id or a list of them, not {value!r}")
            return frozenset(ids)
    return frozenset()
