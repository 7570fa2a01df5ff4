"""The parts of any of SGLang's models, known by the layers that all are built from, and by no family's names."""

from collections.abc import Iterable
from typing import Any

import torch
from sglang.srt.layers.linear import ColumnParallelLinear, RowParallelLinear
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from torch import Tensor, nn

from omni.backends.sglang.ranks.points import Point, argument_named


class Block:
    """What may be its sites. A trial run then shows which are."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.norms = norms_of(module)
        self.points: dict[str, Point] = {}  # by kind
        self.attention: Any = _only(module.modules(), RadixAttention)  # latent attention has two, for two kinds of step
        children = [each for each in module.children() if any(each.children())]
        if mixer := _only(filter(_mixes_positions, children)):
            self._note_branch("attn", mixer, mixer)
        elif any(each is self.attention for each in module.children()):  # the projections are the block's own
            mixer = module
            self._note_branch("attn", _product(module, ColumnParallelLinear), _product(module, RowParallelLinear))
        if mixer is not None and any(isinstance(each, RadixAttention) for each in mixer.modules()):
            self._note_heads(_product(mixer, RowParallelLinear))
        others = [each for each in children if not _mixes_positions(each) and not hasattr(each, "base_layer")]
        if mlp := _only(each for each in others if _contains(each, RowParallelLinear | FusedMoE)):
            self._note_branch("mlp", mlp, mlp)
            if not _contains(mlp, FusedMoE) and (down := _product(mlp, RowParallelLinear)):
                self.points["mlp_act"] = _input_of(down)
        if router := _only(module.modules(), TopK):
            self.points["router_logits"] = Point(router, "input", (1, "router_logits"))

        # Where the stream may lie between the branches, the surest place first.
        boundary = getattr(module, "ffn_boundary", None)
        self.middles = [Point(boundary, "boundary")] if boundary else []
        self.middles += [Point(each, "stream input") for each in (*self.norms, mlp) if each is not None]

    @property
    def scales(self) -> list[float]:
        """By which it may multiply a branch before it adds it."""
        return [1.0, *(each for each in vars(self.module).values() if isinstance(each, float) and each not in (0, 1))]

    def _note_branch(self, kind: str, first: nn.Module | None, last: nn.Module | None) -> None:
        if first is not None and last is not None:
            self.points[f"{kind}_in"] = Point(first, "input", argument_named(first, "hidden_states", 0))
            self.points[f"{kind}_out"] = Point(last, "output")

    def _note_heads(self, projection: nn.Module | None) -> None:
        if projection is not None and (self.attention is None or _reads_heads(projection, self.attention)):
            self.points["z"] = _input_of(projection)
        # Some models pad their heads to a size that their kernels take.
        if (own := self.attention) is not None and (projection is None or _reads_heads(projection, own)):
            for index, (kind, width) in enumerate(
                [
                    ("q", own.tp_q_head_num * own.qk_head_dim),
                    ("k", own.tp_k_head_num * own.qk_head_dim),
                    ("value", own.tp_v_head_num * own.v_head_dim),
                ]
            ):
                self.points[kind] = Point(own, "heads", (index, kind[0]), width=width)

    def head_size(self, kind: str) -> int:
        """Latent attention has a second form, whose values are wider."""
        forms = [each for each in self.module.modules() if isinstance(each, RadixAttention)]
        return int(min(each.qk_head_dim if kind in ("q", "k") else each.v_head_dim for each in forms))


class Decoder:
    """Raises a `ValueError` if the model isn't one list of blocks before an LM head."""

    def __init__(self, model: nn.Module, config: Any, num_layers: int) -> None:
        self.config = config
        lists = [
            (owner, each)
            for owner in model.modules()
            for each in owner.children()
            if isinstance(each, nn.ModuleList) and len(each) == num_layers and _mixes_positions(each)
        ]
        self.processor: Any = next((each for each in model.modules() if isinstance(each, LogitsProcessor)), None)
        if len(lists) != 1 or self.processor is None:
            raise ValueError(
                f"SGLang's model is not one list of {num_layers} blocks before an LM head: use --backend native"
            )
        (owner, blocks), *_ = lists
        self.blocks, self.norms = list(map(Block, blocks)), norms_of(owner)


def num_padding(config: Any, kind: str, width: int) -> int:
    """Of a site's columns. SGLang notes in the config each size that it has padded."""
    own = vars(config)
    if kind == "mlp_act":
        sizes = (name for name in own if name.startswith("original_") and "intermediate_size" in name)
        return next((width - own[name] for name in sizes if own[name.removeprefix("original_")] == width), 0)
    padded, original = own.get("num_attention_heads"), own.get("original_num_attention_heads")  # keys in proportion
    return int(width - width * original // padded) if original and padded else 0


def window_of(module: nn.Module) -> int | None:
    """The most positions that a row sees under a sliding window, itself included."""
    sizes = [each.sliding_window_size for each in module.modules() if isinstance(each, RadixAttention)]
    return max(sizes, default=-1) + 1 or None


def apply_norm(norm: nn.Module, rows: Tensor) -> Tensor:
    normed = norm(rows.clone(memory_format=torch.contiguous_format))
    first: Tensor = normed[0] if isinstance(normed, tuple) else normed
    return first


def norms_of(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.children() if "Norm" in type(each).__name__]


def _input_of(product: Any) -> Point:
    base = getattr(product, "base_layer", product)
    return Point(product, "input", num_pieces=base.input_size // base.input_size_per_partition)


def _reads_heads(projection: Any, attention: Any) -> bool:
    width = getattr(projection, "base_layer", projection).input_size_per_partition
    return bool(width == attention.tp_q_head_num * attention.v_head_dim)


def _mixes_positions(module: nn.Module) -> bool:
    return _contains(module, RadixAttention | RadixLinearAttention) or any(
        "Mixer" in type(each).__name__ or "Conv" in type(each).__name__ for each in module.modules()
    )


def _contains(module: nn.Module, kind: Any) -> bool:
    return any(isinstance(each, kind) for each in module.modules())


def _product(module: nn.Module, kind: type) -> nn.Module | None:
    """Its only child of that kind, which may be wrapped for adapters."""
    return _only(each for each in module.children() if isinstance(getattr(each, "base_layer", each), kind))


def _only(modules: Iterable[nn.Module], kind: type = nn.Module) -> nn.Module | None:
    found = [each for each in modules if isinstance(each, kind)]
    return found[0] if len(found) == 1 else None
