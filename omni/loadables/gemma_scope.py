"""Reads Google's Gemma Scope: the first release's params.npz, and the second's params.safetensors and config.json.

All of them are JumpReLU, have their input scaling folded in already, and don't subtract `b_dec` from their input.
"""

import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.lib.npyio import NpzFile

from omni.loadables import read_floats
from omni.loadables.source import Reading, Source, check_keys, check_tensors, matrix_shape, read_json

# An npz holds only arrays. Its site is in its repository's name and its folder's, which the hub's cache keeps too.
_FIRST_PATH = re.compile(
    r".*gemma-scope-\d+b-(?:pt|it)-(res|mlp|att|transcoders)(?:/snapshots/\w+)?(?:/layer_(\d+))?(?:/|$)"
)
_EMBEDDING_PATH = re.compile(r"/embedding/width_\w+(/[^/]+)?$")
_FIRST_SITES = {
    "res": ("resid_post.{}", None),
    "mlp": ("mlp_out_post.{}", None),
    "att": ("z.{}", None),
    "transcoders": ("resid_mid.{}", "mlp_out_post.{}"),
}
_GEMMA_2_RMS_EPS = 1e-6  # those transcoders read the MLP's norm before its weight is applied, which is no site

_SECOND_PATH = re.compile(r"/(resid_post|mlp_out|attn_out|transcoder)(?:_all)?/layer_(\d+)_width_\w+$")
_SECOND_SITES = {
    "resid_post": ("resid_post.{}", None),
    "mlp_out": ("mlp_out_post.{}", None),
    "attn_out": ("z.{}", None),
    "transcoder": ("mlp_in.{}", "mlp_out_post.{}"),
}
_HOOK_POINT = re.compile(r"model\.layers\.(\d+)\.(.+)")
_HOOK_KINDS = {
    "output": "resid_post",
    "self_attn.o_proj.input": "z",
    "pre_feedforward_layernorm.output": "mlp_in",
    "post_feedforward_layernorm.output": "mlp_out_post",
}
_SKIP = "affine_skip_connection"
_HARMLESS_KEYS = ("model_name", "l0")  # where it came from, and how sparse it was meant to be


class _Config(msgspec.Struct):
    architecture: str
    hf_hook_point_in: str
    hf_hook_point_out: str | None = None
    type: str | None = None
    width: int | None = None
    affine_connection: bool = False


def read_gemma_scope(source: Source, file: Path) -> Reading:
    weights = _read_npz(file)
    if not np.allclose(weights.pop("scaling_factor", 1), 1):
        raise ValueError("it has a scaling_factor other than 1, which Gemma Scope doesn't define")
    arguments = _arrays(weights, *(("w_enc", "w_dec") if "w_enc" in weights else ("W_enc", "W_dec")))
    if _EMBEDDING_PATH.search(source.location):
        # It learnt the embeddings before Gemma scales them, and layer 0 follows that scale.
        scale = np.float32(len(arguments["encoder"]) ** 0.5)
        arguments["encoder"] /= scale
        arguments["decoder"] *= scale
        arguments["decoder_bias"] *= scale
        return Reading(arguments | {"site": 0}, is_transcoder=False)
    found = _FIRST_PATH.match(source.location)
    kind, block = found.groups() if found else (None, None)
    sites = _sites(_FIRST_SITES[kind], block) if kind and block else {}
    if kind == "transcoders":
        arguments["rms_eps"] = _GEMMA_2_RMS_EPS
    return Reading(arguments | sites, is_transcoder=kind == "transcoders")


def read_gemma_scope_2(source: Source, file: Path) -> Reading:
    config = _read_config(source)
    weights = read_floats(file)
    has_skip = _SKIP in weights if config is None else config.affine_connection
    arguments = _arrays(weights, "w_enc", "w_dec", has_skip=has_skip)
    if config is None:  # some published folders lack it
        found = _SECOND_PATH.search(source.location)
        sites = _sites(_SECOND_SITES[found[1]], found[2]) if found else {}
        return Reading(arguments | sites, is_transcoder=has_skip or bool(sites.get("output_site")))
    if config.width not in (None, count := len(arguments["decoder"])):
        raise ValueError(f"its config has the width {config.width}, and its weights have {count} features")
    point_in, point_out = config.hf_hook_point_in, config.hf_hook_point_out
    writes_elsewhere = point_out not in (None, point_in)
    if config.type == "sae" and writes_elsewhere:
        raise ValueError(f"its type is sae, yet it reads {point_in} and writes {point_out}")
    is_transcoder = config.type == "transcoder" or writes_elsewhere
    output_site = _site_at(point_out) if is_transcoder and point_out else None
    return Reading(arguments | {"site": _site_at(point_in), "output_site": output_site}, is_transcoder)


def _read_npz(file: Path) -> dict[str, np.ndarray]:
    try:
        with file.open("rb") as stream, NpzFile(stream, allow_pickle=False) as archive:
            weights = {name: np.asarray(archive[name]) for name in archive.files}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(f"{file.name} isn't an npz of plain arrays: {error}") from None
    for name, values in weights.items():
        if values.dtype.kind != "f":
            raise ValueError(f"{name} has the type {values.dtype}, and must hold floats")
    return {name: values.astype(np.float32, copy=False) for name, values in weights.items()}


def _read_config(source: Source) -> _Config | None:
    if (saved := read_json(source, "config.json")) is None:
        return None
    if saved.get("type") not in (None, "sae", "transcoder"):
        raise ValueError(f"its type is {saved['type']}, and the types that are read are sae and transcoder")
    check_keys(saved, (*_Config.__struct_fields__, *_HARMLESS_KEYS))
    config = msgspec.convert(saved, _Config)
    if config.architecture != "jump_relu":
        raise ValueError(f"its architecture is {config.architecture}, and Gemma Scope 2's is jump_relu")
    return config


def _arrays(weights: dict[str, np.ndarray], encoder: str, decoder: str, *, has_skip: bool = False) -> dict[str, Any]:
    width, count = matrix_shape(weights, encoder)
    _, output_width = matrix_shape(weights, decoder)
    shapes = {encoder: (width, count), decoder: (count, output_width), "b_dec": (output_width,)}
    shapes |= {"b_enc": (count,), "threshold": (count,)}
    if has_skip:
        shapes[_SKIP] = width, output_width
    check_tensors(weights, shapes)
    return {
        "encoder": weights[encoder],
        "bias": weights["b_enc"],
        "threshold": np.maximum(weights["threshold"], 0),  # a ReLU follows the threshold
        "decoder": weights[decoder],
        "decoder_bias": weights["b_dec"],
        "skip": weights.get(_SKIP),
    }


def _sites(names: tuple[str, str | None], block: str) -> dict[str, str | None]:
    site, output_site = (name and name.format(int(block)) for name in names)
    return {"site": site, "output_site": output_site}


def _site_at(hook_point: str) -> str:
    """An unknown one keeps its name. No model has such a site, so it is refused until the user names the right one."""
    found = _HOOK_POINT.fullmatch(hook_point)
    return f"{_HOOK_KINDS[found[2]]}.{int(found[1])}" if found and found[2] in _HOOK_KINDS else hook_point
