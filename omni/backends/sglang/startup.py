"""Starts SGLang, and proves that the plugin works before any request is taken."""

import logging
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import msgspec
import torch

from omni.backends.interface import BackendContext
from omni.backends.sglang import arguments, engine
from omni.backends.sglang.architectures import Model
from omni.backends.sglang.backend import SGLangBackend
from omni.backends.sglang.images import image_processor
from omni.backends.sglang.listed import meanings
from omni.backends.sglang.relay_client import RelayClient
from omni.backends.sglang.relay_messages import Launch, Limits, Ready, StartRequest, StepRows
from omni.backends.sglang.updates import WeightUpdates
from omni.checkpoint import Checkpoint
from omni.config import ServerConfig
from omni.errors import LaunchError, ServerError, reraising
from omni.models.weights_id import WeightDigests, config_id, watch_weight_files
from omni.program.sites import SiteTable, residual_sites, usual_place
from omni.tokenizer.pretrained import load_tokenizer
from omni.transport.info import Info

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_HOOK_SECONDS = 10  # how long after the trial's token its rows may come


def load(context: BackendContext) -> SGLangBackend:
    config = context.config
    engine.check_installation()
    check_files_unchanged = watch_weight_files(config.model)
    checkpoint = Checkpoint.open(config.model)
    model = Model(checkpoint, config)
    with reraising(ValueError, LaunchError, "--capture-layers"):  # now, since SGLang takes minutes to start
        for name in config.capture_layers:
            meanings(name, model.num_layers)
    processor = image_processor(checkpoint, config.trust_remote_code)
    tokenizer = load_tokenizer(checkpoint, processor, trust_remote_code=config.trust_remote_code)
    if config.load_format != "dummy":
        checkpoint.weight_files()
    # The settings reach SGLang's environment, which its crash reports may show.
    shared = msgspec.structs.replace(
        config, api_key=None, dtype=model.dtype, max_model_len=model.max_model_len(model.window)
    )
    folder = tempfile.mkdtemp(prefix="omni-sglang-")
    launch = Launch(shared, str(checkpoint.folder), tokenizer.has_text, model.withheld_kinds, folder)
    relay = RelayClient(launch, context.wake)
    try:
        reading = ThreadPoolExecutor(1).submit(_digests, config, checkpoint)  # while SGLang reads the same files
        limits = relay.wait_ready()
        if limits is None:
            _lend_devices(relay)
        ready = _try_one_token(relay)
        longest = model.max_model_len(ready.window) or limits.context_length
        limits = msgspec.structs.replace(limits, context_length=longest)
        digests = reading.result()
        check_files_unchanged()
    except BaseException as error:
        relay.close()
        if isinstance(error, ServerError):
            raise LaunchError(str(error)) from None
        raise
    info = _describe(config, checkpoint, limits, ready, digests)
    info = msgspec.structs.replace(info, media=list(processor.placeholders) if processor else [])
    return SGLangBackend(context, info, tokenizer, relay, limits, WeightUpdates(relay, checkpoint, digests))


def _describe(
    config: ServerConfig, checkpoint: Checkpoint, limits: Limits, ready: Ready, digests: WeightDigests
) -> Info:
    inner = ready.sites
    sites = SiteTable(residual_sites(limits.num_layers, limits.hidden_size, ready.layers) | inner.widths)
    sites.sort(usual_place)
    spared = bool(config.monitors)  # to get the row of a reply's last token, SGLang samples one token more
    return Info(
        model=config.served_model_name or config.model,
        backend=config.backend,
        num_layers=limits.num_layers,
        hidden_size=limits.hidden_size,
        vocab_size=limits.vocab_size,
        max_model_len=limits.context_length - spared,
        max_num_seqs=config.max_num_seqs,
        kv_cache_tokens=limits.kv_cache_tokens - spared,
        dtype=limits.dtype,
        device=limits.device,
        quantization=digests.quantize or (checkpoint.quantization_config or {}).get("quant_method"),
        revision="dummy" if config.load_format == "dummy" else checkpoint.revision,
        weights_id=digests.weights_id,
        config_id=config_id(checkpoint),
        takes_adapters=arguments.takes_adapters(config),
        layers=ready.layers,
        sites=sites.widths,
        heads=inner.heads,
        attention=inner.attention,
        altered=inner.altered,
    )


def _digests(config: ServerConfig, checkpoint: Checkpoint) -> WeightDigests:
    dtype = torch.float32 if config.dtype == "auto" else getattr(torch, config.dtype)
    quantization = arguments.passed_settings(config).get("quantization")
    if config.load_format == "dummy":
        return WeightDigests.of_dummy(checkpoint, f"sglang on {config.device}, tp {config.tp}", dtype, quantization)
    return WeightDigests.read(checkpoint, dtype, quantization)


def _lend_devices(relay: RelayClient) -> NoReturn:
    """All that a node other than the first does, until SGLang stops."""
    logger.info("this node has joined: clients connect to the one with node_rank=0")
    while True:
        relay.take(_POLL_SECONDS)


def _try_one_token(relay: RelayClient) -> Ready:
    """SGLang only logs a plugin that fails to load or attach, and goes on without it."""
    relay.send(StartRequest("trial", [0], {"max_new_tokens": 1, "temperature": 0}))
    has_stepped, deadline = False, None
    while deadline is None or not (has_stepped and relay.ready):
        for event in relay.take(_POLL_SECONDS):
            if isinstance(event, StepRows):
                has_stepped = True
            elif error := event.updates[0].error:
                raise LaunchError(error)
            else:
                deadline = time.monotonic() + _HOOK_SECONDS
        if deadline is not None and time.monotonic() > deadline:
            raise LaunchError(
                f"SGLang ran a step without calling the plugin, which works with {', '.join(engine.VERSIONS)}: "
                "look for its error in SGLang's log, and if SGLANG_PLUGINS is set, add omni to it"
            )
    return relay.ready
