"""What the talker and the vocoder load from: one whole checkpoint, of which each reads only its own tensors."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import Cache

from omni.checkpoint import Checkpoint
from omni.errors import LaunchError
from omni.kernels import kernels_for
from omni.models.config import checkpoint_dtype, read_config
from omni.models.live_weights import LiveWeights
from omni.models.tuned.parts import PartLoader
from omni.models.weights import StoredWeights
from omni.runner import devices


class SpeechParts:
    def __init__(self, model: str | Path, device: str = "auto", dtype: str = "auto") -> None:
        checkpoint = Checkpoint.open(model)
        model_type = checkpoint.config.get("model_type")
        if model_type != "qwen3_omni_moe":
            raise LaunchError(f"model {checkpoint.name!r} is a {model_type}: this stage needs a Qwen3-Omni checkpoint")
        if not checkpoint.config.get("enable_audio_output", True):
            raise LaunchError(
                f"model {checkpoint.name!r} has no talker: use the Instruct checkpoint, or serve its text with --model"
            )
        self.config: Any = read_config(checkpoint, trust_remote_code=False)
        chosen = devices.choose_device(device)
        self.kernels = kernels_for(chosen, devices.choose_dtype(dtype, chosen, checkpoint_dtype(checkpoint)))
        self._weights = StoredWeights(checkpoint, chosen)

    def within(self, prefix: str) -> PartLoader:
        return PartLoader(self._weights, LiveWeights(self.kernels), {"": prefix})

    def check_all_read(self, prefix: str) -> None:
        self._weights.check_all_read(lambda name: not name.startswith(prefix))


def run_cached(model: nn.Module, cache: Cache, rows: Tensor) -> Tensor:
    """The final states of the code predictor's or the vocoder's transformer, for rows that follow those in `cache`."""
    # By position: the cache's keyword differs between releases of transformers, and an unknown one is ignored.
    states: Tensor = model(None, None, None, cache, rows, use_cache=True).last_hidden_state
    return states
