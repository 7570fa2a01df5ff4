"""What the names of GGUF files say: which are the parts of one model, and how that model is quantised."""

import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import TypeVar

AnyPath = TypeVar("AnyPath", bound=PurePath)

_PART = re.compile(r"-\d{5}(-of-(\d{5})\.gguf)$", re.IGNORECASE)
_DRAFTS = ("mtp", "dflash", "dspark", "eagle3")
# What is published beside a model: its media encoder, its drafts, and the statistics that it was quantised by.
_COMPANION = re.compile(rf"mmproj|imatrix\.gguf$|^(imatrix|{'|'.join(_DRAFTS)})[-_.]", re.IGNORECASE)


def parts_of(file: AnyPath) -> list[AnyPath]:
    """All the files of the model that this one belongs to, in order."""
    if not (part := _PART.search(file.name)) or not int(part[2]):
        return [file]
    stem = file.name[: part.start()]
    return [file.with_name(f"{stem}-{number:05}{part[1]}") for number in range(1, int(part[2]) + 1)]


def models_among(files: Iterable[AnyPath]) -> list[AnyPath]:
    """The first part of each model."""
    found = (file for file in files if file.suffix.lower() == ".gguf" and not _COMPANION.search(file.name))
    firsts = {parts_of(file)[0] for file in found}
    # A model may be there both whole and in parts.
    return sorted(each for each in firsts if each.with_name(_PART.sub(".gguf", each.name)) not in firsts - {each})


def tagged(files: Iterable[AnyPath], tag: str) -> AnyPath:
    """The model that a tag such as Q4_K_M means. Raises a `ValueError`, as a clause about the files' repository."""
    if not (models := models_among(file for file in files if file.parent.name.lower() not in _DRAFTS)):
        raise ValueError("it holds no model as a GGUF file")
    word = re.compile(rf"(^|[-./_]){re.escape(tag)}($|[-./])", re.IGNORECASE)
    matches = [each for each in models if word.search(str(each.with_name(_stem(each))))]
    if not matches:
        raise ValueError(f"no file is tagged {tag}, and its models are {', '.join(map(str, models))}")
    # Beside "model-UD-Q4_K_M", the tag Q4_K_M means "model-Q4_K_M".
    words = {each: set(re.split(r"[-._]", _stem(each).lower())) for each in matches}
    for each in matches:
        if all(words[each] < words[other] for other in matches if other != each):
            return each
    raise ValueError(f"{tag} fits {' and '.join(map(str, matches))}: name one as 'owner/model/file.gguf'")


def _stem(file: PurePath) -> str:
    return PurePath(_PART.sub(".gguf", file.name)).stem
