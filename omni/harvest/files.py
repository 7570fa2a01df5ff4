"""Files that appear whole or not at all."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors.numpy

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_file(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """`durable` waits for the disk, so that the file is whole after a power cut too."""
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_tensors(path: Path, tensors: Mapping[str, np.ndarray], *, durable: bool = True) -> None:
    # safetensors reads an array's memory as it lies, whatever its strides.
    contents = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in tensors.items()})
    with atomic_file(path, durable=durable) as file:
        file.write(contents)
