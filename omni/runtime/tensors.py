"""An array as a tensor and back, with no copy. Neither library knows the other's bfloat16."""

import numpy as np
import torch
from torch import Tensor

from omni.program.device import DTYPES


def as_array(tensor: Tensor) -> np.ndarray:
    is_bfloat16 = tensor.dtype is torch.bfloat16
    return tensor.view(torch.int16).numpy().view(DTYPES["bfloat16"]) if is_bfloat16 else tensor.numpy()


def as_tensor(array: np.ndarray) -> Tensor:
    is_bfloat16 = array.dtype.name == "bfloat16"
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)
