"""Finds a saved autoencoder or transcoder, and tells its format by the name of its weights' file."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError

from omni.errors import reraising
from omni.loadables.gemma_scope import read_gemma_scope, read_gemma_scope_2
from omni.loadables.saelens import read_saelens
from omni.loadables.source import Folder, Reading, Source
from omni.loadables.sparsify import read_sparsify

SAELENS_WEIGHTS = "sae_weights.safetensors"
_READERS: dict[str, Callable[[Source, Path], Reading]] = {
    SAELENS_WEIGHTS: read_saelens,
    "sae.safetensors": read_sparsify,
    "params.npz": read_gemma_scope,
    "params.safetensors": read_gemma_scope_2,
}
_EXPECTED = (
    "SAELens's cfg.json and sae_weights.safetensors, sparsify's cfg.json and sae.safetensors, "
    "or Gemma Scope's params.npz or params.safetensors"
)
_CONFIGS = ("cfg.json", "config.json")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(/.*)?")


def read_pretrained(name_or_path: str | os.PathLike[str], subfolder: str | None) -> Reading:
    with reraising((OSError, SafetensorError), ValueError):
        source, file = _open(name_or_path, subfolder or "")
        if file is None or file in _CONFIGS:
            file = _weights_in(source)
        # An npz needs no other file, so people keep several in a folder under names of their own.
        read = read_gemma_scope if file.endswith(".npz") else _READERS.get(file)
        if read is None:
            raise ValueError(f"{file} is none of the files that are read, which are {_EXPECTED}")
        if not source.which_of([file]) or (weights := source.find(file)) is None:
            raise ValueError(f"there is no {file}{_contents(source)}")
        return read(source, weights)


def _open(name_or_path: str | os.PathLike[str], subfolder: str) -> tuple[Source, str | None]:
    """The folder, and the file in it if one is named."""
    name = os.fspath(name_or_path)
    if not name:
        raise ValueError("the name is empty")
    if PurePosixPath(subfolder).is_absolute() or ".." in PurePosixPath(subfolder).parts:
        raise ValueError(f"subfolder is {subfolder!r}: it must be a path inside the folder or the repository")
    # A typing mistake under a folder that exists isn't sent to the hub.
    if isinstance(name_or_path, str) and _HUB_NAME.fullmatch(name) and not Path(name.partition("/")[0]).exists():
        return _open_on_hub(PurePosixPath(name, subfolder))
    path = Path(os.path.expanduser(name), subfolder)  # noqa: PTH111 (pathlib's raises for an unknown user)
    if path.is_dir():
        return Folder(path), None
    if path.is_file():
        return Folder(path.parent), path.name
    raise ValueError(f"{path} doesn't exist: give a hub name such as 'owner/name/folder', or a folder with {_EXPECTED}")


def _open_on_hub(path: PurePosixPath) -> tuple[Source, str | None]:
    try:
        from omni.loadables.hub import HubFolder
    except ImportError as error:
        raise ValueError(f"it isn't on disk, and a hub name needs `pip install huggingface_hub` ({error})") from None
    owner, repository, *inside = path.parts
    if ".." in inside:
        raise ValueError("it isn't on disk, and a path on the hub can't have '..'")
    file = inside.pop() if inside and path.suffix in (".safetensors", ".npz", ".json") else None
    return HubFolder(f"{owner}/{repository}", "/".join(inside)), file


def _weights_in(source: Source) -> str:
    found = source.which_of(_READERS)
    if len(found) > 1:
        raise ValueError(f"it holds {' and '.join(found)}: name the file that you mean")
    if not found:
        raise ValueError(f"it has none of {_EXPECTED}{_contents(source)}")
    return found[0]


def _contents(source: Source) -> str:
    names = [name for name in source.listing() if not name.startswith(".")]
    if any(name.startswith("params_layer_") for name in names):
        return ". It holds a crosscoder or a cross-layer transcoder, which spans several sites and isn't served"
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return f". It holds {', '.join(names[:8])}{more}: add to the path if you mean one of those" if names else ""
