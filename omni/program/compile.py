"""Captures, probes, steers and clamps, checked against a model and turned into programs."""

import math
from collections.abc import Sequence
from hashlib import blake2b
from itertools import groupby

import numpy as np

from omni.program import operations as op
from omni.program.autoencoder import Autoencoder
from omni.program.computation import Edit, Readout
from omni.program.device import DTYPES
from omni.program.model_sites import ModelSites, Selection
from omni.program.program import Program, ProgramBuilder
from omni.program.sites import Site
from omni.program.steer import Steer
from scheduling.capture import Capture, Layer
from scheduling.delivery.reader import RowFormat

MAX_CLAMPED_FEATURES = 4096
_LARGEST = 1e38
_MODES = ("add", "replace", "ablate")


def compile_capture(model: ModelSites, capture: Capture, autoencoder: Autoencoder | None = None) -> Readout:
    selections = model.sites_of(capture)
    if autoencoder is not None:
        _check_features(model, capture, autoencoder, selections)
    projection = None if capture.project is None else op.Constant.of(capture.project)

    def kind(selection: Selection) -> tuple[int, list[int] | None, bool]:
        needs_norm = capture.lens is not None and selection.site.layer != model.num_layers + 1
        return selection.site.width, selection.columns, needs_norm

    programs = []
    for (_, columns, needs_norm), alike in groupby(selections, kind):  # neighbours of one kind share a program
        builder = ProgramBuilder()
        rows = builder.add(op.Read((), tuple(selection.site for selection in alike)))
        if columns is not None:
            rows = builder.add(op.Columns((rows,), np.array(columns)))
        if projection is not None:
            builder.add(op.MatMul((rows, builder.add(projection))))
        elif autoencoder is not None:
            builder.add(op.TopK((autoencoder.encode(builder, rows),), capture.num_top_features))
        elif capture.lens is not None:  # what the model would predict if each layer were its last
            final = builder.add(op.FinalNorm((rows,), model.final_size or model.hidden_size)) if needs_norm else rows
            probabilities = builder.add(op.Softmax((builder.add(op.Unembed((final,), model.vocab_size)),)))
            likeliest = builder.add(op.TopK((probabilities,), capture.lens))
            builder.add(op.Concatenate((likeliest, builder.add(op.Norm((rows,))))))
        programs.append(builder.build())

    computed_as = model.dtype if programs[0].keeps_dtype and not capture.pool else "float32"
    # Widening is left to the client, so that a 16-bit model's rows cross the wire in 16 bits.
    dtype = capture.dtype if capture.dtype in ("float16", "bfloat16") else computed_as
    return _readout(model, programs, DTYPES[dtype], pools=capture.pool is not None)


def compile_probe(model: ModelSites, layer: Layer, weight: np.ndarray, bias: float) -> Readout:
    """A logistic probe's scores, which stay in the server."""
    site, builder = model.site(layer), ProgramBuilder()
    if len(weight) != site.width:
        raise ValueError(f"its probe has {len(weight)} weights, and {layer!r} is {site.width} wide")
    rows = builder.add(op.Read((), (site,)))
    products = builder.add(op.MatMul((rows, builder.add(op.Constant.of(weight[:, None])))))
    builder.add(op.Sigmoid((builder.add(op.Add((products, builder.add(op.Constant.of(np.array(bias)))))),)))
    return _readout(model, [builder.build()])


def compile_steer(
    model: ModelSites,
    steer: Steer,
    positions: Sequence[int],
    prompt_length: int,
    autoencoder: Autoencoder | None = None,
) -> Edit:
    """`positions` are the steer's, made absolute."""
    selection, builder = model.select(steer.layer, steer.heads), ProgramBuilder()
    site = selection.site
    rows = builder.add(op.Read((), (site,)))
    if autoencoder is None:
        edited = builder.add(_vector_edit(steer, selection, len(positions), prompt_length))
    else:
        autoencoder.check_site(model, str(steer.features), Selection(site))
        edited = _clamp(builder, rows, steer, site, autoencoder)
    builder.add(op.Write((edited,), site))
    return Edit(builder.build(), positions)


def _readout(model: ModelSites, programs: list[Program], dtype: np.dtype | None = None, pools: bool = False) -> Readout:
    """Without a `dtype`, the rows are not for a client, and so share their read with no client's."""
    widths = [program.width for program in programs for _ in range(program.depth)]
    is_stacked = len(set(widths)) == 1
    depth, width = (len(widths), widths[0]) if is_stacked else (1, sum(widths))
    identity = repr((dtype and dtype.name, pools, [program.digest for program in programs])).encode()
    row_format = RowFormat(
        key=int.from_bytes(blake2b(identity, digest_size=7).digest()),
        planes=tuple(plane for each in programs for site in each.sites for plane in site.planes(model.hidden_size)),
        depth=depth,
        no_rows=None if dtype is None else np.empty((depth, 0, width), dtype),
        pools=pools,
        widths=None if is_stacked else widths,
    )
    return Readout(tuple(programs), row_format)


def _check_features(model: ModelSites, capture: Capture, autoencoder: Autoencoder, selections: list[Selection]) -> None:
    name, width = str(capture.features), selections[0].width
    if autoencoder.width != width:
        raise ValueError(f"the features {name!r} read {autoencoder.width} columns, and got {width}")
    if capture.num_top_features > autoencoder.num_features:
        raise ValueError(f"top_k is {capture.num_top_features}, and {name!r} has {autoencoder.num_features}")
    for selection in selections:
        autoencoder.check_site(model, name, selection)


def _vector_edit(steer: Steer, selection: Selection, num_positions: int, prompt_length: int) -> op.VectorEdit:
    vectors, spared = _vectors_of(steer, selection), None
    if len(vectors) > 1:
        if num_positions < len(steer.positions):
            raise ValueError("steer lists a position twice, with a vector for each: list it once")
        listed = np.array(steer.positions)
        vectors = vectors[np.argsort(listed + prompt_length * (listed < 0))]
    if steer.mode == "ablate":
        if not vectors.any(axis=1).all():
            raise ValueError("steer vector is zero, which is no direction to ablate")
        vectors = vectors / np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    if steer.mode == "replace" and selection.columns is not None:
        spared = np.ones((1, selection.site.width), np.float32)
        spared[:, selection.columns] = 0
    weights = {"add": (1, steer.scale, 0), "replace": (0, steer.scale, 0), "ablate": (1, 0, steer.scale)}[steer.mode]
    return op.VectorEdit((0,), vectors.astype(np.float32), np.array([weights], np.float32), spared)


def _vectors_of(steer: Steer, selection: Selection) -> np.ndarray:
    """Rows as wide as the site, and zero outside the chosen heads."""
    if steer.vector is None or steer.values is not None:
        raise ValueError("a steer needs a vector; or, to be a clamp, features and values")
    if steer.mode not in _MODES:
        raise ValueError(f"steer mode {steer.mode!r} is unknown: use one of {_MODES}")
    site, columns = selection
    counts: list[tuple[int, ...]] = [()] if isinstance(steer.positions, str) else [(), (len(steer.positions),)]
    shapes = [(*count, width) for width in dict.fromkeys((selection.width, site.width)) for count in counts]
    if steer.vector.shape not in shapes:
        allowed = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"steer vector has shape {list(steer.vector.shape)}: it must be {allowed}")
    if not np.abs(steer.vector).max(initial=0).item() * abs(steer.scale) < _LARGEST:
        raise ValueError("steer vector or scale holds NaN or infinity")
    given = np.atleast_2d(steer.vector)
    if columns is None:
        return given
    if len(columns) == site.width and columns != sorted(columns):
        raise ValueError("heads lists every head out of order, so the vector's order is unclear: leave it out")
    vectors = np.zeros((len(given), site.width), np.float32)
    vectors[:, columns] = given if given.shape[1] == len(columns) else given[:, columns]
    return vectors


def _clamp(builder: ProgramBuilder, rows: int, steer: Steer, site: Site, autoencoder: Autoencoder) -> int:
    """Moves the rows along each feature's decoder direction, by what that feature lacks."""
    if steer.vector is not None or (steer.scale, steer.mode, steer.heads) != (1, "add", None):
        raise ValueError("a clamp takes features and values, and no vector, scale, mode or heads")
    if autoencoder.decoder is None:
        raise ValueError(f"a clamp moves along a decoder, and the features {steer.features!r} were loaded with none")
    if autoencoder.width != site.width:
        raise ValueError(f"{steer.features!r} reads {autoencoder.width} columns, and {steer.layer!r} has {site.width}")
    if not steer.values or len(steer.values) > MAX_CLAMPED_FEATURES:
        raise ValueError(f"a clamp's values must name 1 to {MAX_CLAMPED_FEATURES} features")
    for feature, value in steer.values.items():
        if not 0 <= feature < autoencoder.num_features:
            raise ValueError(f"there is no feature {feature}: {steer.features!r} has {autoencoder.num_features}")
        if not math.fabs(value) < _LARGEST:
            raise ValueError(f"the value of feature {feature} is NaN or infinity")
    ids = np.array(list(steer.values))
    wanted = builder.add(op.Constant.of(np.array(list(steer.values.values()))))
    lacking = builder.add(op.Subtract((wanted, autoencoder.encode(builder, rows, ids))))
    directions = builder.add(op.MatrixRows((builder.add(autoencoder.decoder),), ids))
    return builder.add(op.Add((rows, builder.add(op.MatMul((lacking, directions))))))
