"""Captures, probes, steers and clamps, checked against a model and turned into formulas."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from omni.program.autoencoder import Autoencoder
from omni.program.binding import BoundProgram, check_captured
from omni.program.computation import Edit
from omni.program.device import DTYPES
from omni.program.formula import Formula
from omni.program.model_operations import FinalNorm, Probability, Rows, Unembed, VectorEdit
from omni.program.model_sites import ModelSites, Selection
from omni.program.numpy_functions import softmax, top_k
from omni.program.operations import Constant
from omni.program.readout import Readout
from omni.program.sites import LOGITS, ROUTED_EXPERTS, Site, is_encoders, steered
from omni.program.source import check_one_half
from omni.program.steer import MODES, Steer
from omni.program.tape import ServerTape
from omni.program.traced import Traced
from scheduling.capture import FINAL, Capture, Layer

MAX_CLAMPED_FEATURES = 4096
SCORE = "score"  # the site of a monitor's program
_LARGEST = 1e38


def compile_capture(
    model: ModelSites, capture: Capture, autoencoder: Autoencoder | None = None, program: BoundProgram | None = None
) -> Readout:
    model = model if program is None else model.with_sites(program.widths)
    selections = model.sites_of(capture)
    if autoencoder is not None:
        _check_features(model, capture, autoencoder, selections)
    projection = None if capture.project is None else Constant((), capture.project)
    computed = {site: own for site, _ in selections if (own := _formula_for(model, site, capture, program))}
    check_captured([computed[site] for site, _ in selections if site in computed])
    scans = any(each.scans for each in computed.values())

    def kind(selection: Selection) -> tuple[Site | None, int, list[int] | None, bool]:
        site, columns = selection
        needs_norm = capture.lens is not None and site.layer != model.num_layers + 1
        return site if site in computed or scans else None, site.width, columns, needs_norm

    formulas = []
    for (alone, _, columns, needs_norm), alike in groupby(selections, kind):  # neighbours of one kind share a formula
        sites = tuple(selection.site for selection in alike)
        rows = _result_of(computed[alone]) if alone in computed else _rows_of(*sites[: 1 if alone else None])
        rows = rows if columns is None else rows[:, columns]
        if projection is not None:
            rows = rows @ projection
        elif autoencoder is not None:
            rows = np.concatenate(top_k(autoencoder.encode(rows), capture.num_top_features)[::-1], axis=1)
        elif capture.lens is not None:
            if alone in computed and computed[alone].scans:
                raise ValueError(f"lens needs the LM head, and {sites[0].name!r} is computed after it, along positions")
            rows = _lens(model, rows, capture.lens, needs_norm)
        formulas += [rows.tape.formula(rows.index)] * (len(sites) if alone else 1)

    check_one_half(read := [site for each in formulas for site in each.sites])
    if capture.lens is not None and any(is_encoders(site.name) for site in read):
        raise ValueError("lens reads the stream that the LM head does, and that is the decoder's")
    has_ids = any(site.name == ROUTED_EXPERTS for each in formulas for site in each.sites)
    keeps_dtype = all(each.keeps_dtype for each in formulas) and not capture.pool and not has_ids
    computed_as = model.dtype if keeps_dtype else "float32"
    # Widening is left to the client, so that a 16-bit model's rows cross the wire in 16 bits.
    dtype = DTYPES[capture.dtype if capture.dtype in ("float16", "bfloat16") else computed_as]
    refuses_nan = program is not None and bool(computed or program.program.edited)
    options = {"pools": capture.pool is not None, "is_linear": not computed, "refuses_nan": refuses_nan}
    if capture.pool and model.pooled_head and model.pooled_head.reads_mean and any(each.uses_head for each in formulas):
        if program is not None and program.widths:
            raise ValueError(
                "this model's logits are of the mean of its rows, so they can't be pooled beside new sites"
            )
        options |= {"is_linear": True, "takes_means": True}
    return Readout(formulas, model.hidden_size, dtype, is_filtered=capture.part is not None, **options)


def compile_probe(model: ModelSites, layer: Layer, weight: np.ndarray, bias: float) -> Readout:
    """A logistic probe's scores, which stay in the server."""
    site = model.site(layer)
    if len(weight) != site.width:
        raise ValueError(f"its probe has {len(weight)} weights, and {layer!r} is {site.width} wide")
    own = _formula_for(model, site, Capture([layer]), None)
    scores = ((_result_of(own) if own else _rows_of(site)) @ weight[:, None] + bias).apply(Probability)
    return Readout([scores.tape.formula(scores.index)], model.hidden_size)


def compile_scores(model: ModelSites, program: BoundProgram) -> Readout:
    """A monitor's program's scores, which stay in the server."""
    if edited := program.program.edited:
        raise ValueError(f"a monitor only reads, and its program edits {edited[0]!r}")
    if program.program.positions != "all":
        raise ValueError("its program has positions of its own: give them to the monitor")
    if program.widths.get(SCORE) != 1:
        raise ValueError(f"its program must have a site {SCORE!r} of width 1, and has these widths: {program.widths}")
    formula = program.formula_for(Site(SCORE, 1, 0), "all")
    assert formula is not None
    return Readout([formula], model.hidden_size)


def compile_steer(
    model: ModelSites,
    steer: Steer,
    positions: Sequence[int],
    prompt_length: int,
    autoencoder: Autoencoder | None = None,
) -> Edit:
    """`positions` are the steer's, made absolute."""
    selection = model.select(steer.layer, steer.heads)
    if selection.site.name == LOGITS:
        raise ValueError("a steer changes states: to change the logits, use logit_bias or a program")
    site = steered(selection.site)
    if autoencoder is not None:
        return Edit(site, _clamp(model, steer, selection.site, autoencoder), positions)
    edit = _vector_edit(steer, selection, len(positions), prompt_length)
    return Edit(site, Formula([Rows((), (site,)), edit]), positions)


def _rows_of(*sites: Site) -> Any:
    return Traced(ServerTape([Rows((), sites)]), 0)


def _result_of(formula: Formula) -> Any:
    result = Traced(ServerTape(formula.operations), len(formula.operations) - 1, len(formula.shapes[-1]) + 1)
    return result.reshape(-1, formula.width)


def _formula_for(model: ModelSites, site: Site, capture: Capture, program: BoundProgram | None) -> Formula | None:
    """For a site that the model's forward pass doesn't keep."""
    own = None if program is None else program.formula_for(site, capture.positions)
    if own is None and site.name == LOGITS:
        return Formula([Rows((), (model.site(FINAL),)), Unembed((0,), model.num_logits)])
    return own


def _lens(model: ModelSites, rows: Any, count: int, needs_norm: bool) -> Any:
    """What the model would predict if these rows were its last layer's, and their norm."""
    final = rows.apply(FinalNorm, final_size=model.final_size or model.hidden_size) if needs_norm else rows
    probabilities, token_ids = top_k(softmax(final.apply(Unembed, vocab_size=model.vocab_size)), count)
    return np.concatenate([token_ids, probabilities, np.linalg.norm(rows, axis=1, keepdims=True)], axis=1)


def _check_features(model: ModelSites, capture: Capture, autoencoder: Autoencoder, selections: list[Selection]) -> None:
    name, width = str(capture.features), selections[0].width
    if autoencoder.width != width:
        raise ValueError(f"the features {name!r} read {autoencoder.width} columns, and got {width}")
    if capture.num_top_features > autoencoder.num_features:
        raise ValueError(f"top_k is {capture.num_top_features}, and {name!r} has {autoencoder.num_features}")
    for selection in selections:
        autoencoder.check_site(model, name, selection)


def _vector_edit(steer: Steer, selection: Selection, num_positions: int, prompt_length: int) -> VectorEdit:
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
    return VectorEdit((0,), vectors.astype(np.float32), np.array([weights], np.float32), spared)


def _vectors_of(steer: Steer, selection: Selection) -> np.ndarray:
    """Rows as wide as the site, and zero outside the chosen heads."""
    if steer.vector is None or steer.values is not None:
        raise ValueError("a steer needs a vector; or, to be a clamp, features and values")
    if steer.mode not in MODES:
        raise ValueError(f"steer mode {steer.mode!r} is unknown: use one of {MODES}")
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


def _clamp(model: ModelSites, steer: Steer, site: Site, autoencoder: Autoencoder) -> Formula:
    """Moves the rows along each feature's decoder direction, by what that feature lacks."""
    if steer.vector is not None or (steer.scale, steer.mode, steer.heads) != (1, "add", None):
        raise ValueError("a clamp takes features and values, and no vector, scale, mode or heads")
    if autoencoder.decoder is None:
        raise ValueError(f"a clamp moves along a decoder, and the features {steer.features!r} were loaded with none")
    source = autoencoder.input_site(model, str(steer.features), site)
    for verb, width, own in ("reads", autoencoder.width, source), ("writes", autoencoder.decoder.values.shape[1], site):
        if width != own.width:
            raise ValueError(f"{steer.features!r} {verb} {width} columns, and {own.label!r} has {own.width}")
    if not model.reaches_in_order(source, site):
        raise ValueError(f"{steer.features!r} reads {source.label!r}, which this model computes after {steer.layer!r}")
    if not steer.values or len(steer.values) > MAX_CLAMPED_FEATURES:
        raise ValueError(f"a clamp's values must name 1 to {MAX_CLAMPED_FEATURES} features")
    for feature, value in steer.values.items():
        if not 0 <= feature < autoencoder.num_features:
            raise ValueError(f"there is no feature {feature}: {steer.features!r} has {autoencoder.num_features}")
        if not math.fabs(value) < _LARGEST:
            raise ValueError(f"the value of feature {feature} is NaN or infinity")
    rows = _rows_of(steered(site))
    encoded = rows if source == site else Traced(rows.tape, rows.tape.add(Rows((), (source,))))
    moved = rows + autoencoder.shortfall(encoded, steer.values)
    return rows.tape.formula(moved.index)
