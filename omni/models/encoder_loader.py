"""Loads any of transformers' encoders, and checks it against its own forward pass."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from omni.checkpoint import Checkpoint
from omni.models.config import UnsupportedError, encoder_length, reason_for, refusing
from omni.models.findings import Findings
from omni.models.interface import Model
from omni.models.live_weights import LiveWeights
from omni.models.pooling import Pooling
from omni.models.transformers.family import Family
from omni.models.transformers.hooked import HookedModel, LongRope
from omni.models.transformers.packed_encoder import PACK_ROWS, PackedEncoder
from omni.models.transformers.parity import Trials, check_close
from omni.models.transformers.pretrained import load_pretrained, quiet
from omni.models.transformers.products import WeightReads, replace_products
from omni.models.transformers.sites import find_sites
from omni.models.transformers_loader import note_reruns, prepare, try_features

logger = logging.getLogger("omni.models")

_TRAINING_HEADS = ("cls", "lm_head", "head", "decoder", r"vocab_\w+", "sop_classifier", r"\w*predictions", "pred_layer")


class _Body(Family):
    """The encoder without whatever it was trained under."""

    def __init__(self, checkpoint: Checkpoint, config: PreTrainedConfig) -> None:
        super().__init__(checkpoint, config)
        if not isinstance(class_name := MODEL_MAPPING_NAMES[config.model_type], str):  # as for Funnel
            raise UnsupportedError("its layers pool their rows, so there is not one for each position")
        self.class_name, kind = class_name, getattr(transformers, class_name)
        has_pooler = "add_pooling_layer" in inspect.signature(kind.__init__).parameters
        self.class_options = {"add_pooling_layer": False} if has_pooler else {}
        self.spare_tensors = rf"^({'|'.join(_TRAINING_HEADS)})\.", r"^(\w+\.)?pooler\."

    def complete(self, model: Model) -> Model:
        return model._replace(causal=False, has_head=False)


@torch.no_grad()
def load_any_encoder(
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    live: LiveWeights,
    max_model_len: int | None,
    pooling: Pooling,
    implementations: Sequence[str],
    *,
    dummy: bool,
) -> Model:
    with refusing(checkpoint, "reading config.json"):
        family = _Body(checkpoint, config)
    body, _ = load_pretrained(checkpoint, config, live, family, dummy=dummy, trust_remote_code=False)
    live.unused = tuple(f"{name}." for name in ("pooler", *_TRAINING_HEADS) if name.isidentifier())
    with refusing(checkpoint, "a trial run"), quiet():
        blocks, *_ = prepare(body, live, None, within=body)
        trials = Trials(body)
        with WeightReads() as reads:
            expected = [_states(body, token_ids) for token_ids in trials.whole_prompts]
        found = Findings({name for name, weight in body.named_parameters() if id(weight) in reads.tensor_ids}, False)
        first_position = _first_position(body, trials.whole_prompts[0], expected[0][-1])
        replace_products(body, body, live, found, has_encoder=False)
        hooked = HookedModel(body, blocks, body, live, LongRope(body, None))
        sites = find_sites(hooked, body.base_model_prefix)  # as in a classifier. "encoder." would mean one half of two
        encoder = PackedEncoder(
            hooked, encoder_length(config, max_model_len, pooling.max_length, first_position), first_position
        )
        name, passed_over, error = _choose(
            encoder, body, trials, list(map(torch.cat, zip(*expected, strict=True))), implementations
        )
        try_features(encoder, hooked, sites, trials, found, steady_sites=trials.sites_steady_in_packs)
        note_reruns(encoder, trials, found, is_packed=False)  # the memory of attention goes by the square of a pack
    for reason in passed_over:
        logger.info("%s is passed over %s", checkpoint.name, reason)
    if encoder.embed(trials.whole_prompts[0]).shape[1] != encoder.hidden_size:
        found.refusals["prompt_embeds"] = "this model's embeddings are narrower than its layers"
    model = Model(encoder, live, implementation=name, passed_over=passed_over, parity_error=error)
    return family.complete(model._replace(refusals=found.refusals))


def _states(body: Any, token_ids: Tensor) -> list[Tensor]:
    """What enters each block, by the model's own account, and then its final rows."""
    output = body(input_ids=token_ids[None], output_hidden_states=True)
    return [rows[0] for rows in (*output.hidden_states[:-1], output[0])]


def _first_position(body: Any, token_ids: Tensor, expected: Tensor) -> int:
    """RoBERTa and its kin number positions from after their padding token's id."""
    padding_id = getattr(getattr(body, "embeddings", None), "padding_idx", None)
    if padding_id is None or "position_ids" not in inspect.signature(body.forward).parameters:
        return 0
    positions = torch.arange(len(token_ids), device=token_ids.device) + padding_id + 1
    return padding_id + 1 if body(input_ids=token_ids[None], position_ids=positions[None])[0][0].equal(expected) else 0


def _choose(
    encoder: PackedEncoder, body: Any, trials: Trials, expected: Sequence[Tensor], implementations: Sequence[str]
) -> tuple[str, list[str], float]:
    """Leaves the encoder as the fastest that is right. Gives its name, why it isn't a faster one, and its error."""
    # The fused kind of attention drops soft-capping, which the short trial might not show.
    may_fuse = body._supports_sdpa and not getattr(body.config, "attn_logit_softcapping", None)
    reasons: dict[str, str] = {}
    for name in implementations:
        for attention in ("sdpa", "eager") if may_fuse else ("eager",):
            encoder.pack_rows = PACK_ROWS[body.device.type] if name == "batched" else 0
            body.config._attn_implementation = attention
            try:
                *entering, _, final = trials.layers(encoder, trials.whole_lengths)[1]
                pairs = enumerate(zip((*entering, final), expected, strict=True))
                error = max(check_close(name, f"layer {layer}", *pair, body.dtype) for layer, pair in pairs)
            except torch.OutOfMemoryError:
                raise
            except Exception as fault:  # a model's code can raise anything
                reasons[name] = f'as "{name}", since {reason_for(fault, "a trial run")}'
            else:
                return name, [reason for each, reason in reasons.items() if each != name], error
    raise UnsupportedError("; ".join(reasons.values()).replace(", since", ","))
