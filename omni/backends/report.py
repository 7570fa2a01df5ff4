"""What `omni check` says about a model."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from omni.backends.native import open_model
from omni.checkpoint import Checkpoint
from omni.config import MB, ServerConfig
from omni.kernels.interface import Kernels
from omni.models.config import read_config, refusing
from omni.models.interface import Model
from omni.models.transformers.blocks import find_blocks
from omni.models.transformers.parity import ParityCheck
from omni.models.transformers.pretrained import hold_weights, load_pretrained
from omni.models.transformers.products import round_weights
from omni.program.sites import ENCODER, KINDS, is_encoders, is_layer, split_site


def report(config: ServerConfig) -> Iterator[tuple[str, str]]:
    checkpoint, kernels, model = open_model(config, remembers=False)
    decoder = model.decoder
    yield "implementation", model.implementation
    for reason in model.passed_over:
        yield "passed over", reason
    yield "layers", f'0 to {decoder.num_layers}, of width {decoder.hidden_size}, and "final", of {decoder.final_size}'
    if model.encoder is not None:
        yield "encoder", f'"encoder.0" to "encoder.{model.encoder.num_layers}", and "encoder.final"'
        own = {name.removeprefix(ENCODER): width for name, width in decoder.sites.widths.items() if is_encoders(name)}
        inner = {name: width for name, width in own.items() if not (name.isdigit() or is_layer(name))}
        yield "encoder's sites", _summary(inner, model.encoder.num_layers)
    if (head := model.pooled_head) is not None:
        yield "head", f"{', '.join(head.labels) or f'{head.width} wide'}, from the {model.pooling.mode} row"
    yield "weights", f"{model.weights.nbytes / MB:.3g} MB"
    widths = {name: width for name, width in decoder.sites.widths.items() if not is_encoders(name)}
    yield "sites", _summary(widths, decoder.num_layers)
    if model.processor is not None:
        yield "media", ", ".join(model.processor.placeholders) or "none"
    state = f", and {decoder.recurrent.bytes_per_request / MB:.3g} MB a request" if decoder.recurrent else ""
    yield "cache", f"{decoder.kv_bytes_per_token} bytes a position{state}"
    for option, reason in model.refusals.items():
        yield f"refuses {option}", reason
    if (error := _error(config, checkpoint, kernels, model)) is None:
        yield "error against transformers", "not measured here for a tuned model with no LM head"
    else:
        dtype = str(kernels.dtype).removeprefix("torch.")
        yield "error against transformers", f"at most {error:.1e} of a row's norm, in {dtype}"


def _summary(widths: dict[str, int], num_layers: int) -> str:
    blocks: dict[tuple[str, int], list[int]] = defaultdict(list)
    for name, width in widths.items():
        if parts := split_site(name):
            blocks[parts[0], width].append(parts[1])
    listed = [
        f"{kind} ({width} wide{'' if len(own) == num_layers else f', in {len(own)} blocks'})"
        for (kind, width), own in sorted(blocks.items(), key=lambda item: KINDS.index(item[0][0]))
    ]
    num_paths = len(widths) - sum(map(len, blocks.values()))
    return ", ".join(listed + [f"{num_paths} modules by path"] * bool(num_paths))


@torch.no_grad()
def _error(config: ServerConfig, checkpoint: Checkpoint, kernels: Kernels, model: Model) -> float | None:
    """A launch doesn't compare the tuned decoder, since that takes a second copy of the model."""
    if model.parity_error is not None or not model.has_head:
        return model.parity_error
    trust, dummy = config.trust_remote_code, config.load_format == "dummy"
    reference, _ = load_pretrained(
        checkpoint, read_config(checkpoint, trust), model.weights, dummy=dummy, trust_remote_code=trust
    )
    with refusing(checkpoint, "a trial run"), kernels.exactly():
        blocks, body = find_blocks(reference)
        round_weights(reference, body, model.weights.rounding)
        hold_weights(reference)
        return ParityCheck(reference, blocks, body).verify(model.decoder)
