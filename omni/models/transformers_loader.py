"""From one of transformers' models to the first implementation that passes the parity check."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from omni.checkpoint import Checkpoint
from omni.models.config import UnsupportedError, reason_for, refusing, short_context
from omni.models.findings import Findings
from omni.models.interface import Decoder, Model
from omni.models.live_weights import LiveWeights, Rounding
from omni.models.notebook import Notebook
from omni.models.transformers.batched import BatchedDecoder, Scans
from omni.models.transformers.blocks import find_blocks
from omni.models.transformers.encoder_decoder import EncoderDecoder
from omni.models.transformers.encoder_half import EncoderHalf
from omni.models.transformers.family import Family
from omni.models.transformers.hooked import HookedModel, LongRope
from omni.models.transformers.parity import ParityCheck, Trials
from omni.models.transformers.plain import PlainDecoder, UncachedDecoder
from omni.models.transformers.pretrained import hold_weights, is_multimodal, load_pretrained, quiet
from omni.models.transformers.products import (
    WeightReads,
    register_parameters,
    replace_products,
    round_weights,
    standardize_linears,
)
from omni.models.transformers.reruns import find_reruns
from omni.models.transformers.sites import find_sites
from omni.models.transformers.weight_notes import name_converter, note_adaptable, noting_factors
from omni.models.tuned.decoder import TunedDecoder
from omni.models.tuned.parts import PartLoader
from omni.models.weights import ModuleWeights
from omni.program.sites import SiteTable, layer_site
from omni.runtime.tuning import return_freed_memory

if TYPE_CHECKING:
    from omni.models.multimodal.check import MediaCheck

logger = logging.getLogger("omni.models")

_Builder = Callable[[contextlib.ExitStack], Decoder]  # whatever it changes in the model is undone by the stack
_Candidate = tuple[str, _Builder]  # with its implementation's name


@torch.no_grad()
def load_with_transformers(
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    live: LiveWeights,
    max_positions: int,
    implementations: Sequence[str],
    family: Family | None,
    *,
    dummy: bool,
    trust_remote_code: bool,
    remembers: bool,
) -> Model:
    """A multimodal model may be "tuned" here too, since its encoders are transformers' anyway."""
    pretrained, has_head = load_pretrained(
        checkpoint, config, live, family, dummy=dummy, trust_remote_code=trust_remote_code
    )
    short, kernels = short_context(config, max_positions), live.kernels
    machine = type(kernels), _name_of(kernels.device), kernels.dtype
    settings = type(pretrained), implementations, max_positions, live.rounding, *machine  # a checkpoint may hold two
    # A checkpoint's own code may come from anywhere, and change unseen.
    notebook = Notebook(checkpoint, settings, is_dummy=dummy) if remembers and not trust_remote_code else None
    known, media = notebook.recall(Findings) if notebook else None, None
    refusals: dict[Any, str] = {}
    with refusing(checkpoint, "a trial run"), quiet():
        if family is not None:
            family.live = live
            family.disguise(pretrained)
        encoder = EncoderHalf(pretrained, family.folds if family else 1) if config.is_encoder_decoder else None
        blocks, body, stacks = prepare(pretrained, live, encoder, pretrained.get_decoder() if encoder else None)
        parity, found = (None, known) if known else _record_reference(pretrained, blocks, body, encoder)
        if family is None and is_multimodal(checkpoint, config):
            try:
                # Here, since a text model needs neither torchvision nor FFmpeg.
                from omni.models.multimodal.check import MediaCheck
                from omni.models.multimodal.processor import load_processor

                media = MediaCheck(pretrained, body, load_processor(checkpoint, trust_remote_code), found.media)
                found.media = media.found
            except Exception as fault:  # a processor's code can raise anything
                refusals["media"] = reason_for(fault, "loading its processor")
        is_tunable = TunedDecoder.supports(body.config) and short is None
        if "tuned" in implementations and is_tunable and (found.media is None or found.media.needs_only_rows):
            decoder = _load_tuned(pretrained, body, live, max_positions)
            model = _chosen([("tuned", lambda _: decoder)], parity, found, live)
        elif implementations == ("tuned",):
            raise UnsupportedError("its language model is not of the Llama line's shape, so it can't be \"tuned\"")
        else:
            replace_products(stacks, pretrained, live, found, has_encoder=media is not None)
            if encoder is not None:
                encoder.hook(live)
            if family is not None:
                family.hook()
            head = getattr(pretrained.get_output_embeddings(), "product", None) if found.has_bare_head else None
            hooked = HookedModel(pretrained, blocks, body, live, LongRope(body, short), head)
            if encoder is None:
                model = _load_hooked(hooked, max_positions, implementations, parity, found, media)
                if family is None:
                    note_reruns(model.decoder, parity, found, is_packed=model.decoder.recurrent is None)
            else:
                model = _load_halves(hooked, encoder, max_positions, implementations, parity, found)
                model = model._replace(encoder=encoder.info(checkpoint, max_positions))
        if family is not None:
            model = family.complete(model._replace(has_head=has_head))
        if media is not None:
            media.verify(model.decoder)
            refusals = media.processor.refusals
            model = model._replace(
                media_encoder=media.encoder, processor=media.processor, rope_axes=media.found.rope_axes
            )
    if notebook and not known and found.is_settled and not refusals:
        notebook.keep(found)
    for reason in model.passed_over:
        logger.info("%s is passed over %s", checkpoint.name, reason)
    for kind, reason in refusals.items():
        logger.warning("%s is served without %s, since %s", checkpoint.name, kind, reason)
    return model._replace(has_head=has_head, short_context=short, refusals={**model.refusals, **refusals})


def _name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()


def prepare(
    pretrained: PreTrainedModel, live: LiveWeights, encoder: EncoderHalf | None, within: nn.Module | None
) -> tuple[list[nn.Module], PreTrainedModel, nn.Module]:
    """Leaves its weights in memory, as they will be served.

    Gives its blocks, the module that holds them, and that with any encoder. It looks only `within` that module.
    """
    if not (rounds := live.rounding != Rounding()):
        hold_weights(pretrained)
    with noting_factors(pretrained) as live.factors:
        blocks, body = find_blocks(pretrained, within)
    stacks = body if encoder is None else nn.ModuleList([encoder.module, body])
    standardize_linears(stacks)
    if rounds:
        live.roundings = round_weights(pretrained, stacks, live.rounding)
        hold_weights(pretrained)
    return_freed_memory()
    live.convert = name_converter(pretrained)
    note_adaptable(pretrained, body, live)
    return blocks, body, stacks


def _record_reference(
    pretrained: PreTrainedModel, blocks: Sequence[nn.Module], body: nn.Module, encoder: EncoderHalf | None
) -> tuple[ParityCheck, Findings]:
    with WeightReads() as reads:
        parity = ParityCheck(pretrained, blocks, body, encoder.trial if encoder else None)
        reads.note_decoding(pretrained)
    read = {name for name, weight in pretrained.named_parameters() if id(weight) in reads.tensor_ids}
    return parity, Findings(read, parity.has_bare_head)


def _load_tuned(pretrained: Any, body: PreTrainedModel, live: LiveWeights, max_positions: int) -> TunedDecoder:
    paths, head = {module: path for path, module in pretrained.named_modules()}, pretrained.get_output_embeddings()
    parts = PartLoader(ModuleWeights(pretrained), live, {"model.": f"{paths[body]}.", "lm_head.": f"{paths[head]}."})
    decoder = TunedDecoder(body.config, parts, max_positions, head="own" if "lm_head.weight" in parts else "tied")
    head.weight = None
    register_parameters(pretrained, live, fixed=pretrained.state_dict().keys())
    return decoder


def _load_hooked(
    hooked: HookedModel,
    max_positions: int,
    implementations: Sequence[str],
    parity: ParityCheck | None,
    found: Findings,
    media: "MediaCheck | None",
) -> Model:
    live, sites = hooked.live, find_sites(hooked)
    bidirectional = media.bidirectional if media else ()
    candidates: list[_Candidate] = [
        *(
            ("batched", partial(BatchedDecoder, hooked, max_positions, bidirectional, scans))
            for scans in get_args(Scans)
        ),
        ("plain", lambda _: PlainDecoder(hooked, max_positions)),
        ("plain", lambda _: UncachedDecoder(hooked, max_positions)),
    ]
    if media and media.found.needs_cross_attention and "plain" in implementations:
        implementations = ["plain"]
        # A block of cross-attention may lie between two others, so what leaves one needn't be the next layer.
        sites = sites.without({f"resid_post.{block}" for block in range(hooked.num_layers - 1)})
    model = _chosen([each for each in candidates if each[0] in implementations], parity, found, live)
    try_features(model.decoder, hooked, sites, Trials(hooked.model), found, parity.steady_sites if parity else None)
    return model._replace(refusals=found.refusals)


def note_reruns(decoder: Decoder, trials: Trials | None, found: Findings, *, is_packed: bool) -> None:
    """Without `trials`, as an earlier launch found."""
    if trials is not None:
        try:
            found.reruns = find_reruns(decoder, trials, is_packed=is_packed)
        except Exception as fault:  # a model's code can raise anything
            found.refusals["gradient_of"] = reason_for(fault, "a trial run under autograd")
            found.is_settled &= not isinstance(fault, torch.OutOfMemoryError)
    decoder.reruns = found.reruns


def _load_halves(
    hooked: HookedModel,
    encoder: EncoderHalf,
    max_positions: int,
    implementations: Sequence[str],
    parity: ParityCheck | None,
    found: Findings,
) -> Model:
    live, sites = hooked.live, find_sites(hooked)
    build = partial(EncoderDecoder, hooked, encoder, max_positions)
    model = _chosen([(name, partial(build, name == "batched")) for name in implementations], parity, found, live)
    trials = Trials(hooked.model, encoder.trial)
    try_features(model.decoder, hooked, sites, trials, found, parity.steady_sites if parity else None)
    model.decoder.sites = model.decoder.sites.after(encoder.sites)
    live.input_table = None  # both halves read it, and an adapter's would reach only the decoder
    refusals = dict.fromkeys(("prompt_embeds", "gradient_of"), "this model is an encoder-decoder")
    return model._replace(refusals=found.refusals | refusals)


def try_features(
    decoder: Decoder,
    hooked: HookedModel,
    sites: SiteTable,
    trials: Trials,
    found: Findings,
    steady_sites: Callable[[Decoder, set[str]], list[str]] | None,
) -> None:
    """Which of its products take adapters, and which of these sites it offers."""
    fits = trials.products_that_follow_rows(decoder, hooked.live)
    for product in hooked.live.products:
        product.takes_adapters &= fits.get(product, False)
    inner = hooked.points.keys() & sites.widths
    if steady_sites is not None:  # else an earlier launch found them
        found.steady_sites = steady_sites(decoder, inner)
    ranks = {site: rank for rank, site in enumerate(found.steady_sites)}
    decoder.sites = sites.without(inner - ranks.keys())
    decoder.sites.sort(lambda name: ranks[name if name in inner else _layer_named(name)])


def _layer_named(name: str) -> str:
    kind, _, block = name.partition(".")
    return layer_site(int(block) + (kind == "resid_post"))


def _chosen(candidates: Sequence[_Candidate], parity: ParityCheck | None, found: Findings, live: LiveWeights) -> Model:
    """The first that passes. There is no check if an earlier launch found which that is."""
    reasons: dict[str, str] = {}
    for index, (name, build) in enumerate(candidates):
        if index in found.failures or (decoder := _attempt(index, build, parity, found)) is None:
            reasons.setdefault(name, found.failures[index])
            continue
        passed_over = [f'as "{each}", since {reason}' for each, reason in reasons.items() if each != name]
        if isinstance(decoder, UncachedDecoder):
            passed_over.append(f"with a cache, since {reasons[name]}. So each token computes its whole context again")
        model = Model(decoder, live, implementation=name, passed_over=passed_over)
        return model._replace(parity_error=found.parity_error, refusals=found.refusals)
    raise UnsupportedError("; ".join(f'as "{name}", {reason}' for name, reason in reasons.items()))


def _attempt(index: int, build: _Builder, parity: ParityCheck | None, found: Findings) -> Decoder | None:
    try:
        with contextlib.ExitStack() as patches:
            decoder = build(patches)
            if parity is not None:
                found.parity_error, found.refusals = parity.verify(decoder), parity.refusals(decoder)
            patches.pop_all()
            return decoder
    except torch.OutOfMemoryError:
        raise
    except Exception as fault:  # a model's code can raise anything
        found.failures[index] = reason_for(fault, "a trial run")
        found.is_settled &= isinstance(fault, UnsupportedError)
        return None
