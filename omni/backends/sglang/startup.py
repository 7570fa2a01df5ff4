"""Starts SGLang, and proves that the plugin works before any request is taken."""

import logging
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import msgspec

from omni.backends.interface import BackendContext
from omni.backends.sglang import arguments, internals
from omni.backends.sglang.architectures import Model
from omni.backends.sglang.backend import SGLangBackend
from omni.backends.sglang.relay_client import RelayClient
from omni.backends.sglang.relay_messages import Launch, Limits, StartRequest, StepRows, Wanted
from omni.checkpoint import Checkpoint
from omni.config import ServerConfig
from omni.errors import LaunchError, ServerError, reraising
from omni.tokenizer.pretrained import PretrainedTokenizer
from scheduling.capture import layer_index

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_HOOK_SECONDS = 10  # how long after the trial's token its rows may come


def load(context: BackendContext) -> SGLangBackend:
    # Here, since it imports torch, and each of SGLang's processes imports this module.
    from omni.models.weights_id import config_id, watch_weight_files

    config = context.config
    internals.check_installation()
    check_files_unchanged = watch_weight_files(config.model)
    checkpoint = Checkpoint.open(config.model)
    if checkpoint.gguf is not None:
        raise LaunchError("a GGUF file is not supported on the SGLang backend: use --backend native")
    model = Model(checkpoint, arguments.passed_settings(config))
    max_model_len = model.max_model_len(config.max_model_len)
    layers = _capture_layers(config, model.num_layers)
    tokenizer = PretrainedTokenizer(checkpoint, trust_remote_code=config.trust_remote_code)
    if config.load_format != "dummy":
        checkpoint.weight_files()
    folder = tempfile.mkdtemp(prefix="omni-sglang-")
    # The settings reach SGLang's environment, which its crash reports may show.
    shared = msgspec.structs.replace(config, api_key=None, max_model_len=max_model_len)
    launch = Launch(shared, str(checkpoint.folder), model.architecture, tokenizer.has_text, layers, folder)
    relay = RelayClient(launch, context.wake)
    try:
        reading = ThreadPoolExecutor(1).submit(_weights_id, config, checkpoint)  # while SGLang reads the same files
        limits = relay.wait_ready()
        if limits is None:
            _lend_devices(relay)
        _try_one_token(relay, layers, limits)
        weights_id = reading.result()
        check_files_unchanged()
    except BaseException as error:
        relay.close()
        if isinstance(error, ServerError):
            raise LaunchError(str(error)) from None
        raise
    revision = "dummy" if config.load_format == "dummy" else checkpoint.revision
    backend = SGLangBackend(context, relay, limits, layers, tokenizer, revision)
    backend.info = msgspec.structs.replace(backend.info, weights_id=weights_id, config_id=config_id(checkpoint))
    return backend


def _weights_id(config: ServerConfig, checkpoint: Checkpoint) -> str:
    import torch

    from omni.models.weights_id import WeightDigests

    dtype = torch.float32 if config.dtype == "auto" else getattr(torch, config.dtype)
    quantization = arguments.passed_settings(config).get("quantization")
    if config.load_format == "dummy":
        drawn_by = f"sglang on {config.device}, tp {config.tp}"
        return WeightDigests.of_dummy(checkpoint, drawn_by, dtype, quantization).weights_id
    return WeightDigests.read(checkpoint, dtype, quantization).weights_id


def _capture_layers(config: ServerConfig, num_layers: int) -> list[int]:
    names = [each for name in config.capture_layers for each in (range(num_layers + 1) if name == "all" else [name])]
    with reraising(ValueError, LaunchError, "--capture-layers"):
        return sorted({layer_index(name, num_layers) for name in names})


def _lend_devices(relay: RelayClient) -> NoReturn:
    """All that a node other than the first does, until SGLang stops."""
    logger.info("this node has joined: clients connect to the one with node_rank=0")
    while True:
        relay.take(_POLL_SECONDS)


def _try_one_token(relay: RelayClient, layers: list[int], limits: Limits) -> None:
    """SGLang only logs a plugin that fails to load or attach, and goes on without it."""
    wanted = Wanted(tuple(layers), 0, 1) if layers else None
    relay.send(StartRequest("trial", [0], {"max_new_tokens": 1, "temperature": 0}, wanted=wanted))
    steps: list[StepRows] = []
    deadline = None
    while deadline is None or not steps:
        for event in relay.take(_POLL_SECONDS):
            if isinstance(event, StepRows):
                steps.append(event)
            elif error := event.updates[0].error:
                raise LaunchError(error)
            else:
                deadline = time.monotonic() + _HOOK_SECONDS
        if not steps and deadline is not None and time.monotonic() > deadline:
            raise LaunchError(
                f"SGLang ran a step without calling the plugin, which works with {', '.join(internals.VERSIONS)}: "
                "look for its error in SGLang's log, and if SGLANG_PLUGINS is set, add omni to it"
            )
    for group in steps[0].groups:
        if group.rows.shape != (len(layers), 1, limits.hidden_size):
            raise LaunchError(
                f"SGLang's model gives states of width {group.rows.shape[2]}, not its hidden size of "
                f"{limits.hidden_size}: leave out --capture-layers"
            )
