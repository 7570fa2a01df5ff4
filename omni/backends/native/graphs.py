"""Decides which steps are replayed, and goes without graphs, loudly, if they can't be captured or are wrong."""

import logging

import torch

from omni.backends.native import devices
from omni.backends.native.forward import ForwardPass
from omni.backends.native.static_decode import sizes_up_to
from omni.config import ServerConfig
from omni.kernels.interface import AcceleratorKernels
from omni.models.interface import Model
from scheduling.running import SchedulerConfig

logger = logging.getLogger(__name__)

_CPU_SIZES = (1, 2, 4)  # past these, padding rows cost a CPU more than a replay saves
_CPU_GUESSING_SIZES = (6, 8, 12)  # but a lone request with guesses fills these


def prepare_graphs(
    config: ServerConfig, model: Model, forward: ForwardPass, scheduling: SchedulerConfig, max_model_len: int
) -> list[str]:
    """Gives the reason for each fallback."""
    kernels, is_safe = model.weights.kernels, model.decoder.graph_safe
    if not is_safe:
        if config.static_decode:
            logger.warning(
                '--static-decode is passed over: this "%s" model runs Python in every step', model.implementation
            )
        return []
    if not (model.has_head if config.static_decode is None else config.static_decode):
        return []
    is_accelerated = isinstance(kernels, AcceleratorKernels)
    largest = min(scheduling.max_num_batched_tokens, scheduling.max_num_seqs * (1 + scheduling.max_guesses))
    sizes = sizes_up_to(largest)
    if not (is_accelerated or config.static_decode):
        few = _CPU_SIZES + _CPU_GUESSING_SIZES * bool(scheduling.max_guesses)
        sizes = sizes_up_to(min(largest, few[-1]), few)
    with devices.out_of_memory("capturing CUDA graphs", "lower --gpu-memory-utilization or --max-num-seqs"):
        try:
            forward.record_replays(sizes, max_model_len, kernels.record)
        except Exception as fault:  # a model's code can raise anything
            if not is_accelerated or isinstance(fault, torch.OutOfMemoryError):
                raise
            devices.check(kernels.device)
            logger.warning("self-check: %s", reason := _going_without(fault))
            return [reason]
    return []


def restore_graphs(forward: ForwardPass) -> None:
    """While the server is idle. Graphs go stale only if an update changes how a weight is stored."""
    try:
        forward.restore_replays()
    except Exception as fault:  # the eager step still works, so this must not end the server
        logger.warning("after an update of the weights, %s", _going_without(fault))


def _going_without(fault: Exception) -> str:
    detail = str(fault).strip().partition("\n")[0]
    return f"graphs are off, so decoding is slower: {type(fault).__name__}: {detail:.200}"
