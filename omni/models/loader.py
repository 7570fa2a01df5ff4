"""Chooses the implementation that serves a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from transformers import PreTrainedConfig

from omni.checkpoint import Checkpoint
from omni.errors import LaunchError
from omni.kernels.interface import Kernels
from omni.models.config import (
    UnsupportedError,
    architecture,
    checkpoint_dtype,
    context_length,
    is_built_in,
    is_classifier,
    is_encoder,
    read_config,
    refusing,
    short_context,
)
from omni.models.interface import Model
from omni.models.live_weights import LiveWeights, Rounding
from omni.models.pooling import Pooling, read_pooling
from omni.models.speech import family_of, talker_of
from omni.models.tuned.decoder import TunedDecoder
from omni.models.tuned.encoders import is_tuned_encoder, load_tuned_encoder
from omni.models.tuned.parts import PartLoader
from omni.models.weights import DummyWeights, StoredWeights, Weights

if TYPE_CHECKING:
    from omni.models.pooled_heads import LoadedHead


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
    pooling, live = read_pooling(checkpoint), LiveWeights(kernels, rounding)
    head = _load_pooled_head(checkpoint, config, pooling, live, dummy=dummy)
    if is_encoder(config):
        model = _load_encoder(checkpoint, config, live, max_model_len, pooling, implementation, dummy=dummy)
    else:
        options = {"dummy": dummy, "trust_remote_code": trust_remote_code, "remembers": remembers, "talker": talker}
        model = _load_decoder(checkpoint, config, live, max_model_len, implementation, **options)
    if head is None:
        return model._replace(pooling=pooling)
    model.decoder.logits = head.run  # type: ignore[method-assign, assignment]
    return model._replace(pooling=pooling._replace(mode=head.mode), has_head=False, pooled_head=head.info)


def _load_pooled_head(
    checkpoint: Checkpoint, config: PreTrainedConfig, pooling: Pooling, live: LiveWeights, *, dummy: bool
) -> "LoadedHead | None":
    """Before the rest, which then knows that the head's tensors are not left over."""
    if not (pooling.dense or (is_classifier(checkpoint) and not pooling.is_declared)):
        return None
    from omni.models.pooled_heads import load_classifier, load_dense  # it imports transformers' modeling code

    with refusing(checkpoint, "loading its head"):
        if pooling.dense:
            head = load_dense(checkpoint, pooling, live, dummy=dummy)
        else:
            head = load_classifier(config, _weights_of(checkpoint, live, dummy=dummy), live, pooling)
        if head.info.reads_mean and not is_encoder(config):
            raise UnsupportedError("its head reads the mean of a decoder's rows, which no one step has")
    live.pooled_head_names = set(live.shapes)
    return head


def _load_encoder(
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    live: LiveWeights,
    max_model_len: int | None,
    pooling: Pooling,
    implementation: str,
    *,
    dummy: bool,
) -> Model:
    if is_tuned_encoder(config) and implementation in ("auto", "tuned"):
        with refusing(checkpoint, "loading it"):
            encoder = load_tuned_encoder(config, _reading(checkpoint, live, dummy=dummy), max_model_len, pooling)
        return Model(encoder, live, causal=False, has_head=False)
    if implementation == "tuned":
        raise LaunchError(f"--implementation tuned: this {architecture(checkpoint)} is not of BERT's or Llama's shape")

    from omni.models.encoder_loader import load_any_encoder  # its modeling code adds seconds to a launch

    names = ("batched", "plain") if implementation == "auto" else (implementation,)
    with live.kernels.exactly():
        return load_any_encoder(checkpoint, config, live, max_model_len, pooling, names, dummy=dummy)


def _load_decoder(
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    live: LiveWeights,
    max_model_len: int | None,
    implementation: str,
    *,
    dummy: bool,
    trust_remote_code: bool,
    remembers: bool,
    talker: bool,
) -> Model:
    built_in = is_built_in(checkpoint, trust_remote_code)
    with refusing(checkpoint, "reading config.json"):
        family = talker_of(checkpoint, config) if talker else family_of(checkpoint, config) if built_in else None
    config = config if family is None else family.config
    max_positions = context_length(config, max_model_len)
    is_tunable = built_in and TunedDecoder.supports(config) and short_context(config, max_positions) is None
    if is_tunable and implementation in ("auto", "tuned"):
        head = "tied" if config.tie_word_embeddings else "own" if dummy else "none"
        with _reading(checkpoint, live, dummy=dummy) as parts:
            if "lm_head.weight" in parts and not (head == "tied" and _head_repeats_embeddings(parts.stored, config)):
                head = "own"
            decoder = TunedDecoder(config, parts, max_positions, head=head)  # type: ignore[arg-type]
        return Model(decoder, live, has_head=head != "none")
    # A language model inside a larger one.
    is_composite = built_in and config.get_text_config() is not config and not (config.is_encoder_decoder or family)
    if implementation == "tuned" and not is_composite:
        raise LaunchError(f"--implementation tuned: this {architecture(checkpoint)} is not of the Llama line's shape")

    from omni.models.transformers_loader import load_with_transformers  # its modeling code adds seconds to a launch

    names = (*["tuned"] * is_composite, "batched", "plain") if implementation == "auto" else (implementation,)
    with live.kernels.exactly():
        return load_with_transformers(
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


@contextmanager
def _reading(checkpoint: Checkpoint, live: LiveWeights, *, dummy: bool) -> Iterator[PartLoader]:
    """Entering it fetches the weights, and leaving it checks that none was passed over."""
    yield PartLoader(weights := _weights_of(checkpoint, live, dummy=dummy), live)
    if isinstance(weights, StoredWeights):
        weights.check_all_read(lambda name: name in live.pooled_head_names or live.is_unused(name))


def _weights_of(checkpoint: Checkpoint, live: LiveWeights, *, dummy: bool) -> Weights:
    device = live.kernels.device
    return DummyWeights(device, checkpoint_dtype(checkpoint)) if dummy else StoredWeights(checkpoint, device)


def _head_repeats_embeddings(stored: Weights, config: PreTrainedConfig) -> bool:
    """Some checkpoints store a tied weight twice. transformers then ties it, and a trainer sends it once."""
    shape = config.vocab_size, config.hidden_size
    head, table = (stored.read(f"{name}.weight", *shape) for name in ("lm_head", "model.embed_tokens"))
    return head.equal(table)
