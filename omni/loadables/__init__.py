"""What users load into a server, read from its own library's files without torch: autoencoders and adapters."""

from importlib import import_module
from pathlib import Path

import numpy as np
from safetensors import safe_open


def read_floats(path: Path) -> dict[str, np.ndarray]:
    import_module("ml_dtypes")  # it teaches numpy bfloat16, and takes a second to import
    with safe_open(path, framework="numpy") as file:
        return {name: file.get_tensor(name).astype(np.float32, copy=False) for name in file.keys()}  # noqa: SIM118
