"""Chooses the implementation that serves a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedConfig

from omni.checkpoint import Checkpoint
from omni.errors import LaunchError
from omni.kernels.interface import Kernels
from omni.models.config import (
    architecture,
    checkpoint_dtype,
    context_length,
    is_built_in,
    is_encoder,
    read_config,
    refusing,
    short_context,
)
from omni.models.interface import Model
from omni.models.live_weights import LiveWeights, Rounding
from omni.models.pooling import read_pooling
from omni.models.speech import family_of, talker_of
from omni.models.tuned.decoder import TunedDecoder
from omni.models.tuned.encoders import load_encoder
from omni.models.tuned.parts import PartLoader
from omni.models.weights import DummyWeights, StoredWeights, Weights


def load_model(
    checkpoint: Checkpoint,
    kernels: Kernels,
    *,
    dummy: bool,
    trust_remote_code: bool,
    max_model_len: int | None,
    implementation: str = "auto",
    rounding: Rounding = Rounding(),  # noqa: B008
    remembers: bool = False,
    talker: bool = False,
) -> Model:
    """Load a model, or raise `LaunchError`. Whatever the config rules out is refused before weights are fetched.

    If it `remembers`, it skips the start-up checks that the same model has passed before. With `talker`, it
    loads that part of an omni model.
    """
    config = read_config(checkpoint, trust_remote_code)
    pooling = read_pooling(checkpoint)
    built_in = is_built_in(checkpoint, trust_remote_code)
    live = LiveWeights(kernels, rounding)
    reading = _reading(checkpoint, live, dummy=dummy)
    if built_in and is_encoder(config):
        if implementation not in ("auto", "tuned"):
            raise LaunchError(f'--implementation {implementation}: {architecture(checkpoint)} runs only as "tuned"')
        with refusing(checkpoint, "loading it"):
            encoder = load_encoder(config, reading, max_model_len, pooling)
        return Model(encoder, live, pooling, causal=False, has_head=False)
    with refusing(checkpoint, "reading config.json"):
        family = talker_of(checkpoint, config) if talker else family_of(checkpoint, config) if built_in else None
    config = config if family is None else family.config
    max_positions = context_length(config, max_model_len)
    is_tunable = built_in and TunedDecoder.supports(config) and short_context(config, max_positions) is None
    if is_tunable and implementation in ("auto", "tuned"):
        head = "tied" if config.tie_word_embeddings else "own" if dummy else "none"
        with reading as parts:
            if "lm_head.weight" in parts and not (head == "tied" and _head_repeats_embeddings(parts.stored, config)):
                head = "own"
            decoder = TunedDecoder(config, parts, max_positions, head=head)  # type: ignore[arg-type]
        return Model(decoder, live, pooling, has_head=head != "none")
    # A language model inside a larger one.
    is_composite = built_in and config.get_text_config() is not config and not (config.is_encoder_decoder or family)
    if implementation == "tuned" and not is_composite:
        raise LaunchError(f"--implementation tuned: this {architecture(checkpoint)} is not of the Llama line's shape")

    from omni.models.transformers_loader import load_with_transformers  # its modeling code adds seconds to a launch

    names = (*["tuned"] * is_composite, "batched", "plain") if implementation == "auto" else (implementation,)
    with kernels.exactly():
        model = load_with_transformers(
            checkpoint,
            config,
            live,
            max_positions,
            names,
            family,
            dummy=dummy,
            trust_remote_code=trust_remote_code,
            remembers=remembers,
        )
    return model._replace(pooling=pooling)


@contextmanager
def _reading(checkpoint: Checkpoint, live: LiveWeights, *, dummy: bool) -> Iterator[PartLoader]:
    """Entering it fetches the weights, and leaving it checks that none was passed over."""
    if dummy:
        yield PartLoader(DummyWeights(live.kernels.device, checkpoint_dtype(checkpoint)), live)
    else:
        stored = StoredWeights(checkpoint, live.kernels.device)
        yield PartLoader(stored, live)
        stored.check_all_read(live.is_unused)


def _head_repeats_embeddings(stored: Weights, config: PreTrainedConfig) -> bool:
    """Some checkpoints store a tied weight twice. transformers then ties it, and a trainer sends it once."""
    shape = config.vocab_size, config.hidden_size
    head, table = (stored.read(f"{name}.weight", *shape) for name in ("lm_head", "model.embed_tokens"))
    return head.equal(table)
