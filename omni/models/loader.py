"""Chooses the implementation that serves a checkpoint."""

from omni.checkpoint import Checkpoint
from omni.kernels.interface import Kernels
from omni.models.config import checkpoint_dtype, context_length, read_config
from omni.models.interface import Decoder
from omni.models.tuned import TunedDecoder
from omni.models.weights import DummyWeights, StoredWeights


def load_decoder(
    checkpoint: Checkpoint, kernels: Kernels, *, dummy: bool, trust_remote_code: bool, max_model_len: int | None
) -> Decoder:
    """Load a model, or raise `LaunchError`. Whatever the config rules out is refused before weights are fetched."""
    config = read_config(checkpoint, trust_remote_code)
    runs_own_code = trust_remote_code and "auto_map" in checkpoint.config
    if TunedDecoder.supports(config) and not runs_own_code:
        max_positions, device = context_length(config, max_model_len), kernels.device
        weights = DummyWeights(device, checkpoint_dtype(checkpoint)) if dummy else StoredWeights(checkpoint, device)
        return TunedDecoder(config, weights, kernels, max_positions)

    # Imported here because transformers' modeling code adds seconds to a launch.
    from omni.models.adapter import load_adapter

    return load_adapter(
        checkpoint, config, kernels, dummy=dummy, trust_remote_code=trust_remote_code, max_model_len=max_model_len
    )
