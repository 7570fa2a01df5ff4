"""TransformerLens's declared edits, checked and turned into a request's steers and program."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from omni.errors import reraising
from omni.interop.transformer_lens.hooks import HookTable, SiteHook
from omni.program.program import Program
from omni.program.steer import Steer
from omni.program.tracing import Sites
from scheduling.capture import Layer, as_floats, as_plain

_OPERANDS = {"suppress": (), "scale": ("factor",), "add": ("value",), "set": ("value",)}  # by op


class Edit(NamedTuple):
    hook: str
    site: Layer
    mode: str  # "scale", or a steer's
    positions: list[int]  # in the padded batch
    operand: np.ndarray  # the factor, or [batch, len(positions), width]

    def as_replacement(self, rows: np.ndarray) -> "Edit":
        """A scale as the rows that it leaves, given the whole batch's before it."""
        return self._replace(mode="replace", operand=rows[:, self.positions] * self.operand)


def read_edits(specs: Mapping[str, Any], hooks: HookTable, batch_size: int, length: int) -> list[Edit]:
    """The edits of an `intervene` argument, in the order in which the model reaches them."""
    edits: dict[Layer, Edit] = {}
    for name, spec in specs.items():
        hook = hooks.served[canonical := hooks.find(name)]
        if callable(spec):
            raise NotImplementedError(
                f"the edit of {name!r} is a Python function, which the server can't run: declare it, as in "
                '{"op": "add", "value": vector}, or write it as a Program'
            )
        if not isinstance(hook, SiteHook):
            raise NotImplementedError(f"{name!r} is rebuilt after the run, so it can't be edited: edit q, k or z")
        if str(hook.site).startswith("resid_mid."):
            raise NotImplementedError(
                f"an edit of {name!r} reaches only the MLP in TransformerLens, and would change the stream here: edit "
                "hook_attn_out for the stream, or mlp.hook_in for the MLP"
            )
        if hook.site in edits:
            raise ValueError(f"{name!r} and {edits[hook.site].hook!r} are one site of the server: edit only one")
        with reraising(ValueError, ValueError, f"the edit of {name!r}"):
            edits[hook.site] = _read_edit(canonical, hook, spec, batch_size, length)
    return sorted(edits.values(), key=lambda edit: hooks.rank(edit.hook))


def request_options(edits: Sequence[Edit], index: int, span: range) -> dict[str, Any]:
    """The edits of the batch's sequence `index`, whose tokens lie at `span`. The scales must share their positions."""
    steers, factors, scaled = [], {}, []
    for edit in edits:
        kept = [place for place, position in enumerate(edit.positions) if position in span]
        positions = [edit.positions[place] - span.start for place in kept]
        if kept and edit.mode == "scale":
            factors[edit.site], scaled = edit.operand, positions
        elif kept:
            rows = edit.operand[index, kept]
            vector = rows[0] if (rows == rows[0]).all() else rows
            steers.append(Steer(edit.site, vector, positions=positions, mode=edit.mode))

    def scale(sites: Sites) -> None:
        for site, factor in factors.items():
            sites[site] = sites[site] * factor

    return {"steer": steers or None, "program": Program(scale, scaled) if factors else None}


def _read_edit(name: str, hook: SiteHook, spec: Any, batch_size: int, length: int) -> Edit:
    if not isinstance(spec, Mapping) or spec.get("op") not in tuple(_OPERANDS):
        raise ValueError(f'it must be a dict whose "op" is one of {list(_OPERANDS)}, and is {spec!r:.100}')
    op = spec["op"]
    if spec.keys() - {"op", "pos"} != set(_OPERANDS[op]):
        raise ValueError(f'it has the keys {list(spec)}: {op!r} takes {["op", *_OPERANDS[op]]}, and may take "pos"')
    positions = _positions(spec.get("pos"), length)
    if op == "scale":
        if not isinstance(factor := as_plain(spec["factor"]), Real) or not math.isfinite(factor):
            raise ValueError(f"factor is {factor!r:.100}: it must be one finite number")
        return Edit(name, hook.site, "scale", positions, as_floats(factor))
    rows = _rows(as_floats(spec.get("value", 0)), (batch_size, len(positions)), hook.row_shape)
    return Edit(name, hook.site, "add" if op == "add" else "replace", positions, rows)


def _positions(given: Any, length: int) -> list[int]:
    given = as_plain(range(length) if given is None else given)
    listed = given if isinstance(given, list | tuple) else [given]
    for position in listed:
        if type(position) is not int or not -length <= position < length:
            raise ValueError(f"pos has {position!r:.100}: it takes whole numbers from {-length} to {length - 1}")
    return [position % length for position in listed]


def _rows(value: np.ndarray, leading: tuple[int, int], row_shape: tuple[int, ...]) -> np.ndarray:
    """A value has its heads split out, as the cache has them, or side by side, as other drivers take them."""
    width = math.prod(row_shape)
    is_flat = value.shape[-1:] == (width,) and value.shape[-2:] != row_shape
    try:
        return np.broadcast_to(value, (*leading, width) if is_flat else (*leading, *row_shape)).reshape(*leading, width)
    except ValueError:
        raise ValueError(
            f"value has shape {list(value.shape)}: it must broadcast to {[*leading, *row_shape]}"
        ) from None
