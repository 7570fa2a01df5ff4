"""Reads the folder in which EleutherAI's sparsify saves an autoencoder or a transcoder."""

import re
from pathlib import Path

import msgspec

from omni.loadables import read_floats
from omni.loadables.source import Reading, Source, check_keys, check_tensors, read_json

_HARMLESS_KEYS = ("normalize_decoder", "multi_topk")  # they bear only on training
_SEED_FOLDER = re.compile(r"/seed\d+$")  # a run with several seeds has one of these in each module's folder
# The folder is named for the module that was hooked. Other prefixes may be those of a vision tower or an encoder.
_BLOCK = re.compile(r"(?:(?:model|transformer|gpt_neox|language_model|decoder)\.)*(?:layers|h)\.(\d+)(\.[\w.]+)?")
_BERT_BLOCK = re.compile(r"encoder\.layer\.(\d+)")
_IN_ANY_BLOCK = re.compile(r"(?:[A-Za-z_]\w*\.)*(?:layers?|h|blocks?)\.\d+(\.[\w.]+)?")
_EMBEDDINGS = ("embed_tokens", "embed_in", "wte")
_KINDS = {  # of the sites that a block or its part takes and gives
    None: ("resid_pre", "resid_post"),
    ".mlp": ("mlp_in", "mlp_out"),
    ".self_attn": ("attn_in", "attn_out"),
    ".attn": ("attn_in", "attn_out"),
    ".attention": ("attn_in", "attn_out"),
}


class _Config(msgspec.Struct):
    """With sparsify's own defaults. Only its versions before 1.0 wrote `signed`, or left out `transcode`."""

    d_in: int
    activation: str = "topk"
    expansion_factor: int = 32
    num_latents: int = 0
    k: int = 32
    skip_connection: bool = False
    transcode: bool | None = None
    signed: bool | None = None


def read_sparsify(source: Source, file: Path) -> Reading:
    config = _read_config(source)
    weights = read_floats(file)
    width, count = config.d_in, config.num_latents or config.d_in * config.expansion_factor
    shapes = {"encoder.weight": (count, width), "encoder.bias": (count,), "b_dec": (width,)}
    if "W_dec" in weights:  # sparsify can make one that only encodes
        shapes["W_dec"] = count, width
    if config.skip_connection:
        shapes["W_skip"] = width, width
    check_tensors(weights, shapes)
    encoder, bias = weights["encoder.weight"].T, weights["encoder.bias"]
    if not config.transcode:  # the transcoders from before that key subtracted it too
        bias = bias - weights["b_dec"] @ encoder
    arguments = {
        "encoder": encoder,
        "bias": bias,
        "top_k": config.k,
        "decoder": weights.get("W_dec"),
        "decoder_bias": weights["b_dec"],
        "skip": weights["W_skip"].T if config.skip_connection else None,
    }
    is_transcoder = _is_transcoder(source, config)
    taken, given = _sites_around(_SEED_FOLDER.sub("", source.location).rpartition("/")[2])
    if is_transcoder:
        arguments |= {"site": taken, "output_site": given}
    elif is_transcoder is not None:
        arguments["site"] = given
    return Reading(arguments, bool(is_transcoder))


def _read_config(source: Source) -> _Config:
    if (saved := read_json(source, "cfg.json")) is None:
        raise ValueError("it has sparsify's sae.safetensors, and no cfg.json")
    check_keys(saved, (*_Config.__struct_fields__, *_HARMLESS_KEYS))
    config = msgspec.convert(saved, _Config)
    if config.activation != "topk":
        raise ValueError(f"its activation is {config.activation}, and only topk is served")
    if config.signed:
        raise ValueError("it is a signed TopK, and only the plain one is served")
    return config


def _is_transcoder(source: Source, config: _Config) -> bool | None:
    """None if the files don't say. Before 1.0, only the training run's config did, in the folder above."""
    if config.transcode is not None:
        return config.transcode
    run = read_json(source, "../config.json") or {}
    if "sae" in run or "transcode" in run:
        return bool(run.get("transcode"))
    if config.skip_connection:  # with which an autoencoder would have nothing to learn
        return True
    return None if config.signed is None else False  # the versions with that key had no transcoders


def _sites_around(module: str) -> tuple[str | None, str | None]:
    """What a module takes and gives, or None if this isn't a module's path."""
    if module in _EMBEDDINGS:
        return None, "hook_embed"
    if found := _BERT_BLOCK.fullmatch(module):
        return f"resid_pre.{int(found[1])}", f"resid_post.{int(found[1])}"
    if (found := _BLOCK.fullmatch(module)) and found[2] in _KINDS:
        taken, given = _KINDS[found[2]]
        return f"{taken}.{int(found[1])}", f"{given}.{int(found[1])}"
    if _IN_ANY_BLOCK.fullmatch(module):
        # No model has sites of these names, so it is refused until the user names the right ones.
        return f"{module}.input", f"{module}.output"
    return None, None
