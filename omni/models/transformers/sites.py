"""Names the sites of one of transformers' models, from a trace of it. Nothing here knows any one family."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from omni.kernels.gathered import GatheredSpec
from omni.models.config import reason_for
from omni.models.transformers.attention import PagedAttention
from omni.models.transformers.blocks import Branch, find_branches
from omni.models.transformers.hooked import HookedModel
from omni.models.transformers.mixers import TRIAL_ROWS
from omni.models.transformers.points import ATTENTION_INPUTS, Point
from omni.models.transformers.routing import RoutingPoint
from omni.models.transformers.trace import Call, Traced, called_once, run_trial, trace
from omni.program.attention import AttentionLayout
from omni.program.sites import ROUTED_EXPERTS, SiteTable
from omni.runtime.scopes import replacing

logger = logging.getLogger("omni.models")

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_ROUTER = re.compile(r"(^|\.)(gate|router)(\.(?!.*_proj)|$)")
_WEIGHT_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}  # of an attention weight


def find_sites(model: HookedModel, prefix: str = "") -> SiteTable:
    """Also tells `model` where each lies. A model that can't be traced keeps the sites that are layers.

    `prefix` begins its modules' paths.
    """
    finder = _Finder(model, _attention_specs(model), prefix)
    try:
        finder.note_outside(trace(model, finder.note_block))
    except torch.OutOfMemoryError:
        raise
    except Exception as fault:  # a model's code can raise anything
        logger.info("it offers only its layers as sites, since %s", reason_for(fault, "a traced run"))
        finder = _Finder(model, {}, prefix)
    table, model.points = finder.result()
    return table


class _Finder:
    def __init__(self, model: HookedModel, specs: Mapping[nn.Module, GatheredSpec], prefix: str) -> None:
        self._model = model
        self._specs = specs
        self._paths = {module: path for path, module in model.model.named_modules(prefix=prefix)}
        self._table = SiteTable()
        self._points: dict[str, Point | RoutingPoint] = {}
        self._num_calls: Counter[nn.Module] = Counter()
        self._keys: list[tuple[Tensor, str]] = []
        self._first: Traced | None = None  # layer 0
        self._previous: Traced | None = None
        self._experts: list[nn.Module | None] = []  # of each block
        self._top_counts: set[int] = set()
        self._has_hidden_routing = False
        self._block = 0

    def result(self) -> tuple[SiteTable, dict[str, Point | RoutingPoint]]:
        count, width = self._model.num_layers, self._model.hidden_size
        self._table.widths |= {f"resid_pre.{block}": width for block in range(count)}
        self._table.add(f"resid_post.{count - 1}", width)
        self._note_routing()
        # A hook on a module that runs twice couldn't tell its calls apart.
        repeated = {name for name, point in self._points.items() if self._num_calls[point.module] > 1}
        return self._table.without(repeated), self._points

    def note_outside(self, calls: Sequence[Call]) -> None:
        """TransformerLens's `hook_embed` is the tokens' embeddings, before any of their positions' are added."""
        self._note_modules(calls)
        table = self._model.model.get_input_embeddings()
        tokens = next((call.output for call in calls if call.module is table), None)
        if tokens is None or self._first is None or tokens.rows.shape != self._first.rows.shape:
            return
        others = [call.output.rows for call in calls if call.output and call.output.rows.shape == tokens.rows.shape]
        sums = ((tokens.rows + rows).to(self._model.model.dtype).float() for rows in others)
        if tokens.equals(self._first):
            self._table.aliases["hook_embed"] = 0
        elif any(map(self._first.rows.equal, sums)):
            self._table.aliases["hook_embed"] = self._paths[table]

    def note_block(self, block: Call) -> None:
        self._note_modules(block.with_descendants())
        self._first = block.input if self._block == 0 else self._first
        if self._previous is not None and self._previous.equals(block.input):  # some models change it in between
            self._table.add(f"resid_post.{self._block - 1}", self._model.hidden_size)
        if block.input is not None and block.output is not None:
            attention, mlp, are_sequential, cross = find_branches(block, self._model.model.dtype)
            if attention is not None:
                self._note_branch("attn", attention)
                if are_sequential:
                    self._add(self._name("resid_mid"), attention.added, "stream", attention.scale or 1)
            if cross is not None and cross.scale == 1:
                self._add(self._name("cross_attn_out"), cross.added, "output")
            if mlp is not None:
                self._note_branch("mlp", mlp)
                self._add(self._name("mlp_act"), _projection_of(mlp.last), "input")
                self._note_preactivation(block, mlp)
            self._note_attention(block, attention)
            self._note_router(block)
        self._note_experts(block)
        self._previous, self._block = block.output, self._block + 1

    def _note_modules(self, calls: Sequence[Call]) -> None:
        self._num_calls.update(call.module for call in calls)
        for call in calls:
            self._add(self._paths[call.module], call, "output")

    def _note_branch(self, kind: str, branch: Branch) -> None:
        self._add(self._name(f"{kind}_in"), branch.first, "input")
        self._add(self._name(f"{kind}_out"), branch.last, "output")
        if branch.scale != 1 or not (branch.added.output and branch.added.output.equals(branch.last.output)):
            self._table.altered.append(self._name(f"{kind}_out"))
        if branch.scale is not None and (kind == "attn" or branch.is_last):  # so that the block is the sum of its parts
            self._add(self._name(f"{kind}_out_post"), branch.added, "output", branch.scale)

    def _note_preactivation(self, block: Call, mlp: Branch) -> None:
        """TransformerLens's `mlp.hook_pre` is the output of the projection that the activation reads."""
        width = self._table.widths.get(self._name("mlp_act"))
        activated = [call.input for call in block.descendants() if not call.has_matrix]
        found = [
            call
            for call in _first_products(mlp.first)
            if call.output and call.output.rows.shape[1] == width and any(map(call.output.equals, activated))
        ]
        if len(found) == 1:
            self._table.aliases[f"blocks.{self._block}.mlp.hook_pre"] = self._paths[found[0].module]

    def _note_attention(self, block: Call, branch: Branch | None) -> None:
        calls = [call for call in block.descendants() if call.attention is not None and not call.reads_source]
        module = None if branch is None else branch.last.module
        num_heads = getattr(module, "num_heads", getattr(module, "num_attention_heads", None))
        if len(calls) == 1 and (seen := calls[0].attention) and all(each.shape[2] == TRIAL_ROWS for each in seen[:3]):
            module, num_heads = calls[0].module, seen[0].shape[1]
            owner = next((name for keys, name in self._keys if keys is seen[1]), None)
            self._keys.append((seen[1], self._name("k")))
            # Shared keys and values are sites of the block that makes them, and of no other.
            for kind, heads in zip(ATTENTION_INPUTS[: 1 if owner else None], seen[:3], strict=False):
                self._points[self._name(kind)] = Point(module, kind, 2)  # type: ignore[arg-type]
                self._table.add(self._name(kind), heads.shape[1] * heads.shape[3], heads.shape[1])
                if kind != "value" and _is_as_projected(heads, calls[0]):  # as TransformerLens's hook_q and hook_k are
                    self._table.aliases[f"blocks.{self._block}.attn.hook_{kind}"] = self._name(kind)
            for name in (owner, owner.replace("k", "value")) if owner else ():
                if isinstance(point := self._points.get(name), Point):
                    self._points[name] = point._replace(sharers=(*point.sharers, module))
            if (spec := self._specs.get(module)) and (layout := _layout(spec, owner or self._name("k"), *seen)):
                self._table.attention[self._block] = layout
        if branch is not None and (calls or type(module).__name__.endswith("Attention")):
            self._add(self._name("z"), _projection_of(branch.last), "input")
            if num_heads and (width := self._table.widths.get(self._name("z"))) and width % num_heads == 0:
                self._table.heads[self._name("z")] = num_heads

    def _note_router(self, block: Call) -> None:
        config: Any = self._model.body.config.get_text_config()
        counts = [getattr(config, name, None) for name in _EXPERT_COUNTS]
        # JetMoE's attention has experts too.
        outside_attention = [each for own in block.calls if not own.mixes_positions for each in own.with_descendants()]
        for call in called_once(outside_attention):
            weight = getattr(call.module, "weight", None)
            path = self._paths[call.module].removeprefix(self._paths[block.module])
            if isinstance(weight, Tensor) and weight.ndim == 2 and len(weight) in counts and _ROUTER.search(path):
                if weight.is_meta or type(call.module) is nn.Linear:  # a bare product, on our kernels or torch's
                    self._add(self._name("router_logits"), call, "output")
                else:  # it goes on to choose the experts, so an edit must come inside it, and one by its path is lost
                    self._table.widths.pop(self._paths[call.module], None)
                    self._points[self._name("router_logits")] = Point(call.module, "product", -2)
                    self._table.add(self._name("router_logits"), len(weight))
                return

    def _note_experts(self, block: Call) -> None:
        """LongCat's experts are given stand-ins for some of the ids that its router chose."""
        calls = block.descendants()
        experts = [(call.module, call.chosen) for call in calls if call.chosen is not None]
        if len(experts) != 1:
            self._experts.append(None)
            self._has_hidden_routing |= bool(experts) or self._name("router_logits") in self._points
            return
        ((module, chosen),) = experts
        returned = (ids for call in calls for ids in call.returned_ids if ids.numel() == chosen.numel())
        self._has_hidden_routing |= not all(ids.reshape_as(chosen).equal(chosen) for ids in returned)
        self._experts.append(module)
        self._top_counts.add(chosen.shape[1])

    def _note_routing(self) -> None:
        """Only if every router is accounted for, and the model's dtype holds each expert's id exactly."""
        modules, dtype = [each for each in self._experts if each is not None], self._model.model.dtype
        if self._has_hidden_routing or len(self._top_counts) != 1 or len(set(modules)) < len(modules):
            return
        if all(len(each.get_parameter("down_proj")) <= 2 / torch.finfo(dtype).eps for each in modules):
            self._points[ROUTED_EXPERTS] = RoutingPoint(self._experts, dtype)
            self._table.add(ROUTED_EXPERTS, len(self._experts) * max(self._top_counts))

    def _name(self, kind: str) -> str:
        return f"{kind}.{self._block}"

    def _add(self, name: str, call: Call | None, part: Any, scale: float = 1.0) -> None:
        if call is not None and (traced := call.input if part == "input" else call.output) and traced.rows.shape[1]:
            self._points[name] = Point(call.module, part, traced.axis, scale)
            self._table.add(name, traced.rows.shape[1])


def _projection_of(branch: Call) -> Call | None:
    """The weight product whose output is the branch's own."""
    products = [call for call in called_once(branch.with_descendants()) if call.is_product]
    return products[-1] if products and branch.output and branch.output.equals(products[-1].output) else None


def _first_products(branch: Call) -> list[Call]:
    """The weight products that read the branch's own input."""
    calls = called_once(branch.with_descendants())
    return [call for call in calls if call.is_product and branch.input and branch.input.equals(call.input)]


def _is_as_projected(heads: Tensor, attention: Call) -> bool:
    """Whether queries or keys are columns of a projection, with no norm, scale or RoPE since."""

    def columns(rows: Tensor) -> set[bytes]:
        return {column.tobytes() for column in rows.T.float().contiguous().cpu().numpy()}

    own = columns(heads[0].transpose(0, 1).flatten(1))
    return any(own <= columns(call.output.rows) for call in _first_products(attention) if call.output)


def _attention_specs(model: HookedModel) -> dict[nn.Module, GatheredSpec]:
    """Empty for a model whose masks are its own."""
    config = model.body.config
    attention = PagedAttention(config, model.live.kernels)
    try:
        with replacing(config, "_attn_implementation", config._attn_implementation), attention.trial():
            run_trial(model)
    except Exception:  # a model's code can raise anything
        return {}
    return attention.specs


def _layout(
    spec: GatheredSpec, keys_site: str, queries: Tensor, keys: Tensor, _values: Tensor, weights: Tensor | None
) -> AttentionLayout | None:
    """If it rebuilds the weights that transformers' eager attention gave."""
    sinks = None if spec.sinks is None else spec.sinks.flatten().tolist()
    layout = AttentionLayout(
        keys_site, float(spec.scale), True, spec.locality.window, spec.locality.chunk, spec.softcap, sinks
    )
    rows = (each[0].transpose(0, 1).flatten(1).float().cpu().numpy() for each in (queries, keys))
    rebuilt = layout.weights(next(rows), next(rows), spec.num_heads)
    if weights is None or weights[0].shape != rebuilt.shape:
        return None
    error = np.abs(rebuilt - weights[0].float().cpu().numpy()).max()
    return layout if error <= _WEIGHT_TOLERANCES[queries.dtype] else None
