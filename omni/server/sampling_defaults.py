"""The sampling settings that a checkpoint's generation_config.json suggests."""

import logging

import msgspec

from omni.config import ServerConfig
from omni.errors import LaunchError, reraising
from omni.options.sampling import Sampling, suggested_sampling

logger = logging.getLogger(__name__)


def sampling_defaults(config: ServerConfig) -> dict[str, float]:
    """The defaults to apply. Without --generation-config there are none, and the log says what is passed over."""
    if config.backend == "fake":
        return {}
    from omni.checkpoint import Checkpoint  # the fake backend starts without the hub's library

    suggested = suggested_sampling(Checkpoint.open(config.model).read_json("generation_config.json", dict))
    listed = ", ".join(f"{name} {value!r}" for name, value in suggested.items())
    if not config.generation_config:
        if any(value != getattr(Sampling(), name) for name, value in suggested.items()):
            logger.info("generation_config.json sets %s, which only --generation-config applies", listed)
        return {}
    with reraising(ValueError, LaunchError, "--generation-config can't apply generation_config.json"):
        msgspec.convert(suggested, Sampling).check(vocab_size=0)
    logger.info("sampling defaults from generation_config.json: %s", listed or "it sets none")
    return suggested
