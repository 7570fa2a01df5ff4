"""The device and dtype that the settings mean, and how much of the device's memory each cache gets."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from omni.config import MB, ServerConfig
from omni.errors import LaunchError
from omni.models.interface import RecurrentStates
from omni.runner.torch_device import resolve_device
from scheduling.cache.snapshots import RecurrentConfig

logger = logging.getLogger(__name__)

# More would only hold old prefixes: a CPU can't serve enough requests at once to need it.
_CPU_KV_TOKENS = 32_768
_CPU_KV_SHARE = 0.4
_EMPTY_KV_TOKENS = 1 << 21
_RECURRENT_SHARE = 0.25
_SNAPSHOT_CACHE_MB = 2048
_GRAPH_BYTES = 512 * MB
_STATE_CACHE_MB = {"cpu": 256, "cuda": 1024}


def choose_device(name: str) -> torch.device:
    kind, _, number = resolve_device(name).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda", int(number or 0))
    torch.cuda.set_device(device)
    return device


def choose_dtype(name: str, device: torch.device, stored: torch.dtype) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cpu":
        return torch.float32
    if stored is torch.float32:
        logger.warning(
            "--dtype auto keeps this checkpoint's float32, which takes twice the memory of 16 bits, reads twice the "
            "bytes for each token, and leaves the GPU's tensor cores unused: for speed, use --dtype bfloat16"
        )
    return stored


def _available(device: torch.device) -> int:
    return psutil.virtual_memory().available if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]


def fit_recurrent_states(
    config: ServerConfig, device: torch.device, states: RecurrentStates | None
) -> tuple[int, RecurrentConfig | None]:
    """How many requests can run at once, each with a state of its own, and the budget for snapshots."""
    if states is None:
        return config.max_num_seqs, None
    available = _available(device)
    num_fitting = int(available * _RECURRENT_SHARE) // max(1, states.bytes_per_request)
    max_num_seqs = min(config.max_num_seqs, max(1, num_fitting))
    if max_num_seqs < config.max_num_seqs:
        size = states.bytes_per_request / MB
        logger.warning(
            "each request's recurrent state takes %.0f MB, so --max-num-seqs is lowered to %d", size, max_num_seqs
        )
    wanted = config.snapshot_cache_mb
    snapshot_bytes = min(_SNAPSHOT_CACHE_MB * MB, available // 10) if wanted is None else int(wanted * MB)
    if snapshot_bytes > available // 2:
        raise LaunchError(f"--snapshot-cache-mb is {wanted:g}, and {available // MB} MB are free: use at most half")
    return max_num_seqs, RecurrentConfig(states.bytes_per_request, states.bytes_per_token, snapshot_bytes)


def state_cache_bytes(config: ServerConfig, device: torch.device) -> int:
    available = _available(device)
    if config.state_cache_mb is None:
        return min(_STATE_CACHE_MB[device.type] * MB, available // 10)
    wanted = int(config.state_cache_mb * MB)
    return min(wanted, available) if device.type == "cpu" else wanted  # a CPU commits it only as it fills


def kv_cache_tokens(
    config: ServerConfig, device: torch.device, bytes_per_token: int, max_model_len: int, reserved: int = 0
) -> int:
    """Call after the warm-up, while torch still holds the memory that it took. `reserved` bytes are yet to be taken."""
    if not bytes_per_token:  # the pages hold nothing, and only name prefixes
        return config.kv_cache_tokens or max(_EMPTY_KV_TOKENS, max_model_len)
    if device.type == "cpu":
        available = psutil.virtual_memory().available - reserved
        wanted = min(int(available * _CPU_KV_SHARE) // bytes_per_token, max(_CPU_KV_TOKENS, max_model_len))
    else:
        available, total = torch.cuda.mem_get_info(device)
        left_free = (1 - config.gpu_memory_utilization) * total
        wanted = int(available - left_free - _GRAPH_BYTES - reserved) // bytes_per_token
        if wanted <= 0 and config.kv_cache_tokens is None:
            raise LaunchError(
                f"no memory is left for the KV cache: {(total - available) // MB} of the GPU's {total // MB} MB are "
                f"in use, {torch.cuda.memory_reserved(device) // MB} by this model, and --gpu-memory-utilization "
                f"{config.gpu_memory_utilization:g} counts them all. Raise it, lower --max-num-batched-tokens, "
                "or set --kv-cache-tokens, as models that share a GPU should"
            )
    if config.kv_cache_tokens is None:
        return wanted
    if config.kv_cache_tokens * bytes_per_token > available:
        needed = config.kv_cache_tokens * bytes_per_token // MB
        raise LaunchError(f"the KV cache needs {needed} MB, and {available // MB} MB are free: lower --kv-cache-tokens")
    return config.kv_cache_tokens


@contextmanager
def out_of_memory(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise LaunchError(f"out of GPU memory while {doing}: {remedy}") from None
